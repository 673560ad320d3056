// What the WeightSenders and WeightReceivers of restride and restride.torch need.

#include <nanobind/stl/tuple.h>

#include "binding/checkpoint/conversions.h"
#include "binding/distributed/launching.h"
#include "checkpoint/sync/receiving/receiver.h"
#include "checkpoint/sync/sending/sender.h"

namespace restride::python {
namespace {

namespace weight_sync = checkpoint::weight_sync;
using weight_sync::Venue;

/// Calls a method of a restride._checkpoint.venue.Venue, on any thread.
class PythonVenue {
 public:
  explicit PythonVenue(nb::handle object) : object_(hold(object)) {}

  template <class Result, class... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    const AcquireGil acquired;
    const nb::object result =
        call_on_any_thread(object().attr(method), nb::make_tuple(arguments...));
    if constexpr (!std::is_void_v<Result>) return nb::cast<Result>(result);
  }

  std::shared_ptr<Transport> connect(int64_t rank, const std::string& own_host,
                                     const Venue::Wire& wire) const {
    // Gloo keeps its store, which must not reach the wire later.
    const auto lent = std::make_shared<const Venue::Wire*>(&wire);
    const auto use = [weak = std::weak_ptr(lent)] {
      const auto own = weak.lock();
      if (!own) throw Error("the two ends have met already");
      return *own;
    };
    const AcquireGil acquired;
    const nb::object write = nb::cpp_function([use](const nb::bytes& bytes) {
      const std::string text = bytes_to_string(bytes);
      without_gil([&] { use()->write(text); });
    });
    const nb::object read =
        nb::cpp_function([use] { return to_bytes(without_gil([&] { return use()->read(); })); });
    try {
      return to_transport(
          call_on_any_thread(object().attr("connect"), nb::make_tuple(rank, own_host, write, read)),
          rank, 2);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_RuntimeError)) throw;
      throw DeviceError(escape(nb::str(error.value()).c_str()));
    }
  }

 private:
  nb::handle object() const { return static_cast<PyObject*>(object_.get()); }

  std::shared_ptr<void> object_;
};

Venue to_venue(nb::handle object) {
  const PythonVenue own(object);
  Venue venue{nb::cast<Path>(object.attr("address")), nb::cast<std::string>(object.attr("host"))};
  venue.takes_shortcuts = nb::cast<bool>(object.attr("takes_shortcuts"));
  if (!object.attr("token").is_none()) {
    venue.sign = [own](const std::string& text) { return own.call<std::string>("sign", text); };
  }
  if (venue.host.empty()) return venue;
  venue.publish = [own](const std::string& text) { own.call<void>("publish", text); };
  venue.look_up = [own] { return own.call<std::optional<std::string>>("look_up"); };
  venue.connect = std::bind_front(&PythonVenue::connect, own);
  return venue;
}

/// `collect` gives a LiveState or None.
std::optional<checkpoint::LiveState> take_state(const nb::callable& collect) {
  const AcquireGil acquired;
  const nb::object state = collect();
  if (state.is_none()) return std::nullopt;
  return std::move(nb::cast<checkpoint::LiveState&>(state));
}

struct PyReceiver {
  std::shared_ptr<weight_sync::Receiver> receiver;
};

}  // namespace

/// Python closes both before it drops them, because their threads may need the GIL to end.
void bind_weight_sync(nb::module_& internal) {
  using nb::literals::operator""_a;
  using weight_sync::Sender;
  nb::class_<Sender>(internal, "Sender")
      .def(
          "__init__",
          [](Sender* self, const nb::callable& collect, nb::handle venue, int64_t receivers,
             const std::string& config, const std::optional<Group>& group) {
            Venue own = to_venue(venue);
            const ReleaseGil released;
            new (self) Sender([&] { return take_state(collect).value(); }, std::move(own),
                              receivers, config, group);
          },
          "collect"_a, "venue"_a, "receivers"_a, "config"_a, "group"_a.none())
      .def("send",
           [](Sender& self, double timeout, const nb::callable& refresh) {
             const Delivery done = without_gil(
                 [&] { return self.send(Seconds(timeout), [&] { return take_state(refresh); }); });
             return std::tuple(done.version, done.receivers, to_list(done.failures));
           })
      .def("close", [](Sender& self) { without_gil([&] { self.close(); }); });
  nb::class_<PyReceiver>(internal, "Receiver")
      .def(
          "__init__",
          [](PyReceiver* self, checkpoint::LiveState& state, nb::handle venue,
             const SourceOptions& source, const std::string& layout, int64_t rank,
             const std::optional<Path>& rules, bool invert, const std::string& format,
             const std::optional<std::string>& quantize) {
            new (self) PyReceiver{weight_sync::Receiver::open(
                std::move(state), to_venue(venue), {layout, rank, rules, invert, format, quantize},
                source)};
          },
          "state"_a, "venue"_a, "source"_a, "layout"_a, "rank"_a, "rules"_a.none(), "invert"_a,
          "format"_a, "quantize"_a.none())
      .def(
          "receive",
          [](PyReceiver& self, std::optional<double> timeout, const nb::callable& refresh) {
            const ReleaseGil released;
            return self.receiver->receive(timeout ? std::optional(Seconds(*timeout)) : std::nullopt,
                                          [&] { return take_state(refresh); });
          },
          "timeout"_a.none(), "refresh"_a)
      .def("transports", [](PyReceiver& self) { return self.receiver->transports(); })
      .def("close", [](PyReceiver& self) { without_gil([&] { self.receiver->close(); }); });
}

}  // namespace restride::python
