#pragma once

// The steps that a process takes for a copy between devices, a collective or a redistribution.

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "plan/move/plan.h"

namespace restride::plan {

enum class CollectiveKind : uint8_t {
  kBarrier,
  kAllReduce,
  kReduce,
  kBroadcast,
  kAllGather,
  kGather,
  kReduceScatter,
  kScatter,
  kAllToAll,
};

/// A position in one of the schedule's buffers.
struct Address {
  int buffer = 0;
  int64_t offset_bytes = 0;
};

struct ByteRange {
  Address begin{};
  int64_t size_bytes = 0;
};

struct RunPlan {
  /// An index into the schedule's plans.
  int plan = 0;
  /// Where each of the plan's buffers begins, so that steps which differ only in that can share a
  /// plan. If empty, its buffers are the schedule's.
  std::vector<Address> bases{};
  /// The same moves with non-temporal stores, for a runner that times both.
  std::optional<int> non_temporal_plan{};
};

struct Message {
  int peer = 0;
  ByteRange bytes{};
};

/// Sends and receives that are under way together. Those between two ranks match in order.
struct Transfer {
  std::vector<Message> sends{};
  std::vector<Message> receives{};
};

/// A collective of the transport's own, on contiguous arrays.
struct NativeCollective {
  CollectiveKind kind = CollectiveKind::kAllReduce;
  /// Empty on a rank that gives nothing, or gets nothing.
  ByteRange input{};
  ByteRange output{};
  DType dtype = DType::kUInt8;
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
};

struct Step {
  std::variant<RunPlan, Transfer, NativeCollective> action;
  /// A device, or kPageableHost for the host itself.
  Place runs_on = 0;
  /// Which of that device's streams; 0 is the current one. Steps on one stream run in order.
  int link = 0;
  /// The steps on other streams that write what this one reads.
  std::vector<size_t> after{};
};

/// Steps [begin, end) are plans that pack, one Transfer, and plans that unpack.
struct RoundSteps {
  size_t begin = 0;
  size_t transfer = 0;
  size_t end = 0;
};

/// The steps of one phase of an exchange, for a runner that keeps the ranks in lockstep.
struct PhaseSteps {
  bool is_shared = false;
  /// Those who read what this rank shares, or who take part in its native collective.
  std::vector<int> peers{};
  bool is_native = false;
  std::vector<RoundSteps> rounds{};
  /// In place of the rounds, if all ranks have one: each message is read where its sender has it.
  std::optional<RoundSteps> single_copy{};
  /// Likewise where the ranks have mapped that memory: it takes the place of the incoming cells.
  std::optional<RoundSteps> mapped{};
};

struct Schedule {
  /// Appends a step that runs `plan`.
  Step& add(Plan plan, Place runs_on) {
    plans.push_back(std::move(plan));
    return steps.emplace_back(Step{RunPlan{static_cast<int>(plans.size()) - 1}, runs_on});
  }

  std::vector<Plan> plans{};
  std::vector<Step> steps{};
  /// Numbered after the caller's own buffers.
  std::vector<ScratchBuffer> scratch{};
  /// Only between processes. The steps before the first phase stage inputs.
  std::vector<PhaseSteps> phases{};
};

}  // namespace restride::plan
