// Collectives with torch.distributed's conventions, for restride.torch. Each gives a Work if it is
// asynchronous, and else None.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "comm/collect.h"
#include "comm/communicator.h"
#include "comm/messages.h"
#include "comm/pending_call.h"
#include "work.h"

namespace restride::python {
namespace {

using Form = Collective::Form;
using nb::handle;

class C10d {
 public:
  explicit C10d(const Group& group) : communicator_(group.communicator()), size_(group.size()) {}

  nb::object all_reduce(handle tensor, handle op, bool is_async) const {
    const Tensor x = view("all_reduce", tensor, is_async);
    return run({Collective::Kind::kAllReduce, {&x, 1}, {&x, 1}, to_reduction("all_reduce", op)},
               is_async);
  }

  nb::object reduce(handle tensor, handle op, int64_t root, bool is_async) const {
    const Tensor x = view("reduce", tensor, is_async);
    return run({Collective::Kind::kReduce,
                {&x, 1},
                {&x, is_own(root) ? 1U : 0U},
                to_reduction("reduce", op),
                root},
               is_async);
  }

  nb::object broadcast(handle tensor, int64_t root, bool is_async) const {
    const Tensor x = view("broadcast", tensor, is_async);
    return run({.kind = Collective::Kind::kBroadcast,
                .inputs = {&x, 1},
                .outputs = {&x, is_own(root) ? 0U : 1U},
                .root = root},
               is_async);
  }

  nb::object all_gather_single(handle output, handle input, bool is_async) const {
    Tensor out = view("all_gather", output, is_async);
    Tensor x = view("all_gather", input, is_async);
    line_up(out, x);
    return run({Collective::Kind::kAllGather, {&x, 1}, {&out, 1}}, is_async);
  }

  nb::object gather_single(handle output, handle input, int64_t root, bool is_async) const {
    Tensor x = view("gather", input, is_async).unsqueeze(0);
    Tensor out = is_own(root) ? view("gather", output, is_async) : x;
    if (is_own(root)) reshape_to_pieces(out, x);
    return run({.kind = Collective::Kind::kGather,
                .inputs = {&x, 1},
                .outputs = {&out, is_own(root) ? 1U : 0U},
                .root = root},
               is_async);
  }

  nb::object reduce_scatter_single(handle output, handle input, handle op, bool is_async) const {
    Tensor out = view("reduce_scatter", output, is_async);
    Tensor x = view("reduce_scatter", input, is_async);
    line_up(x, out);
    return run(
        {Collective::Kind::kReduceScatter, {&x, 1}, {&out, 1}, to_reduction("reduce_scatter", op)},
        is_async);
  }

  nb::object all_to_all_single(handle output, handle input, std::vector<int64_t> received,
                               std::vector<int64_t> sent, bool is_async) const {
    Tensor out = view("all_to_all", output, is_async);
    Tensor x = view("all_to_all", input, is_async);
    const auto complete = [&](const Tensor& tensor, std::vector<int64_t>& sizes) {
      if (sizes.empty() && tensor.ndim() > 0) sizes.assign(size_, tensor.shape()[0] / size_);
    };
    complete(x, sent);
    complete(out, received);
    return run({.kind = Collective::Kind::kAllToAll,
                .inputs = {&x, 1},
                .outputs = {&out, 1},
                .split_sizes = sent,
                .concat_sizes = received,
                .form = Form::kUneven},
               is_async);
  }

  /// The collectives in which one side, or both, is a list with a tensor for each rank.
  nb::object with_lists(Collective::Kind kind, handle outputs, handle inputs, handle op,
                        int64_t root, bool is_async) const {
    const std::string_view name = Collective{kind}.name();
    const auto views = [&](handle list) {
      std::vector<Tensor> tensors;
      for (const handle item : to_items(name, "the list", list))
        tensors.push_back(view(name, item, is_async));
      return tensors;
    };
    const std::vector<Tensor> outs = views(outputs);
    const std::vector<Tensor> xs = views(inputs);
    const bool has_outputs = kind != Collective::Kind::kGather || is_own(root);
    const bool has_inputs = kind != Collective::Kind::kScatter || is_own(root);
    RESTRIDE_CHECK(
        outs.empty() != has_outputs && xs.empty() != has_inputs,
        "{}: got {} inputs and {} outputs; the root alone has a list, and it is not empty", name,
        xs.size(), outs.size());
    return run({.kind = kind,
                .inputs = xs,
                .outputs = outs,
                .op = to_reduction(name, op),
                .root = root,
                .form = Form::kLists},
               is_async);
  }

