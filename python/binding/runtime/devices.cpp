// Devices, their memory, and simulating them.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding/runtime/arguments.h"
#include "binding/runtime/guards.h"
#include "restride/runtime/memory.h"
#include "restride/runtime/simulate.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;

struct DeviceContext {
  std::optional<Device> device;
};

/// Starts on entry, so that nothing is left running by an object that is only made.
struct SimulationContext {
  SimulateOptions options;
  std::shared_ptr<Simulation> simulation{};
  bool is_entered = false;
};

std::optional<DeviceType> to_optional_type(nb::handle value) {
  return value.is_none() ? std::nullopt : std::optional(to_device(value).type);
}

template <class Result>
void def_on_device(nb::module_& module, const char* name, Result (*function)(std::optional<Device>),
                   const char* doc) {
  module.def(
      name,
      [function](nb::handle device) {
        const std::optional<Device> wanted = to_optional_device(device);
        const ReleaseGil released(0);
        return function(wanted);
      },
      "device"_a = nb::none(), doc);
}

void bind_properties(nb::module_& module) {
  using Properties = DeviceProperties;
  nb::class_<Properties>(module, "DeviceProperties",
                         "What a device is, and which kinds of arithmetic it has.")
      .def_ro("name", &Properties::name, "The product's name.")
      .def_ro("vendor", &Properties::vendor, "Who made it.")
      .def_ro("version", &Properties::version, "The version of its architecture or platform.")
      .def_ro("driver_version", &Properties::driver_version, "The version of its driver.")
      .def_ro("total_memory", &Properties::total_memory, "Its memory, in bytes.")
      .def_ro("has_fp16", &Properties::has_fp16, "Whether it computes in float16.")
      .def_ro("has_fp64", &Properties::has_fp64,
              "Without it, float64 and complex128 can be copied, but not cast or reduced.")
      .def_ro("has_atomic64", &Properties::has_atomic64, "Whether it has 64-bit atomic operations.")
      .def_ro("has_bfloat16_conversions", &Properties::has_bfloat16_conversions,
              "Whether it converts bfloat16 in hardware.")
      .def(
          "__eq__", [](const Properties& self, const Properties& other) { return self == other; },
          nb::is_operator())
      .def("__repr__", [](const Properties& self) {
        return fmt::format("DeviceProperties(name='{}', vendor='{}', total_memory={})", self.name,
                           self.vendor, self.total_memory);
      });
  def_on_device(module, "get_device_properties", get_device_properties,
                "The name, memory and abilities of a device.");
  module.def("is_bf16_supported", is_bf16_supported, "including_emulation"_a = true,
             "Whether the current accelerator has bfloat16. False if there is only the CPU.");
  module.def(
      "can_device_access_peer",
      [](nb::handle device, nb::handle peer) {
        return can_device_access_peer(to_device(device), to_device(peer));
      },
      "device"_a, "peer"_a, "Whether work on the device can use the peer's memory.");
}

void bind_memory(nb::module_& module) {
  def_on_device(module, "memory_stats", memory_stats,
                "The allocator's counters, by PyTorch's keys.");
  def_on_device(module, "memory_allocated", memory_allocated, "The bytes that tensors take.");
  def_on_device(module, "max_memory_allocated", max_memory_allocated,
                "The most bytes that tensors have taken since the last reset.");
  def_on_device(module, "memory_reserved", memory_reserved, "The bytes that the allocator holds.");
  def_on_device(module, "reset_peak_memory_stats", reset_peak_memory_stats,
                "Sets every peak to the current value.");
  module.def(
      "empty_cache", [] { without_gil([] { empty_cache(); }); },
      "Returns the freed memory that is being kept for reuse.");
}

/// Any integer, by its low 64 bits.
uint64_t to_seed(nb::handle seed) {
  if (PyIndex_Check(seed.ptr()) == 0) wrong_type("simulate", "seed", seed, "an integer");
  return PyLong_AsUnsignedLongLongMask(own(PyNumber_Index(seed.ptr())).ptr());
}

