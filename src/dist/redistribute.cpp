#include <algorithm>

#include "core/check.h"
#include "core/text.h"
#include "dist/state.h"
#include "plan/redistribution.h"
#include "runtime/call_site.h"
#include "runtime/executor.h"
#include "runtime/lender.h"

namespace restride {
namespace {

using Access = DistTensorAccess;

struct Change {
  DistTensor from;
  DistTensor to;
};

/// Allocates the result of a redistribution, or checks the one given.
DistTensor make_target(std::string_view op, const DistTensor& from, const Placements& placements,
                       const RedistributeOptions& options) {
  const DistTensor* out = options.out;
  const Mesh mesh = options.mesh.value_or(out != nullptr ? out->mesh() : from.mesh());
  Sharding sharding(op, from.shape(), from.dtype(), mesh.shape(), placements);
  if (out != nullptr) {
    RESTRIDE_CHECK(
        out->shape() == from.shape() && out->dtype() == from.dtype() && out->mesh() == mesh &&
            out->placements() == sharding.placements(),
        "{}: out is {} {} as {} on mesh {}; it must match the result, {} {} as {} on mesh {}", op,
        to_string(out->dtype()), to_string(out->shape()), to_string(out->placements()),
        to_string(out->mesh().shape()), to_string(from.dtype()), to_string(from.shape()),
        to_string(sharding.placements()), to_string(mesh.shape()));
    return *out;
  }
  std::vector<Tensor> locals;
  locals.reserve(mesh.size());
  for (int64_t rank = 0; rank < mesh.size(); ++rank) {
    locals.push_back(new_result(op, sharding.local_shape(rank), from.dtype(), mesh.devices()[rank],
                                from.local()[0]));
  }
  return Access::make(mesh, std::move(sharding), std::move(locals));
}

void add_to_key(PlanKey& key, const DistTensor& tensor) {
  key.add(tensor.shape()).add(tensor.mesh().shape());
  for (const Placement& placement : tensor.placements()) {
    key.add(static_cast<int64_t>(placement.index())).add(cut_dim(placement).value_or(0));
    if (const auto* shard = std::get_if<Shard>(&placement)) {
      key.add(std::ssize(shard->sizes));
      for (const int64_t size : shard->sizes) key.add(size);
    } else if (const auto* strided = std::get_if<StridedShard>(&placement)) {
      key.add(strided->split_factor);
    } else if (const auto* partial = std::get_if<Partial>(&placement)) {
      key.add(static_cast<int64_t>(partial->op));
    }
  }
  for (const Tensor& local : tensor.local()) key.add(local.layout(), local.dtype());
}

/// Buffers are every change's outputs, rank by rank, and then every change's inputs.
Plan plan_changes(std::span<const Change> changes, int num_outputs) {
  std::vector<Move> moves;
  int output = 0;
  int first_input = num_outputs;
  for (const Change& change : changes) {
    const Redistribution redistribution(Access::sharding(change.from), Access::sharding(change.to),
                                        change.from.mesh() == change.to.mesh());
    const auto source_of = [&](int64_t rank) {
      return LocalBuffer{first_input + static_cast<int>(rank), &change.from.local()[rank].layout()};
    };
    for (int64_t rank = 0; rank < change.to.mesh().size(); ++rank) {
      const auto is_near = [&](int64_t source) {
        return change.from.mesh().devices()[source] == change.to.mesh().devices()[rank];
      };
      redistribution.append_moves(rank, {output++, &change.to.local()[rank].layout()}, source_of,
                                  is_near, moves);
    }
    first_input += static_cast<int>(change.from.mesh().size());
  }
  return Plan(std::move(moves));
}

std::shared_ptr<const BoundPlan> bind_changes(std::string_view op,
                                              std::span<const Change> changes) {
  std::vector<const Tensor*> tensors;
  for (const Change& change : changes) {
    for (const Tensor& local : change.to.local()) tensors.push_back(&local);
  }
  const size_t num_outputs = tensors.size();
  PlanKey& key = PlanKey::begin(PlanKind::kRedistribute);
  for (const Change& change : changes) {
    for (const Tensor& local : change.from.local()) tensors.push_back(&local);
    key.add(change.from.mesh() == change.to.mesh() ? 1 : 0);
    add_to_key(key, change.from);
    add_to_key(key, change.to);
  }
  const Crossing direct;
  return bind_plan({op, {tensors, num_outputs}, &direct}, key,
                   [&] { return plan_changes(changes, static_cast<int>(num_outputs)); });
}

DistTensor run_change(std::string_view op, const DistTensor& from, const Placements& placements,
                      const RedistributeOptions& options) {
  const Change change{from, make_target(op, from, placements, options)};
  execute(*bind_changes(op, {&change, 1}));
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
  std::vector<Change> changes;
  NamedTensors outputs;
  for (const auto& [name, tensor] : tensors) {
    const DistTensor* out = options.out != nullptr ? &options.out->at(name) : nullptr;
    changes.push_back({tensor, make_target(fmt::format("{}: tensor {}", op, quote(name)), tensor,
                                           placements.at(name), {options.mesh, out})});
    outputs.emplace(name, changes.back().to);
  }
  return {changes.empty() ? nullptr : bind_changes(op, changes), std::move(outputs)};
}

}  // namespace

DistTensor DistTensor::redistribute(const Placements& placements,
                                    const RedistributeOptions& options, Where where) const {
  const CallScope scope(where);
  return run_change("redistribute", *this, placements, options);
}

Tensor DistTensor::full(Where where) const {
  const CallScope scope(where);
  return run_change("full", *this, {Replicate()}, {.mesh = Mesh({mesh().devices()[0]})}).local(0);
}

DistTensor distribute(const Tensor& x, const Mesh& mesh, const Placements& placements,
                      Where where) {
  const CallScope scope(where);
  return run_change("distribute", from_local({x}, Mesh({x.device()}), {Replicate()}), placements,
                    {.mesh = mesh});
}

void RedistributePlan::run(Where where) const {
  const CallScope scope(where);
  if (bound_) execute(*bound_);
}

RedistributePlan plan_redistribute(const NamedTensors& tensors, const NamedPlacements& placements,
                                   const RedistributeAllOptions& options) {
  return plan_all("plan_redistribute", tensors, placements, options);
}

NamedTensors redistribute_all(const NamedTensors& tensors, const NamedPlacements& placements,
                              const RedistributeAllOptions& options, Where where) {
  const CallScope scope(where);
  const RedistributePlan plan = plan_all("redistribute_all", tensors, placements, options);
  plan.run();
  return plan.outputs();
}

}  // namespace restride
