#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "binding/distributed/launching.h"
#include "binding/distributed/work.h"
#include "binding/runtime/arguments.h"
#include "distributed/work.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;

nb::object to_result(const Tensor& result, const Origin& origin, nb::handle out) {
  if (result.storage() == distributed::no_result().storage()) return nb::none();
  return out.is_valid() && !out.is_none() ? nb::borrow(out) : origin.give(result);
}

/// The tensors of one call. `run(f)` calls `f(collectives)` now or in the background.
class Arguments {
 public:
  Arguments(std::string_view op, nb::handle x, nb::handle out, bool is_async)
      : op_(op), x_object_(x), out_object_(out), is_async_(is_async) {
    if (!out.is_none()) out_.emplace(to_held_tensor(op, out, Use::kWrite, is_async));
    if (!x.is_none() && !x.is(out)) x_.emplace(to_held_tensor(op, x, Use::kRead, is_async));
  }

  const Tensor& x() const { return x_ ? *x_ : *out_; }
  const std::optional<Tensor>& x_if_any() const { return x_object_.is(out_object_) ? out_ : x_; }
  const Tensor* out() const { return out_ ? &*out_ : nullptr; }
  PieceOptions pieces(nb::handle sizes) const {
    if (sizes.is_none()) return {.out = out()};
    PieceOptions options{to_ints(op_, "sizes", sizes), out()};
    RESTRIDE_CHECK(!options.sizes.empty(), "{}: sizes is empty; give one per rank, or None", op_);
    return options;
  }

  /// `returned` stands for the result, unless it is None.
  template <class Call>
  nb::object run(const Group& group, const Call& call, nb::handle returned = {}) const {
    if (!returned.is_valid()) returned = out_object_;
    const Origin origin = returned.is_none() && x_ ? Origin(x_object_) : Origin();
    if (is_async_) {
      PyWork work{without_gil([&] { return call(group.async()); }), origin, nb::borrow(returned)};
      if (x_) work.used.push_back(*x_);
      if (out_) work.used.push_back(*out_);
      return nb::cast(std::move(work));
    }
    return to_result(without_gil([&] { return call(group); }), origin, returned);
  }

 private:
  std::string_view op_;
  nb::handle x_object_;
  nb::handle out_object_;
  bool is_async_;
  std::optional<Tensor> x_;
  std::optional<Tensor> out_;
};

template <class Call>
nb::object run_for_nothing(const Group& group, bool is_async, const Call& call,
                           const std::vector<Tensor>& used = {}) {
  if (is_async) {
    return nb::cast(PyWork{.work = without_gil([&] { return call(group.async()); }), .used = used});
  }
  without_gil([&] { call(group); });
  return nb::none();
}

Reduction reduction_or_sum(std::string_view op, nb::handle value) {
  return value.is_none() ? ReduceOp::kSum : to_reduction(op, value);
}

using nb::handle;

nb::object all_reduce(const Group& self, handle x, ReductionArg op, handle out, bool async_op) {
  const Arguments a("all_reduce", x, out, async_op);
  const Reduction reduction = reduction_or_sum("all_reduce", op);
  return a.run(self, [&](const auto& g) { return g.all_reduce(a.x(), reduction, {a.out()}); });
}

nb::object reduce(const Group& self, handle x, int64_t root, ReductionArg op, handle out,
                  bool async_op) {
  const Arguments a("reduce", x, root == self.rank() ? out : nb::none(), async_op);
  const Reduction reduction = reduction_or_sum("reduce", op);
  return a.run(self, [&](const auto& g) { return g.reduce(a.x(), root, reduction, {a.out()}); });
}

nb::object reduce_scatter(const Group& self, handle x, int64_t dim, ReductionArg op, handle out,
                          IntsArg sizes, bool async_op) {
  const Arguments a("reduce_scatter", x, out, async_op);
  const Reduction reduction = reduction_or_sum("reduce_scatter", op);
  const PieceOptions options = a.pieces(sizes);
  return a.run(self,
               [&](const auto& g) { return g.reduce_scatter(a.x(), dim, reduction, options); });
}