SelfResult enter_simulation(nb::pointer_and_handle<SimulationContext> self) {
  self.p->simulation = std::make_shared<Simulation>(self.p->options);
  // It stays alive until it exits: the garbage collector, which holds the GIL, could not finish it.
  self.h.inc_ref();
  self.p->is_entered = true;
  return nb::borrow(self.h);
}

/// Ctrl-C leaves at once. Any other exception may be a race's symptom, so the race is still raised,
/// with that exception as its context.
void exit_simulation(nb::pointer_and_handle<SimulationContext> self, const nb::args& error) {
  if (!std::exchange(self.p->is_entered, false)) return;
  self.h.dec_ref();
  const bool interrupted =
      error.size() > 0 && PyErr_GivenExceptionMatches(error[0].ptr(), PyExc_KeyboardInterrupt) != 0;
  const std::shared_ptr<Simulation> simulation = self.p->simulation;
  without_gil([&] { interrupted ? simulation->abandon() : simulation->finish(); });
}

void bind_simulate(nb::module_& module) {
  const SimulateOptions defaults;
  nb::class_<SimulationContext>(module, "simulate",
                                "Inside `with`, the devices sim:N exist. Raises RaceError on exit.")
      .def(
          "__init__",
          [](SimulationContext* self, nb::handle devices, std::string_view peer_access,
             nb::handle seed, bool check, double max_delay,
             const std::optional<std::filesystem::path>& trace, nb::handle total_memory, bool fp16,
             bool fp64, bool atomic64, bool bfloat16) {
            new (self)
                SimulationContext{{.devices = to_int("simulate", "devices", devices),
                                   .peer_access = parse_peer_access(peer_access),
                                   .seed = to_seed(seed),
                                   .check = check,
                                   .max_delay = max_delay,
                                   .trace = trace.value_or(""),
                                   .total_memory = to_int("simulate", "total_memory", total_memory),
                                   .has_fp16 = fp16,
                                   .has_fp64 = fp64,
                                   .has_atomic64 = atomic64,
                                   .has_bfloat16_conversions = bfloat16}};
          },
          "devices"_a = defaults.devices, "peer_access"_a = "all", "seed"_a = 0, nb::kw_only(),
          "check"_a = true, "max_delay"_a = defaults.max_delay, "trace"_a = nb::none(),
          "total_memory"_a = defaults.total_memory, "has_fp16"_a = true, "has_fp64"_a = true,
          "has_atomic64"_a = true, "has_bfloat16_conversions"_a = true)
      .def("__enter__", enter_simulation)
      .def("__exit__", exit_simulation)
      .def_prop_ro(
          "races",
          [](const SimulationContext& self) -> TextsResult {
            nb::list reports;
            if (!self.simulation) return reports;
            for (const std::string& report : self.simulation->races())
              reports.append(to_python(report));
            return reports;
          },
          "A report for each distinct race so far.");
}

}  // namespace

void bind_devices(nb::module_& module) {
  module.def(
      "device_count", [](nb::handle type) { return device_count(to_optional_type(type)); },
      "type"_a = nb::none(), "How many devices of a type there are; 0 if its backend is absent.");
  module.def(
      "current_device", [](nb::handle type) { return current_device(to_optional_type(type)); },
      "type"_a = nb::none(), "The index of this thread's current device of a type.");
  module.def(
      "set_device", [](nb::handle device) { set_device(to_device(device)); }, "device"_a,
      "Makes a device current for this thread.");
  def_on_device(module, "synchronize", synchronize, "Waits for every stream of one device.");
  nb::class_<DeviceContext>(module, "device",
                            "Makes a device current inside `with`. None changes nothing.")
      .def(
          "__init__",
          [](DeviceContext* self, nb::handle device) {
            new (self) DeviceContext{to_optional_device(device)};
          },
          "device"_a.none())
      .def("__enter__",
           [](const DeviceContext& self) {
             push_guard(&self, std::make_shared<DeviceGuard>(self.device));
           })
      .def("__exit__", [](const DeviceContext& self, const nb::args&) { pop_guard(&self); });
  bind_properties(module);
  bind_memory(module);
  bind_simulate(module);
}

}  // namespace restride::python
