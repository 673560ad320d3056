// Stores and formats that are written in Python, behind the engine's interfaces.

#include <cerrno>
#include <cstring>
#include <functional>

#include "binding/checkpoint/conversions.h"
#include "checkpoint/formats/pickle_limits.h"
#include "checkpoint/stores/file.h"
#include "core/numbers/dtype_traits.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;

/// A Python object that any thread may call or drop.
class Held {
 public:
  explicit Held(nb::handle object) : object_(hold(object)) {}

  /// With the GIL.
  nb::handle get() const { return static_cast<PyObject*>(object_.get()); }
  template <class... Args>
  nb::object call(const char* method, Args&&... args) const {
    return call_on_any_thread(method != nullptr ? get().attr(method) : nb::borrow(get()),
                              nb::make_tuple(std::forward<Args>(args)...));
  }

 private:
  std::shared_ptr<void> object_;
};

/// Takes the GIL, and turns the errors that the engine acts on into its own.
template <class Work>
auto in_python(const Work& work, const Path& path = {}, std::string_view action = {}) {
  const AcquireGil acquired;
  try {
    return work();
  } catch (const nb::python_error& error) {
    const auto text = [](nb::handle value) {
      return bytes_to_string(nb::borrow<nb::bytes>(
          own(PyUnicode_AsEncodedString(nb::str(value).ptr(), "utf-8", "backslashreplace"))));
    };
    if (error.matches(PyExc_ValueError)) throw ValueError(text(error.value()));
    if (!error.matches(PyExc_OSError)) throw;
    const nb::object cause = error.value().attr("strerror");
    const std::string message = text(cause.is_none() ? error.value() : nb::handle(cause));
    int code = EIO;
    nb::try_cast(error.value().attr("errno"), code);
    if (error.matches(PyExc_FileNotFoundError)) code = ENOENT;
    if (action.empty()) throw OSError(code, message);
    throw OSError(code,
                  fmt::format("{}: cannot {}: {}", quote(path.native()), action, escape(message)));
  }
}

/// An index is millions of objects that all stay alive. Python's collector would walk them again
/// and again as they are made, for as long as the rest takes. Hold the GIL.
class PausedCollector {
 public:
  PausedCollector() : was_enabled_(PyGC_Disable() != 0) {}
  ~PausedCollector() {
    if (was_enabled_) PyGC_Enable();
  }
  PausedCollector(const PausedCollector&) = delete;
  PausedCollector& operator=(const PausedCollector&) = delete;

 private:
  bool was_enabled_;
};

class PythonFile : public checkpoint::StoredFile {
 public:
  PythonFile(nb::handle file, Path path)
      : file_(file),
        path_(std::move(path)),
        size_(nb::cast<int64_t>(file.attr("size"))),
        version_(nb::cast<std::string>(file.attr("version"))) {}

  int64_t size() const override { return size_; }
  std::string version() const override { return version_; }
  void read(int64_t offset, std::span<std::byte> bytes) const override {
    const auto fetch = [&] {
      const auto got = nb::cast<nb::bytes>(file_.call("read", offset, bytes.size()));
      return std::pair(Held(got), std::string_view(got.c_str(), got.size()));
    };
    const auto [owner, got] = in_python(fetch, path_, "read");
    if (got.size() != bytes.size()) {
      checkpoint::bad_file(path_, "gave {} bytes in place of {}", got.size(), bytes.size());
    }
    std::memcpy(bytes.data(), got.data(), got.size());
  }

 private:
  Held file_;
  Path path_;
  int64_t size_;
  std::string version_;
};

class PythonWriter : public checkpoint::FileWriter {
 public:
  PythonWriter(nb::handle writer, Path path) : writer_(writer), path_(std::move(path)) {}
  ~PythonWriter() override {
    try {
      if (!is_committed_) in_python([&] { writer_.call("abort"); });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the cause is on its way
    }
  }

  void write(std::span<const std::byte> bytes) override {
    in_python([&] { writer_.call("write", nb::bytes(bytes.data(), bytes.size())); }, path_,
              "write");
  }
  void commit() override {
    in_python([&] { writer_.call("commit"); }, path_, "write");
    is_committed_ = true;
  }

 private:
  Held writer_;
  Path path_;
  bool is_committed_ = false;
};

class PythonStore : public checkpoint::Store {
 public:
  explicit PythonStore(nb::handle store) : store_(store) {}

  std::vector<checkpoint::FolderEntry> list(const Path& folder) override {
    const auto work = [&] {
      std::vector<checkpoint::FolderEntry> entries;
      for (const nb::handle entry : store_.call("list", path_to_python(folder))) {
        entries.push_back({nb::cast<Path>(entry[0]), nb::cast<bool>(entry[1])});
      }
      return entries;
    };
    return in_python(work, folder, "list");
  }

