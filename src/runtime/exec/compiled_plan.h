#pragma once

// Plans and schedules after compilation, as the plan cache keeps them.

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "plan/schedule/schedule.h"

namespace restride::runtime {

/// A plan in the form that one backend launches. Immutable and free of addresses.
class Program {
 public:
  virtual ~Program() = default;
  /// The backend's decisions, a line per kernel.
  virtual std::string describe() const = 0;
  /// The memory that the program itself takes.
  virtual int64_t size_bytes() const = 0;
};

struct BufferUse {
  int buffer;
  bool writes;
};

struct CompiledPlan;

/// The waits around a step. They leave out what a stream's own order gives.
struct StepWaits {
  /// A device whose memory the step uses.
  struct Touch {
    int device;
    bool writes;
  };

  /// The step waits for these devices' current streams, as they were when the op began.
  std::vector<Touch> waits_for{};
  /// These devices' current streams wait for the step when the op ends.
  std::vector<Touch> joined_by{};
  /// Itself, or through a copy that the host makes.
  bool uses_callers_host_memory = false;
  /// By another stream or the host, so that it needs an event.
  bool is_awaited = false;
};

/// A Schedule whose plans have programs.
struct CompiledSchedule {
  int64_t size_bytes() const;

  std::vector<std::shared_ptr<const CompiledPlan>> plans{};
  std::vector<plan::Step> steps{};
  /// By step.
  std::vector<StepWaits> waits{};
  std::vector<plan::ScratchBuffer> scratch{};
  std::vector<plan::PhaseSteps> phases{};
};

/// Has a program if the plan stays on one device, and else a schedule, or one for each chunk.
struct CompiledPlan {
  explicit CompiledPlan(plan::Plan source);

  int64_t size_bytes() const;

  plan::Plan plan;
  /// Each buffer that a move names, once.
  std::vector<BufferUse> uses;
  bool needs_fp64;
  std::unique_ptr<const Program> program;
  CompiledSchedule schedule;
  std::vector<CompiledSchedule> chunks;
};

/// Copies and fills do not, whatever their dtype.
bool computes_in_float64(const plan::Plan& plan);

/// Fills in the waits of a schedule whose steps all run plans. `places` are those of the caller's
/// buffers.
void plan_waits(CompiledSchedule& compiled, std::span<const plan::Place> places);

}  // namespace restride::runtime
