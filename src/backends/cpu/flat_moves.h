#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/cpu/evaluator.h"
#include "plan/plan.h"

namespace restride::cpu {

/// Copies and reductions of plain arrays, one after another on the calling thread. Setting up
/// tiles would cost a small collective more than its data does.
class FlatMoves {
 public:
  static bool suit(const Plan& plan);

  /// `plan` outlives this.
  FlatMoves(const Plan& plan, const Kernels& kernels, bool streams);

  void run(std::span<std::byte* const> addresses) const;

  std::string describe() const;
  int64_t size_bytes() const { return std::ssize(items_) * static_cast<int64_t>(sizeof(Item)); }

 private:
  struct Item {
    const Move* move = nullptr;
    Runs run;
    std::optional<Evaluator> evaluator;
  };

  const Kernels* kernels_;
  bool streams_;
  std::vector<Item> items_;
};

}  // namespace restride::cpu
