#pragma once

// The short cut for plans whose moves are all contiguous.

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/cpu/formulas/evaluator.h"
#include "plan/move/plan.h"

namespace restride::cpu {

/// Copies and reductions of plain arrays, one after another on the calling thread. Setting up
/// tiles would cost a small collective more than its data does.
class FlatMoves {
 public:
  static bool suit(const plan::Plan& plan);

  /// `plan` outlives this.
  FlatMoves(const plan::Plan& plan, const Kernels& kernels, bool is_non_temporal);

  void run(std::span<std::byte* const> addresses) const;

  std::string describe() const;
  int64_t size_bytes() const { return std::ssize(items_) * static_cast<int64_t>(sizeof(Item)); }

 private:
  struct Item {
    const plan::Move* move = nullptr;
    Runs run;
    std::optional<Evaluator> evaluator;
  };

  const Kernels* kernels_;
  bool is_non_temporal_;
  std::vector<Item> items_;
};

}  // namespace restride::cpu
