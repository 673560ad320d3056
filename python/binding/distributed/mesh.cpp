#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <numeric>

#include "binding/distributed/dist_tensor.h"
#include "binding/runtime/arguments.h"
#include "binding/runtime/interop/followed.h"
#include "binding/runtime/interop/interop.h"
#include "core/text.h"
#include "distributed/mesh/group_redistribution.h"
#include "distributed/mesh/state.h"
#include "plan/schedule/changes.h"
#include "plan/sharding/owner_grid.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;

struct PyPlan {
  RedistributePlan plan;
  Returned<"dict[str, DistTensor]", nb::dict> outputs;
  /// Its inputs and outputs that lie in another library's memory, by name.
  std::vector<std::pair<std::string, PyDistTensor>> foreign{};
};

/// The other ranks of a group hear of it, and do not wait.
[[noreturn]] void refuse_changed(std::string_view op, const DistTensor& tensor,
                                 const std::string& what) {
  try {
    fail(
        "{}: the memory of {} has changed since from_local adopted it, as after module.to() or a "
        "resize; call from_local again",
        op, what);
  } catch (const ValueError&) {
    if (!tensor.mesh().group()) throw;
    const ReleaseGil released;
    distributed::refuse_group_changes(op, *tensor.mesh().group());
  }
}

void check_pieces(std::string_view op, const DistTensor& tensor) {
  if (!is_intact(tensor)) refuse_changed(op, tensor, "the tensor");
}

void check_unchanged(std::string_view op, const std::string& name, const PyDistTensor& own) {
  if (own.has_changed()) {
    refuse_changed(op, own.tensor, "tensor " + quote(name));
  }
}

template <class T>
const T& to_instance(std::string_view op, std::string_view what, nb::handle value,
                     std::string_view expected) {
  if (!nb::isinstance<T>(value)) wrong_type(op, what, value, expected);
  return nb::cast<const T&>(value);
}

Placements to_placements(std::string_view op, nb::handle values) {
  Placements placements;
  for (const nb::handle item : to_items(op, "placements", values)) {
    if (item.is_none() || !nb::try_cast(item, placements.emplace_back())) {
      wrong_type(op, "a placement", item, "rs.Shard, rs.StridedShard, rs.Replicate or rs.Partial");
    }
  }
  return placements;
}

std::string to_name(std::string_view op, nb::handle key) {
  if (!nb::isinstance<nb::str>(key)) wrong_type(op, "a name", key, "a string");
  return nb::cast<std::string>(key);
}

/// A copy of any mapping, which nobody else can change while the GIL is released.
nb::dict to_dict(nb::handle mapping) {
  return nb::borrow<nb::dict>(nb::handle(&PyDict_Type)(mapping));
}

NamedTensors to_named_tensors(std::string_view op, const nb::dict& tensors) {
  NamedTensors named;
  for (const auto [name, value] : tensors) {
    named.emplace(to_name(op, name),
                  to_instance<PyDistTensor>(op, "a tensor", value, "an rs.DistTensor").tensor);
  }
  return named;
}

PyPlan plan_all(std::string_view op, const nb::dict& tensors, const nb::dict& placements,
                const std::optional<nb::dict>& out, const std::optional<Mesh>& mesh, bool runs) {
  const NamedTensors inputs = to_named_tensors(op, tensors);
  const NamedTensors targets = out ? to_named_tensors(op, *out) : NamedTensors();
  NamedPlacements wanted;
  for (const auto [name, value] : placements)
    wanted.emplace(to_name(op, name), to_placements(op, value));
  std::vector<std::pair<std::string, PyDistTensor>> foreign;
  for (const nb::dict& named : {tensors, out.value_or(nb::dict())}) {
    for (const auto [name, value] : named) {
      const auto& own = nb::cast<const PyDistTensor&>(value);
      const auto is_foreign = [](const Tensor& local) {
        return local.storage()->foreign != nullptr;
      };
      if (own.followed.empty() && std::ranges::none_of(own.tensor.local(), is_foreign)) continue;
      check_unchanged(op, foreign.emplace_back(to_name(op, name), own).first, own);
    }
  }
  PyPlan result{without_gil([&] {
                  const RedistributeAllOptions options{mesh, out ? &targets : nullptr};
                  return runs ? RedistributePlan({}, redistribute_all(inputs, wanted, options))
                              : plan_redistribute(inputs, wanted, options);
                }),
                {},
                std::move(foreign)};
  for (const auto [name, value] : tensors) {
    result.outputs[name] =
        out ? nb::borrow((*out)[name])
            : nb::cast(PyDistTensor{result.plan.outputs().at(to_name(op, name)),
                                    nb::cast<const PyDistTensor&>(value).origin});
  }
  return result;
}

