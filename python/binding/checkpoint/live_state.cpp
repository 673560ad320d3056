// What restride.torch's load and save need.

#include "binding/checkpoint/conversions.h"
#include "binding/distributed/dist_tensor.h"
#include "binding/runtime/interop/torch/torch_tensors.h"
#include "checkpoint/live/load.h"
#include "checkpoint/live/save.h"
#include "runtime/device/interrupt.h"

namespace restride::python {
namespace {

using checkpoint::LiveState;
using nb::literals::operator""_a;

void allow_interrupts(int64_t /*done_bytes*/, int64_t /*total_bytes*/) {
  runtime::interrupt_check.load()();
}

/// A sync keeps its views between calls, and so must not keep PyTorch's memory, which a trainer may
/// want to free. The caller asks a StateWatch before each use.
Tensor borrow(std::string_view op, nb::handle object) {
  Tensor view = to_tensor(op, object, Use::kKeep);
  if (!is_torch(object) || view.device().type == DeviceType::kSim) return view;
  const auto storage = std::make_shared<runtime::Storage>(*view.storage());
  storage->owner.reset();
  storage->foreign = nullptr;
  return {storage, view.layout(), view.dtype()};
}

void add_live(LiveState& self, const std::string& name, nb::handle tensor, nb::handle shape,
              nb::handle start, const Cuts& cuts) {
  const std::string op = fmt::format("{}: tensor {}", self.op, quote(name));
  if (nb::isinstance<PyDistTensor>(tensor)) {
    const auto& own = nb::cast<const PyDistTensor&>(tensor);
    RESTRIDE_CHECK(!own.has_changed(),
                   "{}: its memory has changed since from_local adopted it; call from_local again",
                   op);
    return self.add(name, own.tensor);
  }
  const Tensor local =
      is_one_of(self.op, {"load", "save"})
          ? to_held_tensor(op, tensor, self.op == "load" ? Use::kWrite : Use::kRead,
                           /*is_held=*/true)
          : borrow(op, tensor);
  if (shape.is_none()) return self.add_plain(name, local);
  self.add(name, local, to_dims(op, "shape", shape), make_part(local.shape(), start, cuts));
}

}  // namespace

void bind_live_state(nb::module_& internal) {
  nb::class_<LiveState>(internal, "LiveState")
      .def(nb::init<std::string_view>())
      .def("add", add_live, "name"_a, "tensor"_a, "shape"_a = nb::none(), "start"_a = nb::none(),
           "cuts"_a = Cuts())
      .def("add_item",
           [](LiveState& self, const std::string& name, const nb::bytes& bytes) {
             self.catalog.items[name] = {[own = bytes_to_string(bytes)] { return own; }};
           })
      .def("set_ties", [](LiveState& self, const std::string& name,
                          std::vector<std::string> names) { self.ties[name] = std::move(names); })
      .def("set_keys", [](LiveState& self, const std::string& name, checkpoint::Keys keys) {
        if (keys.size() > 1) self.catalog.keys[name] = std::move(keys);
      });
  internal.def(
      "load",
      [](const Checkpoint& source, LiveState& state, const std::string& layout, int64_t rank,
         const std::optional<Path>& rules, bool invert, const std::string& format,
         const std::optional<std::string>& quantize) {
        const ReleaseGil released;
        checkpoint::load(*source.state(), std::move(state),
                         {layout, rank, rules, invert, format, quantize}, allow_interrupts);
      },
      "source"_a, "state"_a, "layout"_a, "rank"_a, "rules"_a.none(), "invert"_a, "format"_a,
      "quantize"_a.none());
  nb::class_<checkpoint::Save>(internal, "Save")
      .def(
          "__init__",
          [](checkpoint::Save* self, const nb::callable& collect, const Path& path,
             const std::optional<Group>& group) {
            const auto take = [&] {
              const AcquireGil acquired;
              const nb::object state = collect();
              return std::move(nb::cast<LiveState&>(state));
            };
            const ReleaseGil released;
            new (self) checkpoint::Save(take, path, group);
          },
          "collect"_a, "path"_a, "group"_a.none())
      .def("stage", [](checkpoint::Save& self) { without_gil([&] { self.stage(); }); })
      .def("write",
           [](checkpoint::Save& self) { without_gil([&] { self.write(allow_interrupts); }); });
}

}  // namespace restride::python
