// What the package's checkpoint functions and the command line need.

#include "binding/checkpoint/conversions.h"
#include "checkpoint/open_checkpoint.h"
#include "restride/checkpoint/reshard.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;

int64_t memory_limit(const std::optional<std::string>& text) {
  if (!text) return kDefaultMemoryBytes;
  const std::optional<int64_t> bytes = parse_size(*text);
  if (!bytes) fail("--max-memory {} is not a size such as 256MiB or 1GB", quote(*text));
  return *bytes;
}

/// Valid during the call that has `function` as its argument.
Progress calling(nb::handle function) {
  return [function](std::string_view stage, int64_t done_bytes, int64_t total_bytes) {
    const AcquireGil acquired;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (!function.is_none()) function(stage, done_bytes, total_bytes);
  };
}

ReshardOptions make_options(const std::string& to, const std::string& format,
                            const std::optional<Path>& rules, nb::handle dtype,
                            const std::optional<std::string>& max_memory, bool verify, bool dry_run,
                            bool force, bool sync, bool invert,
                            const std::optional<std::string>& quantize) {
  const ReshardOptions options{
      .to = to,
      .format = format,
      .rules = rules,
      .dtype = dtype.is_none() ? std::nullopt : std::optional(to_dtype(dtype)),
      .max_memory_bytes = memory_limit(max_memory),
      .verify = verify,
      .dry_run = dry_run,
      .force = force,
      .sync = sync,
      .invert = invert,
      .quantize = quantize};
  check_options(options);
  return options;
}

ReshardReport run_reshard(const Path& source, const Path& destination, ReshardOptions options,
                          const SourceOptions& reading, const std::optional<Group>& group,
                          nb::handle progress) {
  options.source = reading;
  options.group = group;
  options.progress = calling(progress);
  return without_gil([&] { return reshard(source, destination, options); });
}

/// Its rows are (name, a, b, count, largest), where a side is None or (dtype, shape).
nb::tuple run_diff(const Path& a, const Path& b, const std::string& select, bool assume_complete,
                   const std::optional<std::string>& max_memory, nb::handle progress) {
  const DiffOptions options{select, assume_complete, memory_limit(max_memory), calling(progress)};
  const DiffReport report = without_gil([&] { return diff(a, b, options); });
  const auto side = [](const std::optional<TensorDiff::Side>& own) {
    return own ? nb::object(nb::make_tuple(to_string(own->dtype), to_tuple(own->shape)))
               : nb::none();
  };
  nb::list rows;
  for (const TensorDiff& row : report.tensors) {
    rows.append(
        nb::make_tuple(to_python(row.name), side(row.a), side(row.b), row.count, row.largest));
  }
  return nb::make_tuple(rows, to_list(report.notes));
}

void bind_reports(nb::module_& internal) {
  using Summary = CheckpointSummary;
  nb::class_<Summary>(internal, "CheckpointSummary")
      .def_prop_ro("name", [](const Summary& self) { return to_python(self.name); })
      .def_ro("layout", &Summary::layout)
      .def_ro("tensor_bytes", &Summary::tensor_bytes)
      .def_prop_ro("files",
                   [](const Summary& self) {
                     nb::list files;
                     for (const auto& [name, size_bytes] : self.files)
                       files.append(nb::make_tuple(to_python(name), size_bytes));
                     return files;
                   })
      .def_prop_ro("tensors", [](const Summary& self) {
        nb::list rows;
        for (const Summary::Row& row : self.tensors)
          rows.append(nb::make_tuple(row.name, row.dtype, row.shape, row.split, row.local_shapes));
        return rows;
      });
  nb::class_<ReshardReport>(internal, "ReshardResult")
      .def_ro("source_layout", &ReshardReport::source_layout)
      .def_ro("outputs", &ReshardReport::outputs)
      .def_ro("side_files", &ReshardReport::side_files)
      .def_prop_ro("replaced", [](const ReshardReport& self) { return to_list(self.replaced); })
      .def_prop_ro("notes", [](const ReshardReport& self) { return to_list(self.notes); })
      .def_ro("tp_cut_nothing", &ReshardReport::tp_cut_nothing)
      .def_ro("rank", &ReshardReport::rank)
      .def_ro("num_ranks", &ReshardReport::num_ranks)
      .def_ro("write_seconds", &ReshardReport::write_seconds)
      .def_ro("verify_seconds", &ReshardReport::verify_seconds);
}

void bind_open_checkpoint(nb::module_& internal) {
  nb::class_<Checkpoint>(internal, "Checkpoint")
      .def(nb::new_([](const Path& source, const SourceOptions& options) {
        return without_gil([&] { return Checkpoint(source, options); });
      }))
      .def_prop_ro("layout", &Checkpoint::layout)
      .def("names", &Checkpoint::names)
      .def("contains", &Checkpoint::contains)
      .def("shape", [](const Checkpoint& self,
                       const std::string& name) { return to_tuple(self.shape(name)); })
      .def("dtype", [](const Checkpoint& self,
                       const std::string& name) { return to_string(self.dtype(name)); })
      .def("read",
           [](const Checkpoint& self, const std::string& name,
              const std::vector<std::array<int64_t, 3>>& ranges) {
             std::vector<Slice> slices;
             slices.reserve(ranges.size());
             for (const auto& [start, stop, step] : ranges) slices.push_back({start, stop, step});
             return without_gil([&] { return self.read(name, slices); });
           })
      .def("has_item",
           [](const Checkpoint& self, const std::string& name) {
             return self.state()->weights.catalog.items.contains(name);
           })
      .def("read_item", [](const Checkpoint& self, const std::string& name) {
        return to_bytes(self.state()->item("load", name).read());
      });
}

}  // namespace

void bind_checkpoints(nb::module_& module, nb::module_& internal) {
  bind_reports(internal);
  nb::class_<SourceOptions>(internal, "SourceOptions")
      .def(nb::init<std::string, std::optional<Path>, bool>(), "select"_a, "config"_a.none(),
           "assume_complete"_a);
  nb::class_<ReshardOptions>(internal, "ReshardOptions")
      .def(nb::new_(&make_options), "to"_a, "format"_a, "rules"_a.none(), "dtype"_a.none(),
           "max_memory"_a.none(), "verify"_a, "dry_run"_a, "force"_a, "sync"_a, "invert"_a,
           "quantize"_a.none());
  internal.def("reshard", run_reshard, "source"_a, "destination"_a, "options"_a, "reading"_a,
               "group"_a.none(), "progress"_a.none());
  internal.def("diff", run_diff, "a"_a, "b"_a, "select"_a, "assume_complete"_a,
               "max_memory"_a.none(), "progress"_a.none());
  internal.def("inspect", [](const Path& source, const SourceOptions& options) {
    const Inspection found = without_gil([&] { return inspect(source, options); });
    return nb::make_tuple(found.components, to_list(found.notes));
  });
  internal.def("is_file", [](const Path& path) {
    return without_gil([&] { return checkpoint::is_file(path); });
  });
  bind_open_checkpoint(internal);
  bind_plugins(module, internal);
  bind_live_state(internal);
  bind_weight_sync(internal);
  bind_state_watch(internal);
}

}  // namespace restride::python
