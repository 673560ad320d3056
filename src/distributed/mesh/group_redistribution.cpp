#include "distributed/mesh/group_redistribution.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/hash.h"
#include "distributed/collect.h"
#include "distributed/communicator.h"
#include "distributed/deadlock.h"
#include "distributed/stand_ins.h"
#include "plan/schedule/changes.h"
#include "runtime/device/runtime.h"

namespace restride::distributed {
namespace {

bool is_whole_group(const Mesh& mesh) {
  return mesh.size() == mesh.group()->size() && std::ranges::is_sorted(mesh.ranks());
}

std::string line_for(const Change& change) {
  const DType dtype = change.to.dtype();
  const std::string cast =
      dtype == change.from.dtype() ? "" : fmt::format("{} as ", to_string(dtype));
  return fmt::format("{}{}{} {} from {} on {} to {}{} on {}", change.name,
                     change.name.empty() ? "" : ", ", to_string(change.from.dtype()),
                     to_string(change.from.shape()), to_string(change.from.placements()),
                     describe(change.from.mesh()), cast, to_string(change.to.placements()),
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
  group.communicator()->refuse(op, {}, /*is_on_device=*/false);
}

GroupRedistribution::GroupRedistribution(std::string_view op, std::vector<Change> changes)
    : op_(op),
      changes_(std::move(changes)),
      communicator_(*changes_[0].from.mesh().group()->communicator()),
      tensors_(tensors_of(changes_, num_outputs_)) {
  // A process that is in neither mesh has no tensor to say whether the others use a device.
  if (tensors_.empty()) tensors_ = {DistTensorAccess::like(changes_[0].from)};
  pointers_ = runtime::pointers_to(tensors_);
}

void GroupRedistribution::run() {
  note_group_call(op_, communicator_.queue());
  if (bound_ && (bound_->device || !runtime::find_observer()))
    return communicator_.run(op_, bound_, pointers_);
  const std::optional<Device> device = communicator_.reached_device(op_, inputs(), outputs());
  if (device && run_as_collective()) return;
  std::optional<GroupLock> lock;
  if (!device) lock.emplace(op_, communicator_);
  std::optional<StandIns> stand_ins;
  std::shared_ptr<const PreparedCall> prepared;
  try {
    stand_ins.emplace(op_, inputs(), outputs(), StandIns::Form{.needs_host = !device});
    prepared = prepare(stand_ins->all(), device);
  } catch (...) {
    communicator_.refuse(op_, {}, device.has_value());
  }
  communicator_.run(op_, prepared, runtime::pointers_to(stand_ins->all()));
  stand_ins->finish();
  const bool has_copies =
      !std::ranges::equal(tensors_, stand_ins->all(), {}, &Tensor::storage, &Tensor::storage);
  if (!bound_ && !has_copies) bound_ = std::move(prepared);
}

/// Lets the transport use a collective of its own, if the change is one.
bool GroupRedistribution::run_as_collective() {
  const auto& [from, to, name] = changes_[0];
  if (changes_.size() > 1 || from.dtype() != to.dtype() || from.mesh() != to.mesh() ||
      from.mesh().ndim() > 1 || !is_whole_group(from.mesh())) {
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
                              .inputs = inputs(),
                              .outputs = outputs(),
                              .op = partial != nullptr ? partial->op : ReduceOp::kSum,
                              .split_dim = scattered.value_or(0),
                              .concat_dim = gathered.value_or(0)});
  return true;
}

std::shared_ptr<const PreparedCall> GroupRedistribution::prepare(
    std::span<const Tensor> tensors, std::optional<Device> device) const {
  const std::vector<bool> endangered =
      runtime::find_hazards(op_, plan::Plan(), {runtime::pointers_to(tensors), num_outputs_})
          .endangered;
  runtime::PlanKey& key = runtime::PlanKey::begin(runtime::PlanKind::kRedistribute)
                              .add(device.value_or(Device()))
                              .add(endangered);
  for (const Change& change : changes_) {
    key.add(static_cast<int64_t>(hash_of(change.name)));
    add_to_key(key, change.from);
    add_to_key(key, change.to);
  }
  for (const Tensor& tensor : tensors) key.add(tensor.layout(), tensor.dtype());
  if (auto found = communicator_.cache().find(key)) return found;

  Signature signature;
  for (const Change& change : changes_) signature.lines.push_back(line_for(change));
  const GroupLayout& layout = communicator_.peers().layout();
  auto prepared = std::make_shared<const PreparedCall>(communicator_.prepare(
      std::move(signature),
      plan_exchange(changes_, tensors, num_outputs_, plan::Process{layout.rank, layout.hosts}),
      {static_cast<int>(tensors.size()), endangered}, device));
  communicator_.cache().insert(key, prepared);
  return prepared;
}

}  // namespace restride::distributed
