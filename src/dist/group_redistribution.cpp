#include "dist/group_redistribution.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "comm/collect.h"
#include "comm/communicator.h"
#include "comm/working_copies.h"
#include "core/hash.h"
#include "plan/group_redistribution.h"
#include "runtime/runtime.h"

namespace restride {
namespace {

bool is_whole_group(const Mesh& mesh) {
  return mesh.size() == mesh.group()->size() && std::ranges::is_sorted(mesh.ranks());
}

std::string describe(const Change& change) {
  return fmt::format("{}{}{} {} from {} on {} to {} on {}", change.name,
                     change.name.empty() ? "" : ", ", to_string(change.from.dtype()),
                     to_string(change.from.shape()), to_string(change.from.placements()),
                     describe(change.from.mesh()), to_string(change.to.placements()),
                     describe(change.to.mesh()));
}

}  // namespace

std::string describe(const Mesh& mesh) {
  const std::string text = "mesh " + to_string(mesh.shape());
  return is_whole_group(mesh)
             ? text
             : fmt::format("{} of ranks [{}]", text, fmt::join(mesh.ranks(), ", "));
}

void refuse_group_changes(std::string_view op, const Group& group) {
  const Turns::Turn turn = take_turn(op, *group.communicator());
  group.communicator()->refuse(op, {}, /*uses_fabric=*/false);
}

GroupRedistribution::GroupRedistribution(std::string_view op, std::vector<Change> changes)
    : op_(op),
      changes_(std::move(changes)),
      communicator_(*changes_[0].from.mesh().group()->communicator()) {
  for (const Change& change : changes_) {
    inputs_.insert(inputs_.end(), change.from.local().begin(), change.from.local().end());
    outputs_.insert(outputs_.end(), change.to.local().begin(), change.to.local().end());
  }
  // A process in neither mesh still has to choose the others' way.
  if (inputs_.empty() && outputs_.empty()) inputs_ = {DistTensorAccess::like(changes_[0].from)};
}

void GroupRedistribution::run() {
  const Turns::Turn turn = take_turn(op_, communicator_);
  if (bound_ && (bound_->uses_fabric || !find_observer())) {
    communicator_.run(op_, *bound_, bound_tensors_);
    return;
  }
  const bool uses_fabric = communicator_.reaches_by_fabric(op_, inputs_, outputs_);
  if (uses_fabric && run_as_collective()) return;
  std::optional<WorkingCopies> copies;
  std::shared_ptr<const PreparedCall> prepared;
  try {
    prepared = prepare(copies.emplace(op_, inputs_, outputs_, uses_fabric).pointers(), uses_fabric);
  } catch (...) {
    communicator_.refuse(op_, {}, uses_fabric);
  }
  communicator_.run(op_, *prepared, copies->pointers());
  copies->finish();
  if (bound_ || copies->has_copies()) return;
  bound_ = prepared;
  for (const std::vector<Tensor>* tensors : {&outputs_, &inputs_}) {
    for (const Tensor& tensor : *tensors) bound_tensors_.push_back(&tensor);
  }
}

/// Lets the fabric use a collective of its own, if the change is one.
bool GroupRedistribution::run_as_collective() {
  const auto& [from, to, name] = changes_[0];
  if (changes_.size() > 1 || from.mesh() != to.mesh() || from.mesh().ndim() > 1 ||
      !is_whole_group(from.mesh())) {
    return false;
  }
  const auto even_dim = [&](const Placement& placement) -> std::optional<int64_t> {
    const auto* shard = std::get_if<Shard>(&placement);
    if (shard == nullptr || !shard->sizes.empty()) return std::nullopt;
    const bool is_even = from.shape()[static_cast<int>(shard->dim)] % from.mesh().size() == 0;
    return is_even ? std::optional(shard->dim) : std::nullopt;
  };
  const auto* partial = std::get_if<Partial>(from.placements().data());
  const bool replicates = std::holds_alternative<Replicate>(to.placements()[0]);
  const std::optional<int64_t> gathered = even_dim(from.placements()[0]);
  const std::optional<int64_t> scattered = even_dim(to.placements()[0]);
  if (partial != nullptr ? !replicates && !scattered : !replicates || !gathered) return false;
  using Kind = Collective::Kind;
  const Kind reduction = replicates ? Kind::kAllReduce : Kind::kReduceScatter;
  collect_now(communicator_, {.kind = partial != nullptr ? reduction : Kind::kAllGather,
                              .inputs = inputs_,
                              .outputs = outputs_,
                              .op = partial != nullptr ? partial->op : ReduceOp::kSum,
                              .split_dim = scattered.value_or(0),
                              .concat_dim = gathered.value_or(0)});
  return true;
}

std::shared_ptr<const PreparedCall> GroupRedistribution::prepare(
    std::span<const Tensor* const> tensors, bool uses_fabric) const {
  PlanKey& key = PlanKey::begin(PlanKind::kRedistribute).add(uses_fabric ? 1 : 0);
  for (const Change& change : changes_) {
    key.add(static_cast<int64_t>(hash_of(change.name)));
    add_to_key(key, change.from);
    add_to_key(key, change.to);
  }
  for (const Tensor* tensor : tensors) key.add(tensor->layout(), tensor->dtype());
  if (auto found = communicator_.cache().find(key)) return found;

  int next_output = 0;
  int next_input = static_cast<int>(outputs_.size());
  const auto holding_of = [&](const DistTensor& tensor, int& next) {
    Holding holding{&DistTensorAccess::sharding(tensor), tensor.mesh().ranks(), {next, nullptr}};
    if (!tensor.local().empty()) holding.local.layout = &tensors[next++]->layout();
    return holding;
  };
  Terms terms;
  std::vector<GroupChange> changes;
  for (const Change& change : changes_) {
    terms.lines.push_back(describe(change));
    changes.push_back({holding_of(change.from, next_input), holding_of(change.to, next_output)});
  }
  const Roster& roster = communicator_.peers().roster();
  auto prepared = std::make_shared<const PreparedCall>(communicator_.prepare(
      std::move(terms), plan_group_changes(changes, roster.hosts, roster.rank),
      static_cast<int>(tensors.size()), uses_fabric));
  communicator_.cache().insert(key, prepared);
  return prepared;
}

}  // namespace restride
