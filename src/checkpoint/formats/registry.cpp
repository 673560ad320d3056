#include "checkpoint/formats/registry.h"

#include <mutex>

#include "checkpoint/transfer/boxes.h"
#include "checkpoint/transfer/source_files.h"
#include "core/shape.h"
#include "core/system/fork_safe_mutex.h"
#include "core/system/process_wide.h"

namespace restride::checkpoint {
namespace {

struct Formats {
  ForkSafeMutex mutex;
  /// With their names, the latest first.
  std::vector<std::pair<std::string, std::shared_ptr<const Format>>> all;
};

Formats& formats() {
  return process_wide([] { return Formats(); });
}

auto registered_formats() {
  const std::scoped_lock lock(formats().mutex);
  return formats().all;
}

/// Remembers each file's version from its first use.
class OpenFolder : public Folder {
 public:
  explicit OpenFolder(Path path) : path_(std::move(path)) {}

  const Path& path() const override { return path_; }
  std::vector<std::string> names(const std::string& subfolder) override {
    return list_names(subfolder.empty() ? path_ : inside(subfolder));
  }
  int64_t size(const std::string& file) override { return describe(file).size_bytes; }

  std::string read(const std::string& file, int64_t offset, int64_t size_bytes) override {
    if (offset < 0 || size_bytes < 0 || size_bytes > size(file) - offset) {
      bad_file(inside(file), "is truncated or damaged: it has {} bytes, not {} from byte {} on",
               size(file), size_bytes, offset);
    }
    return open(file)->read_text(offset, size_bytes);
  }

  CatalogFile describe(const std::string& file) {
    std::unique_lock lock(mutex_);
    if (!seen_.contains(file)) {
      lock.unlock();
      open(file);
      lock.lock();
    }
    return seen_.at(file);
  }

 private:
  /// By name alone: a link inside the folder may lead anywhere, as in the hub's cache.
  Path inside(const std::string& name) const {
    const Path relative = Path(name).lexically_normal();
    if (name.empty() || name.find('\0') != std::string::npos || relative.is_absolute() ||
        *relative.begin() == "..") {
      bad_file(path_, "refers to {}, which is outside it or no file name", quote(name));
    }
    return path_ / relative;
  }

  /// The lock is never held over a call to the store, which may wait for Python.
  std::shared_ptr<const File> open(const std::string& name) {
    std::unique_lock lock(mutex_);
    if (const auto found = open_.find(name); found != open_.end()) return found->second;
    lock.unlock();
    auto file = std::make_shared<const File>(inside(name), File::Mode::kRead);
    const CatalogFile now{file->path(), file->size(), file->version(), file->is_remote()};
    decltype(open_) closed;
    const std::scoped_lock relock(mutex_);
    if (seen_.try_emplace(name, now).first->second.version != now.version) refuse_changed(now.path);
    if (open_.size() >= max_open_files() / 4) closed.swap(open_);
    open_.emplace(name, file);
    return file;
  }

  Path path_;
  std::mutex mutex_;
  std::map<std::string, CatalogFile> seen_;
  std::map<std::string, std::shared_ptr<const File>> open_;
};

class CheckingBuilder : public CatalogBuilder {
 public:
  explicit CheckingBuilder(OpenFolder& folder) : folder_(folder) {}

  void add(StoredPiece piece) override {
    const auto [file, is_new] = file_numbers_.try_emplace(piece.file, catalog_.files.size());
    if (is_new) catalog_.files.push_back(folder_.describe(piece.file));
    try {
      add_shards(piece, file->second);
    } catch (const ValueError& error) {
      bad_file(catalog_.files[file->second].path, "does not fit tensor {} of {} {}: {}",
               quote(piece.name), to_string(piece.dtype), to_string(piece.shape), error.what());
    }
  }
  void add_item(const std::string& name, std::function<std::string()> read) override {
    catalog_.items.try_emplace(name, std::move(read));
  }
  void set_keys(const std::string& name, Keys keys) override {
    if (keys.size() > 1) catalog_.keys[name] = std::move(keys);
  }
  void leave_out(const std::string& name, const std::string& reason) override {
    catalog_.left_out.emplace(name, reason);
  }