  std::unique_ptr<checkpoint::StoredFile> open(const Path& file) override {
    const auto work = [&]() -> std::unique_ptr<checkpoint::StoredFile> {
      const nb::object opened = store_.call("open", path_to_python(file));
      if (nb::isinstance<nb::str>(opened)) return checkpoint::open_file(nb::cast<Path>(opened));
      return std::make_unique<PythonFile>(opened, file);
    };
    return in_python(work, file, "open");
  }

  std::unique_ptr<checkpoint::FileWriter> create(const Path& file, int64_t size_bytes,
                                                 int64_t memory_bytes) override {
    const auto work = [&]() -> std::unique_ptr<checkpoint::FileWriter> {
      if (!nb::hasattr(store_.get(), "create"))
        return Store::create(file, size_bytes, memory_bytes);
      return std::make_unique<PythonWriter>(
          store_.call("create", path_to_python(file), size_bytes, memory_bytes), file);
    };
    return in_python(work, file, "create");
  }

  void remove(const Path& file) override {
    in_python([&] { store_.call("remove", path_to_python(file)); }, file, "remove");
  }

 private:
  Held store_;
};

class PythonChunkWriter : public checkpoint::ChunkWriter {
 public:
  explicit PythonChunkWriter(nb::handle writer) : writer_(writer) {}

  std::string file_name(int64_t rank, int64_t number) const override {
    return in_python(
        [&] { return nb::cast<std::string>(writer_.call("file_name", rank, number)); });
  }
  std::pair<std::string, std::string> frame(DType dtype, const Dims& sizes) const override {
    return in_python([&] {
      const auto [before, after] = nb::cast<std::pair<nb::bytes, nb::bytes>>(
          writer_.call("frame", to_string(dtype), to_tuple(sizes)));
      return std::pair(bytes_to_string(before), bytes_to_string(after));
    });
  }
  std::string index_name() const override {
    return in_python([&] { return nb::cast<std::string>(writer_.get().attr("index_name")); });
  }
  std::string index(std::span<const checkpoint::IndexEntry> entries) const override {
    return in_python([&] {
      const PausedCollector paused;
      nb::list all;
      for (const auto& [name, keys, dtype, shape, chunks] : entries) {
        nb::list own;
        for (const auto& [start, sizes, file, offset_bytes, size_bytes] : chunks) {
          own.append(nb::make_tuple(start, sizes, file, offset_bytes, size_bytes));
        }
        const auto dtype_name = dtype ? std::optional(to_string(*dtype)) : std::nullopt;
        all.append(nb::make_tuple(name, keys, dtype_name, to_tuple(shape), own));
      }
      return bytes_to_string(nb::cast<nb::bytes>(writer_.call("index", all)));
    });
  }

 private:
  Held writer_;
};

/// Python may keep it for longer than the builder lives.
struct BuilderHandle {
  checkpoint::CatalogBuilder* builder;

  checkpoint::CatalogBuilder& get() const {
    RESTRIDE_CHECK(builder != nullptr, "a format has used its catalog after `read` returned");
    return *builder;
  }
};

struct FolderHandle {
  std::shared_ptr<checkpoint::Folder> folder;
};

std::vector<std::string> file_names(nb::handle names) {
  std::vector<std::string> all;
  for (const nb::handle name : names) all.push_back(nb::cast<Path>(name));
  return all;
}

nb::list names_to_python(const std::vector<std::string>& names) {
  nb::list all;
  for (const std::string& name : names) all.append(path_to_python(name));
  return all;
}

checkpoint::CatalogInfo read_in_python(const Held& format,
                                       const std::shared_ptr<checkpoint::Folder>& folder,
                                       const std::vector<std::string>& files,
                                       checkpoint::CatalogBuilder& catalog) {
  return {in_python([&] {
    const PausedCollector paused;
    const nb::object handle = nb::cast(BuilderHandle{&catalog});
    const std::shared_ptr<BuilderHandle> expiring(
        nb::cast<BuilderHandle*>(handle), [](BuilderHandle* own) { own->builder = nullptr; });
    return nb::cast<std::string>(
        format.call("read", FolderHandle{folder}, names_to_python(files), handle));
  })};
}

class PythonFormat : public checkpoint::Format {
 public:
  explicit PythonFormat(nb::handle format)
      : format_(format), name_(nb::cast<std::string>(format.attr("name"))) {}

  std::string name() const override { return name_; }