nb::object all_gather(const Group& self, handle x, int64_t dim, handle out, IntsArg sizes,
                      bool async_op) {
  const Arguments a("all_gather", x, out, async_op);
  const PieceOptions options = a.pieces(sizes);
  return a.run(self, [&](const auto& g) { return g.all_gather(a.x(), dim, options); });
}

nb::object gather(const Group& self, handle x, int64_t root, int64_t dim, handle out, IntsArg sizes,
                  bool async_op) {
  const Arguments a("gather", x, root == self.rank() ? out : nb::none(), async_op);
  const PieceOptions options = a.pieces(sizes);
  return a.run(self, [&](const auto& g) { return g.gather(a.x(), root, dim, options); });
}

nb::object scatter(const Group& self, handle x, int64_t root, int64_t dim, handle out,
                   IntsArg sizes, bool async_op) {
  const Arguments a("scatter", x, out, async_op);
  const PieceOptions options = a.pieces(sizes);
  return a.run(self, [&](const auto& g) { return g.scatter(a.x_if_any(), root, dim, options); });
}

nb::object all_to_all(const Group& self, handle x, int64_t split_dim, int64_t concat_dim,
                      handle out, IntsArg sizes, bool async_op) {
  const Arguments a("all_to_all", x, out, async_op);
  const PieceOptions options = a.pieces(sizes);
  return a.run(self,
               [&](const auto& g) { return g.all_to_all(a.x(), split_dim, concat_dim, options); });
}

nb::object broadcast(const Group& self, handle x, int64_t root, handle out, bool async_op) {
  const handle result = out.is_none() ? x : out;
  const Arguments a("broadcast", x, root == self.rank() ? out : result, async_op);
  return a.run(self, [&](const auto& g) { return g.broadcast(a.x(), root, {a.out()}); }, result);
}

nb::object barrier(const Group& self, bool async_op) {
  return run_for_nothing(self, async_op, [](const auto& g) { return g.barrier(); });
}

nb::object send(const Group& self, handle x, int64_t dst, int64_t tag, bool async_op) {
  const Tensor tensor = to_held_tensor("send", x, Use::kRead, async_op);
  return run_for_nothing(self, async_op, [&](const auto& g) { return g.send(tensor, dst, tag); },
                         {tensor});
}

nb::object recv(const Group& self, handle out, std::optional<int64_t> src, int64_t tag,
                bool async_op) {
  const Arguments a("recv", nb::none(), out, async_op);
  return a.run(self, [&](const auto& g) { return g.recv(*a.out(), src, tag); });
}

bool is_over(PyWork& self) {
  if (!without_gil([&] { return self.work.is_completed(); })) return false;
  let_go(std::exchange(self.used, {}));
  return true;
}

nb::object wait(PyWork& self, std::optional<double> timeout) {
  const Tensor result = [&] {
    try {
      return without_gil([&] {
        return self.work.wait(timeout ? std::optional(Seconds(*timeout)) : std::nullopt);
      });
    } catch (const std::exception&) {
      is_over(self);
      throw;
    }
  }();
  let_go(std::exchange(self.used, {}));
  return self.result = to_result(result, self.origin, self.result);
}

}  // namespace