template <class T>
nb::class_<T> bind_placement(nb::module_& module, const char* name, const char* doc) {
  return nb::class_<T>(module, name, doc)
      .def("__repr__", [](const T& self) { return to_string(Placement(self)); })
      .def("__hash__",
           [](const T& self) { return nb::hash(to_python(to_string(Placement(self)))); })
      .def(
          "__eq__", [](const T& self, const T& other) { return self == other; }, nb::is_operator());
}

void bind_placements(nb::module_& module) {
  bind_placement<Replicate>(module, "Replicate", "Every rank along the axis holds the same values.")
      .def(nb::init<>());
  bind_placement<Shard>(module, "Shard",
                        "Cuts a dimension as DTensor does, or into the given sizes.")
      .def(
          "__init__",
          [](Shard* self, IntArg dim, IntsArg sizes) {
            Shard shard{to_int("Shard", "dim", dim)};
            if (!sizes.is_none()) {
              shard.sizes = to_ints("Shard", "sizes", sizes);
              RESTRIDE_CHECK(!shard.sizes.empty(),
                             "Shard: sizes is empty; give one per rank, or None");
            }
            new (self) Shard(std::move(shard));
          },
          "dim"_a, "sizes"_a = nb::none())
      .def_ro("dim", &Shard::dim, "The dimension that it cuts.")
      .def_prop_ro(
          "sizes",
          [](const Shard& self) {
            return self.sizes.empty() ? std::nullopt : std::optional(self.sizes);
          },
          "Each rank's share, or None for DTensor's equal ones.");
  bind_placement<StridedShard>(module, "StridedShard",
                               "Cuts a dimension into split_factor pieces and shards each.")
      .def(nb::init<int64_t, int64_t>(), "dim"_a, "split_factor"_a)
      .def_ro("dim", &StridedShard::dim, "The dimension that it cuts.")
      .def_ro("split_factor", &StridedShard::split_factor,
              "The pieces that the dimension is cut into first.");
  bind_placement<Partial>(module, "Partial",
                          "The tensor is the reduction of what the ranks along the axis hold.")
      .def(
          "__init__",
          [](Partial* self, std::string_view op) { new (self) Partial{parse_reduce_op(op)}; },
          "op"_a = "sum")
      .def_prop_ro(
          "op", [](const Partial& self) { return to_string(self.op); },
          "The name of the reduction.");
}

void make_mesh(Mesh* self, nb::handle members, IntsArg shape, nb::handle names, IntsArg ranks) {
  std::vector<std::string> labels;
  if (!names.is_none()) {
    for (const nb::handle item : to_items("Mesh", "names", names))
      labels.push_back(to_name("Mesh", item));
  }
  const auto sizes =
      shape.is_none() ? std::nullopt : std::optional(to_dims("Mesh", "the shape", shape));
  if (nb::isinstance<Group>(members)) {
    new (self)
        Mesh(nb::cast<const Group&>(members), sizes, std::move(labels),
             ranks.is_none() ? std::nullopt : std::optional(to_ints("Mesh", "ranks", ranks)));
    return;
  }
  RESTRIDE_CHECK(ranks.is_none(), "Mesh: got ranks with a list of devices; they pick from a group");
  std::vector<Device> devices;
  for (const nb::handle item : to_items("Mesh", "the list of devices", members))
    devices.push_back(to_device(item));
  new (self) Mesh(std::move(devices), sizes, std::move(labels));
}

void bind_mesh(nb::module_& module) {
  const auto names_of = [](const Mesh& self)->Returned<"tuple[str, ...] | None"> {
    return self.names().empty() ? nb::object(nb::none()) : nb::tuple(nb::cast(self.names()));
  };
  nb::class_<Mesh>(module, "Mesh", "Devices, or a group's processes, on a grid in row-major order.")
      .def("__init__", make_mesh, "devices_or_group"_a, "shape"_a = nb::none(),
           "names"_a = nb::none(), "ranks"_a = nb::none())
      .def_prop_ro(
          "group", [](const Mesh& self) { return self.group(); },
          "The group whose processes it holds, or None for a mesh of devices.")
      .def_prop_ro("ranks", &Mesh::ranks, "Over a group: the group's rank for each of the mesh's.")
      .def_prop_ro("own_rank", &Mesh::own_rank,
                   "Over a group: this process's rank in the mesh, or None if it is not in it.")
      .def_prop_ro(
          "devices",
          [](const Mesh& self) -> TextsResult {
            nb::list names;
            for (const Device device : self.devices()) names.append(to_string(device));
            return names;
          },
          "Of a mesh of devices: each rank's device.")
      .def_prop_ro(
          "shape", [](const Mesh& self) { return to_tuple(self.shape()); },
          "The size of each axis.")
      .def_prop_ro("names", names_of, "The name of each axis, or None.")
      .def_prop_ro("ndim", &Mesh::ndim, "The number of axes.")
      .def_prop_ro("size", &Mesh::size, "The number of ranks.")
      .def(
          "__eq__", [](const Mesh& self, const Mesh& other) { return self == other; },
          nb::is_operator())
      .def("__hash__", [](const Mesh& self) { return nb::hash(to_tuple(self.shape())); })
      .def("__repr__", [names_of](const Mesh& self) {
        return fmt::format("Mesh(shape={}, names={})", to_string(self.shape()),
                           nb::repr(names_of(self)).c_str());
      });
}