  Catalog finish(std::string layout) && {
    std::set<std::pair<std::vector<const plan::Region*>, std::string>> checked;
    int64_t total_bytes = 0;
    for (const auto& [name, tensor] : catalog_.tensors) {
      if (__builtin_add_overflow(total_bytes, tensor.size_bytes(), &total_bytes)) {
        bad_file(folder_.path(), "is damaged: its tensors have over 2^63 bytes");
      }
      if (!checked.emplace(tensor.regions(), to_string(tensor.shape)).second) continue;
      if (const std::optional<std::string> gap = tensor.find_gap()) {
        bad_file(folder_.path(), "lacks a part of tensor {} of shape {}: {}", quote(name),
                 to_string(tensor.shape), *gap);
      }
    }
    catalog_.layout = std::move(layout);
    return std::move(catalog_);
  }

 private:
  void add_shards(StoredPiece& piece, size_t file) {
    const int64_t numel = try_numel(piece.shape).value_or(-1);
    RESTRIDE_CHECK(numel >= 0, "sizes are not negative, and multiply to less than 2^58");
    CatalogTensor& tensor =
        catalog_.tensors.try_emplace(piece.name, CatalogTensor{piece.dtype, piece.shape, {}})
            .first->second;
    RESTRIDE_CHECK(tensor.dtype == piece.dtype && tensor.shape == piece.shape,
                   "another piece makes it {} {}", to_string(tensor.dtype),
                   to_string(tensor.shape));
    if (!piece.part.first || numel == 0) {
      plan::Region region = numel == 0 ? plan::to_region(Box::whole(piece.shape))
                                       : region_of(piece.shape, piece.part);
      tensor.pieces.push_back(
          catalog_.unlocated(std::move(region), file, std::move(piece.locate), 0));
      return;
    }
    const int64_t first = *piece.part.first;
    const int64_t count = piece.part.sizes.size() == 1 ? piece.part.sizes[0] : -1;
    RESTRIDE_CHECK(first >= 0 && count > 0 && count <= numel - first,
                   "a row of {} elements from element {} on does not lie within it", count, first);
    const auto locate = [row = std::move(piece.locate)] {
      Location location = row();
      RESTRIDE_CHECK(!location.strides, "a format gave strides to a row of elements");
      return location;
    };
    int64_t skipped = 0;
    for (const Box& box : boxes_of(piece.shape, {first, first + count})) {
      tensor.pieces.push_back(catalog_.unlocated(plan::to_region(box), file, locate, skipped));
      skipped += product(box.shape);
    }
  }

  OpenFolder& folder_;
  Catalog catalog_;
  std::map<std::string, size_t> file_numbers_;
};

}  // namespace

void register_format(std::shared_ptr<const Format> format) {
  RESTRIDE_CHECK(format != nullptr && format->name() != kSafetensors,
                 "register_format: the format is null, or has the name of the built-in one");
  const std::string name = format->name();
  const auto earlier = registered_formats();  // so that none is destroyed under the lock
  const std::scoped_lock lock(formats().mutex);
  std::erase_if(formats().all, [&](const auto& entry) { return entry.first == name; });
  formats().all.emplace(formats().all.begin(), name, std::move(format));
}

std::optional<FoundWeights> find_weights(const Path& folder,
                                         const std::optional<std::string>& named) {
  const auto open = std::make_shared<OpenFolder>(folder);
  for (const auto& [name, format] : registered_formats()) {
    std::optional<WeightSet> set = format->find(open, named);
    if (set && !set->files.empty()) return FoundWeights{format, folder, std::move(*set)};
  }
  return std::nullopt;
}

Catalog read_catalog(const FoundWeights& found) {
  const auto folder = std::make_shared<OpenFolder>(found.folder);
  CheckingBuilder builder(*folder);
  std::string layout = found.format->read(folder, found.set, builder);
  return std::move(builder).finish(std::move(layout));
}

std::unique_ptr<ChunkWriter> writer_of(const std::string& format) {
  const std::string wanted = to_lower(trim(format));
  if (wanted == kSafetensors) return nullptr;
  std::vector<std::string> known = {kSafetensors};
  for (const auto& [name, other] : registered_formats()) {
    std::unique_ptr<ChunkWriter> writer = other->writer();
    if (writer && name == wanted) return writer;
    if (writer) known.push_back(name);
  }
  fail("--format {} is not one that restride writes; those are {}", quote(format),
       quote_some(known));
}

}  // namespace restride::checkpoint
