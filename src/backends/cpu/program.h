#pragma once

// A plan as the CPU backend runs it.

#include <memory>
#include <vector>

#include "backends/cpu/flat_moves.h"
#include "backends/cpu/job.h"
#include "runtime/exec/compiled_plan.h"

namespace restride::cpu {

/// A plan's jobs laid end to end on one axis of cost, which the threads divide among themselves.
class CpuProgram final : public runtime::Program {
 public:
  CpuProgram(const plan::Plan& plan, const Options& options);

  void run(std::span<std::byte* const> addresses) const;

  std::string describe() const override;
  int64_t size_bytes() const override;

 private:
  /// Jobs that read the same memory. In each turn they all do the same share of their tiles, so
  /// that the later ones find it in the cache.
  struct ThreadGroup {
    void count_turns();
    void run(std::span<std::byte* const> addresses, Interval turns, Worker& worker) const;

    std::vector<std::unique_ptr<const Job>> jobs;
    int64_t num_turns = 0;
    int64_t turn_cost = 0;
  };

  std::optional<FlatMoves> flat_;  // in place of the teams
  std::vector<ThreadGroup> teams_;
  std::vector<int64_t> starts_;  // of each team on that axis, then its end
  int64_t grain_bytes_;
  const Kernels* kernels_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace restride::cpu
