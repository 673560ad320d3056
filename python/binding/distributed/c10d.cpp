// Collectives with torch.distributed's conventions, for restride.torch. Each gives a Work if it is
// asynchronous, and else None.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <set>

#include "binding/distributed/work.h"
#include "binding/runtime/arguments.h"
#include "distributed/collect.h"
#include "distributed/communicator.h"
#include "distributed/deadlock.h"
#include "distributed/messages.h"
#include "distributed/work.h"
#include "runtime/interop/framework.h"

namespace restride::python {
namespace {

using Form = distributed::Collective::Form;
using nb::handle;

class C10d {
 public:
  explicit C10d(const Group& group) : communicator_(group.communicator()), size_(group.size()) {}

  nb::object all_reduce(handle tensor, handle op, bool is_async) const {
    const Tensor x = view("all_reduce", tensor, is_async);
    return run({distributed::Collective::Kind::kAllReduce,
                {&x, 1},
                {&x, 1},
                to_reduction("all_reduce", op)},
               is_async);
  }

  nb::object reduce(handle tensor, handle op, int64_t root, bool is_async) const {
    const Tensor x = view("reduce", tensor, is_async);
    return run({distributed::Collective::Kind::kReduce,
                {&x, 1},
                {&x, is_own(root) ? 1U : 0U},
                to_reduction("reduce", op),
                root},
               is_async);
  }

  nb::object broadcast(handle tensor, int64_t root, bool is_async) const {
    const Tensor x = view("broadcast", tensor, is_async);
    return run({.kind = distributed::Collective::Kind::kBroadcast,
                .inputs = {&x, 1},
                .outputs = {&x, is_own(root) ? 0U : 1U},
                .root = root},
               is_async);
  }

  nb::object all_gather_single(handle output, handle input, bool is_async) const {
    const Tensor out = view("all_gather", output, is_async);
    const Tensor x = view("all_gather", input, is_async);
    return run({distributed::Collective::Kind::kAllGather, {&x, 1}, {&out, 1}}, is_async);
  }

  nb::object gather_single(handle output, handle input, int64_t root, bool is_async) const {
    const Tensor x = view("gather", input, is_async);
    const Tensor out = is_own(root) ? view("gather", output, is_async) : x;
    return run({.kind = distributed::Collective::Kind::kGather,
                .inputs = {&x, 1},
                .outputs = {&out, is_own(root) ? 1U : 0U},
                .root = root},
               is_async);
  }

  nb::object reduce_scatter_single(handle output, handle input, handle op, bool is_async) const {
    const Tensor out = view("reduce_scatter", output, is_async);
    const Tensor x = view("reduce_scatter", input, is_async);
    return run({distributed::Collective::Kind::kReduceScatter,
                {&x, 1},
                {&out, 1},
                to_reduction("reduce_scatter", op)},
               is_async);
  }

  nb::object all_to_all_single(handle output, handle input, std::vector<int64_t> received,
                               std::vector<int64_t> sent, bool is_async) const {
    const Tensor out = view("all_to_all", output, is_async);
    const Tensor x = view("all_to_all", input, is_async);
    // PyTorch's sizes count rows. Those that are out of range stay so, for the planner to refuse.
    const auto to_elements = [&](const Tensor& tensor, std::vector<int64_t>& sizes) {
      const int64_t rows = tensor.ndim() > 0 ? tensor.shape()[0] : 1;
      if (sizes.empty()) sizes.assign(size_, rows / size_);
      for (int64_t& size : sizes) {
        if (0 < size && rows > 0) size = std::min(size, rows + 1) * (tensor.numel() / rows);
      }
    };
    to_elements(x, sent);
    to_elements(out, received);
    return run({.kind = distributed::Collective::Kind::kAllToAll,
                .inputs = {&x, 1},
                .outputs = {&out, 1},
                .split_sizes = sent,
                .concat_sizes = received,
                .form = Form::kUneven},
               is_async);
  }

