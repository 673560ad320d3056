#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "plan/route.h"

namespace restride {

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

/// A RouteStep, with the waits around it. They leave out what a stream's own order gives.
struct Step {
  /// A device whose memory the step uses.
  struct Touch {
    int device;
    bool writes;
  };

  Place runs_on;
  int link;
  std::shared_ptr<const CompiledPlan> compiled;
  std::vector<size_t> after;
  /// The step waits for these devices' current streams, as they were when the op began.
  std::vector<Touch> waits_for{};
  /// These devices' current streams wait for the step when the op ends.
  std::vector<Touch> joined_by{};
  /// Itself, or through a copy that the host makes.
  bool uses_callers_host_memory = false;
};

/// Has a program if the plan stays on one device, and else steps, or legs that each have steps.
struct CompiledPlan {
  explicit CompiledPlan(Plan source);

  int64_t size_bytes() const;

  Plan plan;
  /// Each buffer that a move names, once.
  std::vector<BufferUse> uses;
  bool needs_fp64;
  std::unique_ptr<const Program> program;
  std::vector<Step> steps;
  std::vector<ScratchBuffer> scratch;
  std::vector<std::shared_ptr<const CompiledPlan>> legs;
};

/// Copies and fills do not, whatever their dtype.
bool computes_in_float64(const Plan& plan);

/// Fills in the waits of `compiled.steps`. `places` are those of the plan's own buffers.
void plan_waits(CompiledPlan& compiled, std::span<const Place> places);

}  // namespace restride
