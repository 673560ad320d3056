#pragma once

// Turns a plan into one launch. Nothing here depends on a vendor.

#include <set>
#include <span>
#include <string>
#include <vector>

#include "backends/gpu/formulas/body.h"
#include "backends/gpu/formulas/micro_ops.h"
#include "backends/gpu/options.h"
#include "plan/move/plan.h"
#include "runtime/exec/compiled_plan.h"

namespace restride::gpu {

/// What a launch table depends on besides its plan.
struct Placing {
  /// By buffer.
  std::vector<uint8_t> residues;
  /// A move reads the elements that it writes.
  bool is_in_place = false;

  static Placing of(const plan::Plan& plan, std::span<std::byte* const> addresses);
  friend bool operator==(const Placing&, const Placing&) = default;
};

struct LaunchTable {
  /// A word of the table that still lacks a buffer's address.
  struct Patch {
    uint32_t word;
    int buffer;
  };

  std::vector<Body> bodies;
  std::vector<int64_t> table;
  std::vector<Patch> patches;
  uint32_t blocks = 0;
  uint32_t shared_bytes = 0;
  /// The decisions, a line per job.
  std::string description;

  int64_t table_bytes() const { return std::ssize(table) * 8; }
  /// Writes the table for real addresses.
  void bind(std::span<std::byte* const> addresses, int64_t* words) const;
};

/// `plan` is not empty.
LaunchTable make_launch_table(const plan::Plan& plan, const Placing& placing,
                              const Options& options);

/// For kernels that were compiled with restride.
struct FixedLaunchTable {
  LaunchTable launch_table;
  FixedKernel kernel;
};

/// Copies and fills of one element size get their own kernel, and all else is interpreted.
FixedLaunchTable make_fixed_launch_table(const plan::Plan& plan, const Placing& placing,
                                         const Options& options);

/// A plan that is scheduled once its addresses are known.
class TableProgram : public runtime::Program {
 public:
  /// `plan` outlives it.
  TableProgram(const plan::Plan& plan, const Options& options) : plan_(plan), options_(options) {}

  int64_t size_bytes() const override;

 protected:
  const plan::Plan& plan() const { return plan_; }
  const Options& options() const { return options_; }
  /// What it is described for.
  Placing aligned_placing() const;

 private:
  const plan::Plan& plan_;
  Options options_;
};

}  // namespace restride::gpu
