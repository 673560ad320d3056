// The ops over several devices' tensors.

#include "restride/distributed/collectives.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "binding/runtime/arguments.h"
#include "binding/runtime/interop/interop.h"
#include "restride/ops/cross_device.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;

struct Inputs {
  Inputs(std::string_view op, nb::handle xs)
      : objects(to_tensor_items(op, "xs", xs)), tensors(to_tensors(op, objects, Use::kRead)) {}

  /// A result of the kind of the input with that number.
  nb::object give(const Tensor& result, size_t like = 0) const {
    return Origin(objects[like]).give(result);
  }

  nb::tuple objects;
  std::vector<Tensor> tensors;
};

ArraysResult all_to_one(ArraysArg xs, nb::handle device) {
  const Inputs inputs("all_to_one_device", xs);
  const Device target = to_device(device);
  const auto results = without_gil([&] { return all_to_one_device(inputs.tensors, target); });
  nb::list list;
  for (size_t i = 0; i < results.size(); ++i) {
    list.append(inputs.tensors[i].device() == target ? nb::borrow(inputs.objects[i])
                                                     : inputs.give(results[i], i));
  }
  return list;
}

ArrayResult merge(ArraysArg xs, IntArg uncat_dim_size, nb::handle device, IntArg cat_dim) {
  constexpr std::string_view kOp = "merge_pooled_embeddings";
  const Inputs inputs(kOp, xs);
  const int64_t size = to_int(kOp, "uncat_dim_size", uncat_dim_size);
  const int64_t dim = to_int(kOp, "cat_dim", cat_dim);
  const Device target = to_device(device);
  return inputs.give(
      without_gil([&] { return merge_pooled_embeddings(inputs.tensors, size, target, dim); }));
}

ArrayResult sum_to_one(ArraysArg xs, nb::handle device) {
  const Inputs inputs("sum_reduce_to_one", xs);
  const Device target = to_device(device);
  return inputs.give(without_gil([&] { return sum_reduce_to_one(inputs.tensors, target); }));
}

/// Defines `name(xs, *own, topology, num_links, mesh, axis)`. `prepare(name, *own)` converts the
/// collective's own arguments, and gives the function that runs it.
template <class Prepare, class... Own>
void def_collective(nb::module_& module, const char* name, const char* doc, Prepare prepare,
                    const Own&... own) {
  module.def(
      name,
      [name, prepare](ArraysArg xs, std::conditional_t<true, nb::handle, Own>... values,
                      std::string_view topology, IntArg num_links, const std::optional<Mesh>& mesh,
                      Parameter<"int | str"> axis) -> ArraysResult {
        const Inputs inputs(name, xs);
        const auto run = prepare(name, values...);
        CollectiveOptions options{parse_topology(topology), to_int(name, "num_links", num_links),
                                  mesh};
        if (nb::isinstance<nb::str>(axis)) {
          options.axis = nb::cast<std::string>(axis);
        } else if (!axis.is_none()) {
          options.axis = to_int(name, "axis", axis);
        }
        const std::vector<Tensor> results =
            without_gil([&] { return run(inputs.tensors, options); });
        nb::list list;
        for (size_t i = 0; i < results.size(); ++i) list.append(inputs.give(results[i], i));
        return list;
      },
      "xs"_a, own..., "topology"_a = "auto", "num_links"_a = 1, "mesh"_a = nb::none(),
      "axis"_a = nb::none(), doc);
}

void bind_all_ranks(nb::module_& module) {
  def_collective(
      module, "reduce_scatter", "Rank r gets piece r of the reduction along dim.",
      [](const char* name, nb::handle dim, nb::handle op) {
        return [d = to_int(name, "dim", dim), reduction = to_reduction(name, op)](
                   const auto& xs, const auto& options) {
          return reduce_scatter(xs, d, reduction, options);
        };
      },
      "dim"_a, "op"_a = "sum");
  def_collective(
      module, "all_gather", "Every rank gets the tensors joined along dim.",
      [](const char* name, nb::handle dim) {
        return [d = to_int(name, "dim", dim)](const auto& xs, const auto& options) {
          return all_gather(xs, d, options);
        };
      },
      "dim"_a);
  def_collective(
      module, "all_reduce", "Every rank gets the reduction, with the same bits.",
      [](const char* name, nb::handle op) {
        return [reduction = to_reduction(name, op)](const auto& xs, const auto& options) {
          return all_reduce(xs, reduction, options);
        };
      },
      "op"_a = "sum");
  def_collective(
      module, "all_to_all",
      "Rank r gets piece r along split_dim of every tensor, joined along concat_dim.",
      [](const char* name, nb::handle split_dim, nb::handle concat_dim) {
        return
            [split = to_int(name, "split_dim", split_dim),
             concat = to_int(name, "concat_dim", concat_dim)](const auto& xs, const auto& options) {
              return all_to_all(xs, split, concat, options);
            };
      },
      "split_dim"_a, "concat_dim"_a);
}

}  // namespace

void bind_collectives(nb::module_& module) {
  nb::class_<Reduction>(module, "premul_sum", "An op that multiplies each input, then sums.")
      .def(
          "__init__",
          [](Reduction* self, double factor) { new (self) Reduction(premul_sum(factor)); },
          "factor"_a)
      .def_prop_ro("factor", &Reduction::factor, "What each input is multiplied by.")
      .def("__repr__",
           [](const Reduction& self) { return fmt::format("premul_sum({})", *self.factor()); });
  module.def("all_to_one_device", all_to_one, "xs"_a, "device"_a,
             "Inputs on the device come back as they are, and the others as row-major copies.");
  module.def("merge_pooled_embeddings", merge, "xs"_a, "uncat_dim_size"_a, "device"_a,
             "cat_dim"_a = 1, "Joins tensors of several devices on one.");
  module.def("sum_reduce_to_one", sum_to_one, "xs"_a, "device"_a,
             "Sums tensors of several devices into a new one on one.");
  bind_all_ranks(module);
}

}  // namespace restride::python