  nb::object barrier(bool is_async) const { return run({}, is_async); }

  /// Completes when this rank's earlier collectives have. The others take no part.
  PyWork after_earlier_calls() const {
    return {without_gil([&] {
      return start_collective("wait", communicator_, {}, [](auto) { return no_result(); });
    })};
  }

  double timeout() const { return communicator_->peers().timeout().count(); }
  void set_timeout(double seconds) const {
    check_timeout("set_timeout", Seconds(seconds));
    communicator_->peers().set_timeout(Seconds(seconds));
  }

  /// PyTorch waits for its messages itself, so they are always asynchronous.
  PyWork post(bool is_send, handle tensor, std::optional<int64_t> peer, int64_t tag,
              bool is_async) const {
    const Tensor x = view(is_send ? "send" : "recv", tensor, is_async);
    return {.work = without_gil(
                [&] { return start(communicator_, Message{is_send, x, peer, tag, true}); }),
            .used = {x}};
  }

 private:
  static Tensor view(std::string_view op, handle object, bool is_async) {
    // The result of a functional collective stands in for a tensor until it is waited for.
    if (std::string_view(Py_TYPE(object.ptr())->tp_name) == "AsyncCollectiveTensor") {
      return to_held_tensor(op, object.attr("trigger_wait")(), Use::kRaw, /*is_held=*/true);
    }
    return to_held_tensor(op, object, Use::kRaw, is_async);
  }

  bool is_own(int64_t rank) const { return rank == communicator_->peers().rank(); }

  /// PyTorch lets `whole` be the pieces joined, or stacked, or anything with as many elements.
  void line_up(Tensor& whole, Tensor& piece) const {
    if (piece.ndim() == 0 || whole.ndim() == piece.ndim() + 1) piece = piece.unsqueeze(0);
    reshape_to_pieces(whole, piece);
  }

  void reshape_to_pieces(Tensor& whole, const Tensor& piece) const {
    Dims joined = piece.shape();
    joined[0] *= size_;
    if (joined == whole.shape() || product(joined) != whole.numel()) return;
    if (const std::optional<Layout> layout = whole.layout().reshape(joined)) {
      whole = Tensor(whole.storage(), *layout, whole.dtype());
    }
  }

  nb::object run(const Collective& call, bool is_async) const {
    if (is_async) {
      PyWork work{without_gil([&] { return start(communicator_, call); })};
      work.used.assign(call.inputs.begin(), call.inputs.end());
      work.used.insert(work.used.end(), call.outputs.begin(), call.outputs.end());
      return nb::cast(std::move(work));
    }
    without_gil([&] {
      const Turns::Turn turn = take_turn(call.name(), *communicator_);
      collect_now(*communicator_, call);
    });
    return nb::none();
  }

  std::shared_ptr<Communicator> communicator_;
  int64_t size_;
};

}  // namespace

void bind_c10d(nb::module_& module) {
  using nb::literals::operator""_a;
  nb::class_<C10d> c10d(module, "C10d");
  c10d.def(nb::init<const Group&>())
      .def("all_reduce", &C10d::all_reduce)
      .def("reduce", &C10d::reduce)
      .def("broadcast", &C10d::broadcast)
      .def("all_gather_single", &C10d::all_gather_single)
      .def("reduce_scatter_single", &C10d::reduce_scatter_single)
      .def("all_to_all_single", &C10d::all_to_all_single)
      .def("barrier", &C10d::barrier)
      .def("post", &C10d::post, "is_send"_a, "tensor"_a, "peer"_a.none(), "tag"_a, "is_async"_a)
      .def("gather_single", &C10d::gather_single, "output"_a.none(), "input"_a, "root"_a,
           "is_async"_a)
      .def("after_earlier_calls", &C10d::after_earlier_calls)
      .def_prop_rw("timeout", &C10d::timeout, &C10d::set_timeout);
  for (const Collective::Kind kind :
       {Collective::Kind::kAllGather, Collective::Kind::kGather, Collective::Kind::kReduceScatter,
        Collective::Kind::kScatter, Collective::Kind::kAllToAll}) {
    c10d.def(Collective{kind}
                 .name()
                 .data(),  // NOLINT(bugprone-suspicious-stringview-data-usage): a literal
             [kind](const C10d& self, handle outputs, handle inputs, handle op, int64_t root,
                    bool is_async) {
               return self.with_lists(kind, outputs, inputs, op, root, is_async);
             });
  }
}

}  // namespace restride::python