nb::object local(const PyDistTensor& self, std::optional<int64_t> rank) {
  if (rank) return self.origin.give(self.tensor.local(*rank));
  if (self.tensor.mesh().group()) {
    return self.tensor.local().empty() ? nb::none() : self.origin.give(self.tensor.local()[0]);
  }
  nb::list all;
  for (const Tensor& tensor : self.tensor.local()) all.append(self.origin.give(tensor));
  return all;
}

Returned<"DistTensor"> redistribute(const PyDistTensor& self, PlacementsArg placements,
                                    const std::optional<Mesh>& mesh, nb::handle out) {
  constexpr std::string_view kOp = "redistribute";
  const Placements wanted = to_placements(kOp, placements);
  const DistTensor* target =
      out.is_none() ? nullptr
                    : &to_instance<PyDistTensor>(kOp, "out", out, "an rs.DistTensor").tensor;
  const DistTensor& source = self.tensor;
  check_pieces(kOp, source);
  if (target != nullptr) check_pieces(kOp, *target);
  const DistTensor result =
      without_gil([&] { return source.redistribute(wanted, {mesh, target}); });
  return out.is_none() ? nb::cast(PyDistTensor{result, self.origin}) : nb::borrow(out);
}

void bind_dist_tensor(nb::module_& module) {
  using Self = const PyDistTensor&;
  nb::class_<PyDistTensor>(module, "DistTensor",
                           "One tensor, held as a local tensor on each rank of a mesh.")
      .def_prop_ro(
          "shape", [](Self self) { return to_tuple(self.tensor.shape()); },
          "The shape of the whole tensor.")
      .def_prop_ro(
          "dtype", [](Self self) { return to_string(self.tensor.dtype()); },
          "The name of the elements' type.")
      .def_prop_ro(
          "mesh", [](Self self) { return self.tensor.mesh(); }, "The ranks that hold it.")
      .def_prop_ro(
          "placements", [](Self self) { return self.tensor.placements(); }, nb::rv_policy::copy,
          "How it lies along each axis of the mesh.")
      .def("local", local, "rank"_a = nb::none(),
           "What a rank holds, not a copy of it; with no rank, a list for all, or over a group "
           "this process's tensor.")
      .def(
          "full",
          [](Self self) {
            const DistTensor& tensor = self.tensor;
            check_pieces("full", tensor);
            return self.origin.give(without_gil([&] { return tensor.full(); }));
          },
          "The whole tensor, in new memory.")
      .def("redistribute", redistribute, "placements"_a, "mesh"_a = nb::none(),
           "out"_a = nb::none(), "The same tensor under other placements, on this mesh or another.")
      .def(
          "show",
          [](nb::handle_t<PyDistTensor> self) {
            nb::module_::import_("restride._show").attr("show")(self);
          },
          "Draws who owns what.")
      .def("_repr_html_",
           [](nb::handle_t<PyDistTensor> self) {
             return nb::module_::import_("restride._show").attr("to_html")(self);
           })
      .def("__repr__", [](Self self) {
        return fmt::format("DistTensor(shape={}, dtype='{}', placements={}, mesh_shape={})",
                           to_string(self.tensor.shape()), to_string(self.tensor.dtype()),
                           to_string(self.tensor.placements()),
                           to_string(self.tensor.mesh().shape()));
      });
  nb::class_<PyPlan>(module, "RedistributePlan", "A redistribution bound to its buffers.")
      .def(
          "run",
          [](const PyPlan& self) {
            for (const auto& [name, tensor] : self.foreign) check_unchanged("run", name, tensor);
            without_gil([&] { self.plan.run(); });
          },
          "Writes the outputs from what the inputs hold now.")
      .def_prop_ro(
          "outputs", [](const PyPlan& self)->Returned<"dict[str, DistTensor]"> {
            return self.outputs.attr("copy")();
          },
          "The tensors that run() writes, by name.");
}