  std::vector<checkpoint::WeightSet> find(const std::shared_ptr<checkpoint::Folder>& folder,
                                          const std::optional<std::string>& named) const override {
    return in_python([&]() -> std::vector<checkpoint::WeightSet> {
      const nb::object found = format_.call(
          "find", FolderHandle{folder}, named ? nb::object(path_to_python(*named)) : nb::none());
      if (found.is_none()) return {};
      const nb::object get = found.attr("get");
      const std::vector<std::string> files = file_names(found["files"]);
      return {{.files = files,
               .read = std::bind_front(read_in_python, format_, folder, files),
               .stem = nb::cast<std::string>(get("stem", "model")),
               .left_behind = file_names(get("left_behind", nb::tuple())),
               .config_folder = nb::cast<std::string>(get("config_folder", ""))}};
    });
  }

  std::unique_ptr<checkpoint::ChunkWriter> writer() const override {
    return in_python([&]() -> std::unique_ptr<checkpoint::ChunkWriter> {
      if (!nb::hasattr(format_.get(), "writer")) return nullptr;
      return std::make_unique<PythonChunkWriter>(format_.call("writer"));
    });
  }

 private:
  Held format_;
  std::string name_;
};

/// From (offset, size), which strides and then an unpacked file may follow.
checkpoint::Location to_location(const nb::tuple& fields) {
  checkpoint::Location location{to_int("locate", "the offset", fields[0]),
                                to_int("locate", "the size", fields[1])};
  if (fields.size() > 2 && !fields[2].is_none()) {
    location.strides = to_dims("locate", "strides", fields[2]);
  }
  if (fields.size() > 3 && !fields[3].is_none()) location.unpacked = nb::cast<Path>(fields[3]);
  return location;
}

void add_piece(const BuilderHandle& self, const std::string& name, std::string_view dtype,
               IntsArg shape, const Path& file, const nb::callable& locate, nb::handle sizes,
               nb::handle start, const Cuts& cuts, std::optional<int64_t> first) {
  const Dims whole = to_dims("add", "shape", shape);
  checkpoint::TensorPart part =
      make_part(sizes.is_none() ? whole : to_dims("add", "sizes", sizes), start, cuts);
  part.first = first;
  self.get().add({name, parse_dtype(dtype), whole, std::move(part), file, [held = Held(locate)] {
                    return in_python([&] { return to_location(nb::tuple(held.call(nullptr))); });
                  }});
}

void bind_format_arguments(nb::module_& internal) {
  nb::class_<FolderHandle>(internal, "Folder")
      .def_prop_ro("path",
                   [](const FolderHandle& self) { return path_to_python(self.folder->path()); })
      .def(
          "names",
          [](const FolderHandle& self, const Path& subfolder) {
            return TextsResult(
                names_to_python(without_gil([&] { return self.folder->names(subfolder); })));
          },
          "subfolder"_a = nb::str(""))
      .def("size",
           [](const FolderHandle& self, const Path& file) { return self.folder->size(file); })
      .def("read", [](const FolderHandle& self, const Path& file, int64_t offset, int64_t size) {
        return to_bytes(without_gil([&] { return self.folder->read(file, offset, size); }));
      });
  nb::class_<BuilderHandle>(internal, "CatalogBuilder")
      .def("add", add_piece, "name"_a, "dtype"_a, "shape"_a, "file"_a, "locate"_a, nb::kw_only(),
           "sizes"_a = nb::none(), "start"_a = nb::none(), "cuts"_a = Cuts(),
           "first"_a = nb::none())
      .def("add_item",
           [](const BuilderHandle& self, const std::string& name, const nb::callable& read) {
             self.get().add_item(name, [held = Held(read)] {
               return in_python(
                   [&] { return bytes_to_string(nb::cast<nb::bytes>(held.call(nullptr))); });
             });
           })
      .def("set_keys", [](const BuilderHandle& self, const std::string& name,
                          checkpoint::Keys keys) { self.get().set_keys(name, std::move(keys)); })
      .def("leave_out", [](const BuilderHandle& self, const std::string& name,
                           const std::string& reason) { self.get().leave_out(name, reason); });
}

}  // namespace

void bind_plugins(nb::module_& module, nb::module_& internal) {
  bind_format_arguments(internal);
  module.def(
      "register_store",
      [](const std::string& scheme, nb::handle store) {
        checkpoint::register_store(scheme, std::make_shared<PythonStore>(store));
      },
      "scheme"_a, "store"_a, "Lets checkpoints lie at URLs that start with scheme://.");
  module.def(
      "register_format",
      [](nb::handle format) {
        checkpoint::register_format(std::make_shared<PythonFormat>(format));
      },
      "format"_a, "Adds a format of checkpoints, which is asked before the earlier ones.");
  internal.def("check_pickle", [](const nb::bytes& bytes) {
    return checkpoint::check_pickle({bytes.c_str(), bytes.size()});
  });
  internal.def("itemsize", [](std::string_view name) {
    const std::optional<DType> dtype = find_dtype(name);
    return dtype ? itemsize(*dtype) : 0;
  });
  internal.def("quote", [](const Path& text) { return to_python(quote(text.native())); });
}

}  // namespace restride::python