void bind_group(nb::module_& module) {
  nb::class_<PyWork>(module, "Work", "A call that goes on in the background.")
      .def("wait", wait, "timeout"_a = nb::none(),
           "Gives its result, or raises its error. On a device the current stream waits, and the "
           "host only if there is a timeout.")
      .def("is_completed", is_over,
           "Whether it has ended, with a result or an error. It does not block.")
      .def(
          "is_enqueued", [](const PyWork& self) { return self.work.is_enqueued(); },
          "Whether it is on a device's stream by now, so that wait() does not block.")
      .def_prop_ro(
          "source", [](const PyWork& self) { return self.work.source(); },
          "The sender, for a receive that is complete.");

  // None stands for "sum", which would take a small call a tenth of its time to parse.
  const auto op = "op"_a.sig("'sum'") = nb::none();
  const auto out = "out"_a = nb::none();
  const auto sizes = "sizes"_a = nb::none();
  const auto async_op = "async_op"_a = false;
  nb::class_<Group>(module, "Group", "Processes that make collective calls together.")
      .def_prop_ro("rank", &Group::rank, "This process's number, from 0.")
      .def_prop_ro("size", &Group::size, "The number of processes.")
      .def_prop_ro("transports", &Group::transports, "What carries its data.")
      .def("all_reduce", all_reduce, "x"_a, op, out, async_op,
           "Every rank gets the reduction, with the same bits.")
      .def("reduce", reduce, "x"_a, "root"_a, op, out, async_op,
           "The root gets the reduction, and the others None.")
      .def("reduce_scatter", reduce_scatter, "x"_a, "dim"_a = 0, op, out, sizes, async_op,
           "Rank r gets piece r of the reduction along dim.")
      .def("all_gather", all_gather, "x"_a, "dim"_a = 0, out, sizes, async_op,
           "Every rank gets the tensors joined along dim.")
      .def("gather", gather, "x"_a, "root"_a, "dim"_a = 0, out, sizes, async_op,
           "The root gets the tensors joined along dim, and the others None.")
      .def("scatter", scatter, "x"_a.none(), "root"_a, "dim"_a = 0, out, sizes, async_op,
           "Rank r gets piece r of the root's x along dim. The others may pass None.")
      .def("all_to_all", all_to_all, "x"_a, "split_dim"_a, "concat_dim"_a, out, sizes, async_op,
           "Rank r gets piece r along split_dim of every tensor, joined along concat_dim.")
      .def("broadcast", broadcast, "x"_a, "root"_a, out, async_op,
           "Writes the root's x into out, or else into the other ranks' x, and returns that.")
      .def("barrier", barrier, async_op,
           "Returns once every rank has called it, and its calls on devices are done.")
      .def("send", send, "x"_a, "dst"_a, "tag"_a = 0, async_op,
           "Sends x to a rank, which receives it with the same tag.")
      .def("recv", recv, "out"_a, "src"_a = nb::none(), "tag"_a = 0, async_op,
           "Fills out with a message of its shape and dtype, from any rank if src is None.")
      .def(
          "empty",
          [](const Group& self, IntsArg shape, nb::handle dtype) {
            const Dims dims = to_dims("empty", "the shape", shape);
            const DType type = to_dtype(dtype);
            return without_gil([&] { return self.empty(dims, type); });
          },
          "shape"_a, "dtype"_a = "float32",
          "A host tensor that this host's other ranks read in place, in large collectives.")
      .def(
          "split",
          [](const Group& self, std::optional<int64_t> color, int64_t key) -> std::optional<Group> {
            const std::optional<Group> part = without_gil([&] { return self.split(color, key); });
            return part ? std::optional(closed_at_exit(*part)) : part;
          },
          "color"_a.none(), "key"_a = 0, "Ranks with one color form a group, ordered by key.")
      .def(
          "close", [](const Group& self) { without_gil([&] { self.close(); }); },
          "Waits for the calls that are enqueued on devices, and leaves the group.")
      .def(
          "__eq__", [](const Group& self, const Group& other) { return self == other; },
          nb::is_operator())
      .def("__hash__",
           [](const Group& self) { return reinterpret_cast<intptr_t>(self.communicator().get()); })
      .def("__repr__", [](const Group& self) {
        return fmt::format("Group(rank={}, size={})", self.rank(), self.size());
      });
}

}  // namespace restride::python