/// Plans one rank's share of a change, as a process of a large job would, and counts its sends and
/// moves.
size_t plan_one_rank(IntsArg shape, nb::handle mesh_shape, nb::handle from, nb::handle to,
                     int64_t rank) {
  constexpr std::string_view kOp = "plan_one_rank";
  const auto sharding = [&](nb::handle placements) {
    return plan::Sharding(kOp, to_dims(kOp, "shape", shape), DType::kFloat32,
                          to_dims(kOp, "mesh_shape", mesh_shape), to_placements(kOp, placements));
  };
  const plan::Sharding target = sharding(to);
  RESTRIDE_CHECK(0 <= rank && rank < target.num_ranks(), "{}: rank {} is outside the mesh", kOp,
                 rank);
  const plan::Sharding source = sharding(from);
  std::vector<int64_t> processes(target.num_ranks());
  std::iota(processes.begin(), processes.end(), 0);
  const Layout output = Layout::contiguous(target.local_shape(rank));
  const Layout input = Layout::contiguous(source.local_shape(rank));
  const plan::ShardingChange change{
      {&source, processes, {{1, &input}}}, {&target, processes, {{0, &output}}}, true};
  const std::vector<int> hosts(processes.size());
  size_t count = 0;
  for (const plan::Phase& phase :
       plan::plan_changes({&change, 1}, plan::Process{static_cast<int>(rank), hosts})) {
    count += phase.sends.size() + phase.moves.size();
  }
  return count;
}

void bind_internals(nb::module_& module) {
  nb::class_<plan::OwnerGrid>(module, "OwnerGrid")
      .def(
          "__init__",
          [](plan::OwnerGrid* self, const PyDistTensor& of, int64_t max_rows, int64_t max_columns) {
            new (self) plan::OwnerGrid(plan::owner_grid(
                distributed::DistTensorAccess::sharding(of.tensor), max_rows, max_columns));
          })
      .def_ro("corner", &plan::OwnerGrid::corner)
      .def_ro("row_labels", &plan::OwnerGrid::row_labels)
      .def_ro("column_labels", &plan::OwnerGrid::column_labels)
      .def_ro("owners", &plan::OwnerGrid::owners)
      .def_ro("truncated", &plan::OwnerGrid::truncated);
  module.def("plan_one_rank", plan_one_rank);
}

}  // namespace

void bind_dist(nb::module_& module, nb::module_& internal) {
  bind_placements(module);
  bind_mesh(module);
  bind_dist_tensor(module);
  bind_internals(internal);

  module.def(
      "distribute",
      [](nb::handle x, const Mesh& mesh, PlacementsArg placements) {
        const Tensor tensor = to_tensor("distribute", x, Use::kRead);
        const Placements wanted = to_placements("distribute", placements);
        return PyDistTensor{without_gil([&] { return distribute(tensor, mesh, wanted); }),
                            Origin(x)};
      },
      "x"_a, "mesh"_a, "placements"_a, "Copies each rank's part out of x.");
  module.def(
      "from_local",
      [](nb::handle xs, const Mesh& mesh, PlacementsArg placements, IntsArg shape) {
        constexpr std::string_view kOp = "from_local";
        nb::tuple items = xs.is_none() ? nb::tuple() : nb::make_tuple(xs);
        if (!xs.is_none() && !is_tensor(xs)) items = to_items(kOp, "the list of tensors", xs);
        const std::vector<Tensor> locals = to_tensors(kOp, items, Use::kKeep);
        const Placements wanted = to_placements(kOp, placements);
        const auto whole =
            shape.is_none() ? std::nullopt : std::optional(to_dims(kOp, "the shape", shape));
        DistTensor tensor = without_gil([&] { return from_local(locals, mesh, wanted, whole); });
        PyDistTensor result{std::move(tensor), locals.empty() ? Origin() : Origin(items[0])};
        for (const nb::handle item : items) Followed::add(result.followed, item);
        return result;
      },
      "xs_or_x"_a.none(), "mesh"_a, "placements"_a, "shape"_a = nb::none(),
      "Adopts one tensor per rank, without copying.");
  module.def(
      "plan_redistribute",
      [](nb::handle tensors, nb::handle placements, const std::optional<nb::dict>& out,
         const std::optional<Mesh>& mesh) {
        return plan_all("plan_redistribute", to_dict(tensors), to_dict(placements), out, mesh,
                        /*runs=*/false);
      },
      "tensors"_a, "placements"_a, "out"_a = nb::none(), "mesh"_a = nb::none(),
      "Plans a whole model's change once, to run any number of times.");
  module.def(
      "redistribute_all",
      [](nb::handle tensors, nb::handle placements, const std::optional<nb::dict>& out,
         const std::optional<Mesh>& mesh) {
        return plan_all("redistribute_all", to_dict(tensors), to_dict(placements), out, mesh,
                        /*runs=*/true)
            .outputs;
      },
      "tensors"_a, "placements"_a, "out"_a = nb::none(), "mesh"_a = nb::none(),
      "Redistributes a whole model as one plan.");
}

}  // namespace restride::python
