#pragma once

// A plan as the XPU backend launches it.

#include "backends/gpu/launch_table.h"
#include "backends/gpu/recent.h"

namespace restride::xpu {

/// A plan, with the schedules that its latest addresses needed. Thread-safe.
class SyclProgram final : public gpu::TableProgram {
 public:
  struct Prepared {
    gpu::Placing placing;
    gpu::FixedLaunchTable fixed;
  };

  using TableProgram::TableProgram;

  std::string describe() const override;
  std::shared_ptr<const Prepared> prepare(std::span<std::byte* const> addresses) const;

 private:
  mutable gpu::Recent<Prepared> prepared_;
};

}  // namespace restride::xpu