  /// The collectives in which one side, or both, is a list with a tensor for each rank.
  nb::object with_lists(distributed::Collective::Kind kind, handle outputs, handle inputs,
                        handle op, int64_t root, bool is_async) const {
    const std::string_view name = distributed::Collective{kind}.name();
    const auto views = [&](handle list) {
      std::vector<Tensor> tensors;
      for (const handle item : to_items(name, "the list", list))
        tensors.push_back(view(name, item, is_async));
      return tensors;
    };
    std::vector<Tensor> outs = views(outputs);
    without_gil([&] { divert_repeats(name, outs); });
    const std::vector<Tensor> xs = views(inputs);
    const bool has_outputs = kind != distributed::Collective::Kind::kGather || is_own(root);
    const bool has_inputs = kind != distributed::Collective::Kind::kScatter || is_own(root);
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

  /// Lets this rank's earlier collectives end, and then closes the group.
  void shutdown() const {
    without_gil([&] {
      if (!communicator_->peers().has_forked())
        const distributed::SerialQueue::Lock lock(communicator_->queue());
      communicator_->close();
    });
  }

  void follow_nccl() const { communicator_->channels().follow_nccl(); }

  void abort() const { communicator_->abort(); }

  double timeout() const { return communicator_->peers().timeout().count(); }
  void set_timeout(double seconds) const {
    distributed::check_timeout("set_timeout", Seconds(seconds));
    communicator_->peers().set_timeout(Seconds(seconds));
  }

  /// PyTorch waits for its messages itself, so they are always asynchronous.
  PyWork post(bool is_send, handle tensor, std::optional<int64_t> peer, int64_t tag,
              bool is_async) const {
    const Tensor x = view(is_send ? "send" : "recv", tensor, is_async);
    return {.work = without_gil([&] {
              return distributed::start(*communicator_,
                                        distributed::MessageCall{is_send, x, peer, tag, true});
            }),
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

  /// A list may name one tensor several times, and the last piece then stays.
  static void divert_repeats(std::string_view op, std::vector<Tensor>& outs) {
    std::set<std::pair<void*, int64_t>> later;
    for (auto out = outs.rbegin(); out != outs.rend(); ++out) {
      if (out->numel() == 0 || later.emplace(out->data_ptr(), out->nbytes()).second) continue;
      *out = runtime::new_result(op, out->shape(), out->dtype(), out->device(), *out);
    }
  }

  nb::object run(distributed::Collective call, bool is_async) const {
    call.is_flat = true;
    if (is_async) {
      PyWork work{without_gil([&] { return distributed::start(*communicator_, call); })};
      work.used.assign(call.inputs.begin(), call.inputs.end());
      work.used.insert(work.used.end(), call.outputs.begin(), call.outputs.end());
      return nb::cast(std::move(work));
    }
    without_gil([&] { distributed::collect_now(*communicator_, call); });
    return nb::none();
  }

  std::shared_ptr<distributed::Communicator> communicator_;
  int64_t size_;
};

}  // namespace

void bind_c10d(nb::module_& module) {
  using nb::literals::operator""_a;
  module.def("note_wait_for_group", [](bool has_just_begun) {
    without_gil([&] { distributed::note_wait_for_group(has_just_begun); });
  });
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
      .def("follow_nccl", &C10d::follow_nccl)
      .def("abort", &C10d::abort)
      .def("shutdown", &C10d::shutdown)
      .def_prop_rw("timeout", &C10d::timeout, &C10d::set_timeout);
  for (const distributed::Collective::Kind kind :
       {distributed::Collective::Kind::kAllGather, distributed::Collective::Kind::kGather,
        distributed::Collective::Kind::kReduceScatter, distributed::Collective::Kind::kScatter,
        distributed::Collective::Kind::kAllToAll}) {
    c10d.def(distributed::Collective{kind}
                 .name()
                 .data(),  // NOLINT(bugprone-suspicious-stringview-data-usage): a literal
             [kind](const C10d& self, handle outputs, handle inputs, handle op, int64_t root,
                    bool is_async) {
               return self.with_lists(kind, outputs, inputs, op, root, is_async);
             });
  }
}

}  // namespace restride::python
