#pragma once

#include "backends/gpu/recent.h"
#include "backends/gpu/schedule.h"

namespace restride::xpu {

/// A plan, with the schedules that its latest addresses needed. Thread-safe.
class SyclProgram final : public gpu::ScheduledProgram {
 public:
  struct Prepared {
    gpu::Placing placing;
    gpu::FixedSchedule fixed;
  };

  using ScheduledProgram::ScheduledProgram;

  std::string describe() const override;
  std::shared_ptr<const Prepared> prepare(std::span<std::byte* const> addresses) const;

 private:
  mutable gpu::Recent<Prepared> prepared_;
};

}  // namespace restride::xpu
