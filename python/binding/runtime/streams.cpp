#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <algorithm>

#include "binding/runtime/arguments.h"
#include "binding/runtime/guards.h"
#include "binding/runtime/interop/interop.h"
#include "binding/runtime/interop/numpy_arrays.h"
#include "restride/runtime/stream.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;
using Waits = nb::call_guard<ReleaseGil>;

/// An exception crosses to another thread as text, because nothing there holds the GIL.
StreamFunction to_stream_function(nb::handle callable, bool runs_at_once) {
  return [held = hold(callable), runs_at_once](std::span<const Tensor> reads,
                                               std::span<const Tensor> writes) {
    const AcquireGil acquired;
    try {
      nb::list arrays;
      for (const std::span<const Tensor> tensors : {reads, writes}) {
        // From here on the arrays keep the memory in place, for as long as the function has them.
        for (const Tensor& tensor : tensors) arrays.append(to_numpy(in_place("launch", tensor)));
        let_go(tensors);
      }
      call_on_any_thread(static_cast<PyObject*>(held.get()), nb::tuple(arrays));
      for (const Tensor& tensor : writes) {
        if (tensor.storage()->is_abandoned()) runtime::fail_lost_result("launch");
      }
    } catch (const nb::python_error& error) {
      if (runs_at_once) throw;
      throw std::runtime_error(error.what());
    }
  };
}

void launch(const Stream& self, nb::handle function, nb::handle reads, nb::handle writes,
            const std::optional<std::string>& name) {
  constexpr std::string_view kOp = "launch";
  if (PyCallable_Check(function.ptr()) == 0) wrong_type(kOp, "the function", function, "callable");
  const auto view_all = [&](std::string_view what, nb::handle objects) {
    std::vector<Tensor> tensors;
    for (const nb::handle object : to_tensor_items(kOp, what, objects)) {
      const Tensor tensor = to_tensor(kOp, object, Use::kKeep);
      // On the stream's own GPU, record_stream is enough.
      const bool is_ordered = tensor.device() != Device() && tensor.device() == self.device();
      tensors.push_back(is_ordered ? tensor : in_place(kOp, tensor));
    }
    return tensors;
  };
  const LaunchOptions options{
      .reads = view_all("reads", reads),
      .writes = view_all("writes", writes),
      .name = name ? *name : nb::str(nb::getattr(function, "__name__", nb::str("launch"))).c_str()};
  StreamFunction work = to_stream_function(function, self.device() == Device());
  const ReleaseGil released;
  self.launch(std::move(work), options);
}

void bind_event(nb::class_<Event>& type) {
  type.def(nb::init<bool>(), "enable_timing"_a = false)
      .def("record", &Event::record, "stream"_a = nb::none(), Waits(),
           "Marks the point that a stream, or the current one, has been given work up to.")
      .def("wait", &Event::wait, "stream"_a = nb::none(), Waits(),
           "Makes later work of a stream, or the current one, wait for this event.")
      .def("query", &Event::query, Waits(),
           "Whether the work before it is done. It does not block.")
      .def("synchronize", &Event::synchronize, Waits(), "Blocks until the work before it is done.")
      .def("elapsed_time", &Event::elapsed_time, "end_event"_a, Waits(),
           "The milliseconds from this event to another. Both need enable_timing.")
      .def_prop_ro("event_id", &Event::event_id, "The native handle; 0 before the first record.")
      .def_prop_ro(
          "device",
          [](const Event& self) {
            const std::optional<Device> device = self.device();
            return device ? std::optional(to_string(*device)) : std::nullopt;
          },
          "Where it was recorded; None before that.")
      .def("__repr__", [](const Event& self) {
        const std::optional<Device> device = self.device();
        return device ? fmt::format("Event(device='{}', event_id={:#x})", to_string(*device),
                                    self.event_id())
                      : "Event(uninitialized)";
      });
}

void bind_stream(nb::class_<Stream>& type) {
  type.def(
          "__init__",
          [](Stream* self, nb::handle device, nb::handle priority) {
            const int64_t wanted =
                std::clamp<int64_t>(to_int("Stream", "priority", priority), -1, 1);
            new (self) Stream(to_optional_device(device), static_cast<int>(wanted));
          },
          "device"_a = nb::none(), "priority"_a = 0)
      .def_prop_ro(
          "device", [](const Stream& self) { return to_string(self.device()); },
          "The device that it runs on.")
      .def_prop_ro("priority", &Stream::priority, "A lower number runs sooner.")
      .def_prop_ro("stream_id", &Stream::stream_id, "Its number among its device's streams.")
      .def_prop_ro("native_handle", &Stream::native_handle,
                   "The cudaStream_t or sycl::queue*, as an integer.")
      .def("wait_event", &Stream::wait_event, "event"_a, Waits(),
           "Makes later work wait for the event. The host does not wait.")
      .def("wait_stream", &Stream::wait_stream, "stream"_a, Waits(),
           "Makes later work wait for all that the other stream has been given so far.")
      .def(
          "record_event", [](const Stream& self, Event* event)->Returned<"Event"> {
            nb::object result = event != nullptr ? nb::find(*event) : nb::cast(Event());
            const auto& target = nb::cast<const Event&>(result);
            without_gil([&] { target.record(self); });
            return result;
          },
          "event"_a = nb::none(), "Records the event, or a new one, and returns it.")
      .def("query", &Stream::query, Waits(), "Whether all its work is done. It does not block.")
      .def("synchronize", &Stream::synchronize, Waits(), "Blocks until all its work is done.")
      .def("launch", launch, "function"_a, "reads"_a = nb::tuple(), "writes"_a = nb::tuple(),
           "name"_a = nb::none(), "Calls function(*reads, *writes) in its turn, with NumPy views.")
      .def("__enter__",
           [](nb::pointer_and_handle<Stream> self) -> SelfResult {
             push_guard(self.p, std::make_shared<StreamGuard>(*self.p));
             return nb::borrow(self.h);
           })
      .def("__exit__", [](const Stream& self, const nb::args&) { pop_guard(&self); })
      .def(
          "__eq__", [](const Stream& self, const Stream& other) { return self == other; },
          nb::is_operator())
      .def("__hash__", &Stream::native_handle)
      .def("__repr__", [](const Stream& self) {
        return fmt::format("Stream(device='{}', stream_id={}, priority={})",
                           to_string(self.device()), self.stream_id(), self.priority());
      });
}

}  // namespace

void bind_streams(nb::module_& module) {
  nb::class_<Stream> stream(module, "Stream", "Runs work in order. Inside `with`, it is current.");
  nb::class_<Event> event(module, "Event", "A point in a stream.");
  bind_stream(stream);
  bind_event(event);
  module.def(
      "current_stream",
      [](nb::handle device) { return current_stream(to_optional_device(device)); },
      "device"_a = nb::none(), "The stream on which this thread's work for a device goes.");
  module.def(
      "default_stream",
      [](nb::handle device) { return default_stream(to_optional_device(device)); },
      "device"_a = nb::none(), "The stream that is current until another is set.");
  module.def("set_stream", set_stream, "stream"_a, "Makes a stream and its device current.");
  module.def(
      "get_stream_from_external",
      [](uintptr_t handle, nb::handle device) {
        return get_stream_from_external(handle, to_optional_device(device));
      },
      "handle"_a, "device"_a = nb::none(), "Wraps a native stream, which the caller keeps alive.");
}

}  // namespace restride::python
