// What restride.torch.simulate and torch.sim need besides the shim.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding/runtime/python.h"
#include "binding/sim/sim_bridge.h"
#include "core/system/settings.h"

namespace restride::python {
namespace {

runtime::CachingAllocator& allocator_of(int index) {
  start_for_torch();
  Device device{DeviceType::kSim, index};
  return runtime::Runtime::of(device)->allocator(device.index);
}

double total_memory() {
  return static_cast<double>(start_for_torch()->backend().properties(0).total_memory);
}

void set_memory_fraction(double fraction, int device) {
  RESTRIDE_CHECK(0 <= fraction && fraction <= 1,
                 "set_per_process_memory_fraction: invalid fraction {}; it must be from 0 to 1",
                 fraction);
  allocator_of(device).set_limit(static_cast<int64_t>(fraction * total_memory()));
}

double memory_fraction(int device) {
  return std::min(static_cast<double>(allocator_of(device).limit_bytes()) / total_memory(), 1.0);
}

/// Of two live events of PyTorch's, whose ids are the addresses of ours.
double elapsed_time(uintptr_t start_id, uintptr_t end_id) {
  RESTRIDE_CHECK(start_id != 0 && end_id != 0, "elapsed_time: both events must be recorded");
  const ReleaseGil released;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<Event*>(start_id)->elapsed_time(*reinterpret_cast<Event*>(end_id));
}

/// Waits for every device, and raises the races since the last call.
void raise_new_races() {
  const std::shared_ptr<runtime::Runtime> runtime = runtime::find_observer();
  if (!runtime) return;
  const ReleaseGil released;
  const std::optional<std::string> error = sim_backend(*runtime).drain();
  runtime->after_wait();
  const sim::Reports reports = sim_backend(*runtime).take_reports();
  if (!reports.all().empty()) throw RaceError(reports.summary());
  if (error) throw DeviceError(*error);
}

bool is_untouched() {
  const std::shared_ptr<runtime::Runtime> runtime = runtime::find_observer();
  return runtime && !is_started_for_torch() && sim_backend(*runtime).is_untouched();
}

/// Also of a type that is written in C, which Python's own setattr refuses.
void set_type_attribute(const nb::type_object& kind, const nb::str& name, nb::handle value) {
  auto* const type = reinterpret_cast<PyTypeObject*>(kind.ptr());
  const auto flags = type->tp_flags & Py_TPFLAGS_IMMUTABLETYPE;
  type->tp_flags &= ~flags;
  const int status = PyObject_SetAttr(kind.ptr(), name.ptr(), value.ptr());
  type->tp_flags |= flags;
  if (status != 0) throw nb::python_error();
}

}  // namespace

void bind_torch_sim(nb::module_& module) {
  module.def("sim_bridge_address", [] { return reinterpret_cast<uintptr_t>(&sim_bridge()); });
  module.def("sim_start", [] { start_for_torch(); });
  module.def("sim_is_started", [] { return sim_bridge().is_started(); });
  module.def("sim_is_inherited",
             [] { return runtime::Runtime::find(DeviceType::kSim) && !runtime::find_observer(); });
  module.def("sim_is_untouched", is_untouched);
  // In the child of a fork, for a simulation that was untouched.
  module.def("sim_drop_inherited", [] { runtime::Runtime::find(DeviceType::kSim)->close(); });
  module.def("sim_raise_new_races", raise_new_races);
  module.def("sim_set_memory_fraction", set_memory_fraction);
  module.def("sim_memory_fraction", memory_fraction);
  module.def("sim_elapsed_time", elapsed_time);
  module.def("sim_stream", [](int device, int64_t id) {
    const std::shared_ptr<runtime::Runtime> runtime = start_for_torch();
    return runtime->share(runtime->stream_with_id(device, id));
  });
  module.def("cache_folder", [] { return settings().cache_folder; });
  module.def("set_library_folders", set_library_folders);
  module.def("sim_keep_log", [](const std::filesystem::path& folder) {
    sim_backend(*runtime::find_observer()).keep_log(folder);
  });
  nb::class_<sim::Verdict>(module, "Verdict")
      .def_ro("reports", &sim::Verdict::reports)
      .def_ro("summary", &sim::Verdict::summary)
      .def_ro("operations", &sim::Verdict::operations)
      .def_ro("running", &sim::Verdict::running);
  module.def("read_verdict", sim::read_verdict);
  module.def("fail_at_exit", fail_at_exit);
  module.def("set_type_attribute", set_type_attribute);
}

}  // namespace restride::python
