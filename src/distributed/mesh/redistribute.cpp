#include <algorithm>
#include <deque>

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/numbers/dtype_traits.h"
#include "core/text.h"
#include "distributed/mesh/group_redistribution.h"
#include "distributed/mesh/state.h"
#include "plan/sharding/redistribution.h"
#include "runtime/device/call_site.h"
#include "runtime/exec/executor.h"
#include "runtime/interop/framework.h"

namespace restride {
namespace {

using Access = distributed::DistTensorAccess;

bool is_partial(const Placement& placement) { return std::holds_alternative<Partial>(placement); }

/// Allocates the result of a redistribution, or checks the one given.
DistTensor make_target(std::string_view op, const DistTensor& from, const Placements& placements,
                       const RedistributeOptions& options) {
  const DistTensor* out = options.out;
  const Mesh mesh = options.mesh.value_or(out != nullptr ? out->mesh() : from.mesh());
  RESTRIDE_CHECK(mesh.group() == from.mesh().group(),
                 "{}: the meshes must both be over devices, or over one group; pick its ranks with "
                 "Mesh(group, ranks=...)",
                 op);
  const DType dtype = out != nullptr ? out->dtype() : from.dtype();
  plan::Sharding sharding(op, from.shape(), dtype, mesh.shape(), placements);
  if (out != nullptr) {
    RESTRIDE_CHECK(dtype == from.dtype() || (is_floating(dtype) && is_floating(from.dtype())) ||
                       std::ranges::none_of(placements, is_partial),
                   "{}: out is {} and Partial, and the source is {}; only floats can be cast "
                   "before they are reduced",
                   op, to_string(dtype), to_string(from.dtype()));
    RESTRIDE_CHECK(
        out->shape() == from.shape() && out->mesh() == mesh &&
            out->placements() == sharding.placements(),
        "{}: out is {} {} as {} on mesh {}; it must match the result, {} {} as {} on mesh {}", op,
        to_string(out->dtype()), to_string(out->shape()), to_string(out->placements()),
        to_string(out->mesh().shape()), to_string(dtype), to_string(from.shape()),
        to_string(sharding.placements()), to_string(mesh.shape()));
    return *out;
  }
  const Tensor& like = Access::like(from);
  std::vector<Tensor> locals;
  const auto allocate = [&](int64_t rank, Device device) {
    locals.push_back(
        runtime::new_result(op, sharding.local_shape(rank), from.dtype(), device, like));
  };
  if (const std::optional<int64_t> own = mesh.own_rank()) allocate(*own, like.device());
  locals.reserve(mesh.devices().size());
  for (int64_t rank = 0; const Device device : mesh.devices()) allocate(rank++, device);
  // A process that holds nothing must not keep the source alive.
  return Access::make(
      mesh, std::move(sharding), locals,
      locals.empty() ? runtime::new_result(op, {0}, from.dtype(), like.device(), like) : like);
}

std::shared_ptr<const runtime::BoundPlan> bind_one_plan(
    std::string_view op, std::span<const distributed::Change> changes) {
  size_t num_outputs = 0;
  const std::vector<Tensor> tensors = distributed::tensors_of(changes, num_outputs);
  runtime::PlanKey& key = runtime::PlanKey::begin(runtime::PlanKind::kRedistribute);
  for (const distributed::Change& change : changes) {
    key.add(change.from.mesh() == change.to.mesh() ? 1 : 0);
    distributed::add_to_key(key, change.from);
    distributed::add_to_key(key, change.to);
  }
  for (const Tensor& tensor : tensors) key.add(tensor.layout(), tensor.dtype());
  const runtime::Crossing direct;
  return runtime::bind_plan({op, {runtime::pointers_to(tensors), num_outputs}, &direct}, key, [&] {
    return plan::Plan(std::move(
        distributed::plan_exchange(changes, tensors, num_outputs, std::nullopt)[0].moves));
  });
}

/// Rows to columns on n ranks is n * n moves, each of which takes some 2 kB to describe. Where
/// that is more than the data, 2 * n moves through the whole tensor take less memory and less time.
bool has_tiny_pieces(const distributed::Change& change) {
  constexpr int64_t kMoveBytes = 2 * kKiB;
  constexpr int64_t kFewestPieces = 4096;
  if (change.from.mesh().size() * change.to.mesh().size() < kFewestPieces ||
      std::ranges::any_of(change.from.placements(), is_partial) ||
      std::ranges::any_of(change.to.placements(), is_partial)) {
    return false;
  }
  const Dims given = Access::sharding(change.from).local_shape(0);
  const Dims wanted = Access::sharding(change.to).local_shape(0);
  int64_t pieces_each = 1;
  for (int d = 0; d < given.size(); ++d)
    pieces_each *= ceil_div(wanted[d], std::max<int64_t>(given[d], 1));
  return pieces_each > 2 && pieces_each * change.to.mesh().size() >= kFewestPieces &&
         pieces_each * kMoveBytes > product(wanted) * itemsize(change.to.dtype());
}

/// The result runs them, for ranks in this process.
std::function<void()> bind_changes(std::string_view op, std::vector<distributed::Change> changes) {
  std::vector<distributed::Change> from_wholes;
  for (distributed::Change& change : changes) {
    if (!has_tiny_pieces(change)) continue;
    const DistTensor whole = make_target(op, change.from, {Replicate()},
                                         {.mesh = Mesh({change.to.mesh().devices()[0]})});
    from_wholes.push_back({whole, std::exchange(change.to, whole)});
  }
  return [first = bind_one_plan(op, changes),
          second = from_wholes.empty() ? nullptr : bind_one_plan(op, from_wholes)] {
    runtime::execute(*first);
    if (second) runtime::execute(*second);
  };
}

/// Runs `work`. If that fails for a tensor on a group, the other ranks are told.
template <class Work>
auto or_refuse(std::string_view op, const Mesh& mesh, const Work& work) {
  try {
    return work();
  } catch (...) {
    if (!mesh.group()) throw;
    distributed::refuse_group_changes(op, *mesh.group());
  }
}

DistTensor run_change(std::string_view op, const DistTensor& from, const Placements& placements,
                      const RedistributeOptions& options) {
  const distributed::Change change{
      from, or_refuse(op, from.mesh(), [&] { return make_target(op, from, placements, options); })};
  if (from.mesh().group()) {
    distributed::GroupRedistribution(op, {change}).run();
  } else {
    bind_changes(op, {change})();
  }
  return change.to;
}

template <class Value>
void check_same_names(std::string_view op, const NamedTensors& tensors,
                      const std::map<std::string, Value>& others, std::string_view what) {
  for (const auto& [name, tensor] : tensors) {
    RESTRIDE_CHECK(others.contains(name), "{}: tensor {} is missing from {}", op, quote(name),
                   what);
  }
  for (const auto& [name, other] : others) {
    RESTRIDE_CHECK(tensors.contains(name), "{}: {} in {} names no tensor", op, quote(name), what);
  }
}

RedistributePlan plan_all(std::string_view op, const NamedTensors& tensors,
                          const NamedPlacements& placements,
                          const RedistributeAllOptions& options) {
  check_same_names(op, tensors, placements, "the placements");
  if (options.out != nullptr) check_same_names(op, tensors, *options.out, "out");
  std::vector<distributed::Change> changes;
  NamedTensors outputs;
  for (const auto& [name, tensor] : tensors) {
    const DistTensor* out = options.out != nullptr ? &options.out->at(name) : nullptr;
    changes.push_back({tensor,
                       make_target(fmt::format("{}: tensor {}", op, quote(name)), tensor,
                                   placements.at(name), {options.mesh, out}),
                       quote(name)});
    RESTRIDE_CHECK(tensor.mesh().group() == changes[0].from.mesh().group(),
                   "{}: tensors {} and {} are not on one group; all must be, or none", op,
                   changes[0].name, quote(name));
    outputs.emplace(name, changes.back().to);
  }
  if (changes.empty()) return {[] {}, {}};
  if (!changes[0].from.mesh().group()) {
    return {bind_changes(op, std::move(changes)), std::move(outputs)};
  }
  return {[bound = std::make_shared<distributed::GroupRedistribution>(op, std::move(changes))] {
            bound->run();
          },
          std::move(outputs)};
}

}  // namespace

std::vector<Tensor> distributed::tensors_of(std::span<const distributed::Change> changes,
                                            size_t& num_outputs) {
  std::vector<Tensor> tensors;
  for (const auto side : {&distributed::Change::to, &distributed::Change::from}) {
    num_outputs = tensors.size();
    for (const distributed::Change& change : changes) {
      tensors.insert(tensors.end(), (change.*side).local().begin(), (change.*side).local().end());
    }
  }
  return tensors;
}

plan::Exchange distributed::plan_exchange(std::span<const distributed::Change> changes,
                                          std::span<const Tensor> tensors, size_t num_outputs,
                                          std::optional<plan::Process> process) {
  std::deque<std::vector<int64_t>> devices;
  const auto holding_of = [&](const DistTensor& tensor, int& next) {
    plan::Holding holding{&Access::sharding(tensor), tensor.mesh().ranks(), {}};
    for (size_t i = 0; i < tensor.local().size(); ++i, ++next) {
      holding.locals.push_back({next, &tensors[next].layout()});
    }
    if (process) return holding;
    std::vector<int64_t>& numbers = devices.emplace_back();
    for (const Device device : tensor.mesh().devices()) {
      numbers.push_back(device == Device() ? -1 : device.index);
    }
    holding.owners = numbers;
    return holding;
  };
  int next_output = 0;
  int next_input = static_cast<int>(num_outputs);
  std::vector<plan::ShardingChange> planned;
  planned.reserve(changes.size());
  for (const auto& [from, to, name] : changes) {
    const bool is_same_mesh = process ? from.mesh().shape() == to.mesh().shape() &&
                                            from.mesh().ranks() == to.mesh().ranks()
                                      : from.mesh() == to.mesh();
    planned.push_back({holding_of(from, next_input), holding_of(to, next_output), is_same_mesh});
  }
  return plan::plan_changes(planned, process);
}

DistTensor DistTensor::redistribute(const Placements& placements,
                                    const RedistributeOptions& options, Where where) const {
  const runtime::CallScope scope(where);
  return run_change("redistribute", *this, placements, options);
}

Tensor DistTensor::full(Where where) const {
  const runtime::CallScope scope(where);
  Mesh target = mesh().group() ? Mesh(*mesh().group()) : Mesh({mesh().devices()[0]});
  // On its own mesh, ranks read their own replicas and share their reductions.
  if (mesh().group() && target.size() == mesh().size()) target = mesh();
  return run_change("full", *this, Placements(target.ndim(), Replicate()), {.mesh = target})
      .local()[0];
}

DistTensor distribute(const Tensor& x, const Mesh& mesh, const Placements& placements,
                      Where where) {
  const runtime::CallScope scope(where);
  const Mesh first = mesh.group() ? Mesh(*mesh.group(), std::nullopt, {}, {{mesh.ranks()[0]}})
                                  : Mesh({x.device()});
  const DistTensor whole =
      Access::make(first, plan::Sharding("distribute", x.shape(), x.dtype(), {1}, {Replicate()}),
                   std::vector(!first.group() || first.own_rank() ? 1 : 0, x), x);
  return run_change("distribute", whole, placements, {.mesh = mesh});
}

void RedistributePlan::run(Where where) const {
  const runtime::CallScope scope(where);
  run_();
}

RedistributePlan plan_redistribute(const NamedTensors& tensors, const NamedPlacements& placements,
                                   const RedistributeAllOptions& options) {
  return plan_all("plan_redistribute", tensors, placements, options);
}

NamedTensors redistribute_all(const NamedTensors& tensors, const NamedPlacements& placements,
                              const RedistributeAllOptions& options, Where where) {
  const runtime::CallScope scope(where);
  constexpr std::string_view kOp = "redistribute_all";
  const auto make_plan = [&] { return plan_all(kOp, tensors, placements, options); };
  const RedistributePlan plan =
      tensors.empty() ? make_plan() : or_refuse(kOp, tensors.begin()->second.mesh(), make_plan);
  plan.run();
  return plan.outputs();
}

}  // namespace restride
