// For the command line. None of this is public API.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding/runtime/python.h"
#include "checkpoint/reshard.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;

nb::list to_list(const std::vector<std::string>& texts) {
  nb::list list;
  for (const std::string& text : texts) list.append(to_python(text));
  return list;
}

checkpoint::ReshardOptions make_options(const std::string& to,
                                        const std::optional<checkpoint::Path>& rules,
                                        const std::optional<std::string>& dtype,
                                        const std::optional<std::string>& max_memory, bool verify,
                                        bool dry_run, bool force, bool sync, bool assume_complete) {
  checkpoint::ReshardOptions options{.to = to,
                                     .rules = rules,
                                     .verify = verify,
                                     .dry_run = dry_run,
                                     .force = force,
                                     .sync = sync,
                                     .assume_complete = assume_complete};
  if (dtype) options.dtype = parse_dtype(*dtype);
  if (max_memory) {
    const std::optional<int64_t> bytes = parse_size(*max_memory);
    if (!bytes) fail("--max-memory {} is not a size such as 256MiB or 1GB", quote(*max_memory));
    options.max_memory_bytes = *bytes;
  }
  checkpoint::check_options(options);
  return options;
}

checkpoint::ReshardResult run_reshard(const checkpoint::Path& source,
                                      const checkpoint::Path& destination,
                                      checkpoint::ReshardOptions options,
                                      const std::vector<std::string>& listed, nb::handle progress) {
  options.not_downloaded = checkpoint::omit_listed(listed);
  options.progress = [progress](std::string_view stage, int64_t done_bytes, int64_t total_bytes) {
    const nb::gil_scoped_acquire acquired;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    progress(stage, done_bytes, total_bytes);
  };
  const ReleaseGil released;
  return checkpoint::reshard(source, destination, options);
}

}  // namespace

void bind_checkpoints(nb::module_& module) {
  using Summary = checkpoint::CheckpointSummary;
  nb::class_<Summary>(module, "CheckpointSummary")
      .def_prop_ro("name", [](const Summary& self) { return to_python(self.name); })
      .def_ro("layout", &Summary::layout)
      .def_ro("tensor_bytes", &Summary::tensor_bytes)
      .def_prop_ro("files",
                   [](const Summary& self) {
                     nb::list files;
                     for (const checkpoint::CatalogFile& file : self.files)
                       files.append(nb::make_tuple(to_python(file.path.filename().native()),
                                                   file.size_bytes));
                     return files;
                   })
      .def_prop_ro("tensors", [](const Summary& self) {
        nb::list rows;
        for (const Summary::Row& row : self.tensors)
          rows.append(nb::make_tuple(row.name, row.dtype, row.shape, row.split, row.local_shapes));
        return rows;
      });
  nb::class_<checkpoint::ReshardResult>(module, "ReshardResult")
      .def_ro("source_layout", &checkpoint::ReshardResult::source_layout)
      .def_ro("outputs", &checkpoint::ReshardResult::outputs)
      .def_ro("side_files", &checkpoint::ReshardResult::side_files)
      .def_prop_ro("replaced",
                   [](const checkpoint::ReshardResult& self) { return to_list(self.replaced); })
      .def_prop_ro("notes",
                   [](const checkpoint::ReshardResult& self) { return to_list(self.notes); })
      .def_ro("tp_cut_nothing", &checkpoint::ReshardResult::tp_cut_nothing)
      .def_ro("write_seconds", &checkpoint::ReshardResult::write_seconds)
      .def_ro("verify_seconds", &checkpoint::ReshardResult::verify_seconds);
  nb::class_<checkpoint::ReshardOptions>(module, "ReshardOptions")
      .def(nb::new_(&make_options), "to"_a, "rules"_a.none(), "dtype"_a.none(),
           "max_memory"_a.none(), "verify"_a, "dry_run"_a, "force"_a, "sync"_a,
           "assume_complete"_a);
  module.def("reshard", run_reshard);
  module.def("inspect", [](const checkpoint::Path& source, bool assume_complete) {
    const checkpoint::Inspection found = checkpoint::inspect(source, assume_complete);
    return nb::make_tuple(found.components, to_list(found.notes));
  });
  module.def("left_behind", [](const std::vector<std::string>& listed) {
    nb::list paths;
    for (const auto& [path, omission] : checkpoint::omit_listed(listed)) paths.append(path);
    return paths;
  });
}

}  // namespace restride::python
