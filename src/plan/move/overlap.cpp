#include "plan/move/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "core/arithmetic.h"

namespace restride::plan {
namespace {

/// Decides whether `sum(step[i] * x[i]) == target` has a solution with `0 <= x[i] <= most[i]`.
class BoundedSum {
 public:
  void add(int64_t step, int64_t most) {
    if (step == 0 || most == 0) return;
    for (int i = 0; i < count_; ++i) {
      if (terms_[i].step == step) {
        terms_[i].most += most;
        return;
      }
    }
    terms_[count_++] = {.step = step, .most = most};
  }

  Overlap reaches(int64_t target) {
    std::sort(terms_.begin(), terms_.begin() + count_,
              [](const Term& a, const Term& b) { return a.step > b.step; });
    int64_t reach = 0;
    int64_t divisor = 0;
    for (int i = count_ - 1; i >= 0; --i) {
      terms_[i].reach_after = reach;
      reach += terms_[i].step * terms_[i].most;
      terms_[i].divisor = divisor = std::gcd(divisor, terms_[i].step);
    }
    if (target >= 0 && search(0, target)) return Overlap::kYes;
    return steps_left_ < 0 ? Overlap::kUnknown : Overlap::kNo;
  }

 private:
  struct Term {
    int64_t step = 0;
    int64_t most = 0;
    int64_t reach_after = 0;  // the largest sum of the later terms
    int64_t divisor = 0;      // of this term and the later ones
  };

  bool search(int i, int64_t target) {
    if (i == count_) return target == 0;
    const Term& term = terms_[i];
    if (target % term.divisor != 0) return false;
    const int64_t least = ceil_div(std::max<int64_t>(target - term.reach_after, 0), term.step);
    for (int64_t x = std::min(term.most, target / term.step); x >= least && --steps_left_ >= 0;
         --x) {
      if (search(i + 1, target - x * term.step)) return true;
    }
    return false;
  }

  std::array<Term, 2 * kMaxDims + 1> terms_;
  int count_ = 0;
  int64_t steps_left_ = 1'000'000;
};

/// True when each dimension steps over everything that those with smaller strides can reach.
bool is_nested(const Layout& layout) {
  const Dims& shape = layout.shape();
  const Dims& strides = layout.strides();
  for (int d = 0; d < layout.ndim(); ++d) {
    if (shape[d] == 1) continue;
    int64_t reach = 0;
    for (int other = 0; other < layout.ndim(); ++other) {
      if (other != d && std::abs(strides[other]) <= std::abs(strides[d])) {
        reach += std::abs(strides[other]) * (shape[other] - 1);
      }
    }
    if (reach >= std::abs(strides[d])) return false;
  }
  return true;
}

}  // namespace

Overlap self_overlap(const Layout& layout) {
  if (layout.numel() <= 1 || is_nested(layout)) return Overlap::kNo;
  if (layout.numel() > layout.max_offset() - layout.min_offset() + 1) return Overlap::kYes;
  // Two indices collide if they first differ in dimension d, by 1 or more, and the later
  // dimensions, each moving either way, make up for it.
  Overlap result = Overlap::kNo;
  for (int d = 0; d < layout.ndim(); ++d) {
    if (layout.shape()[d] == 1) continue;
    BoundedSum sum;
    const int64_t stride = std::abs(layout.strides()[d]);
    sum.add(stride, layout.shape()[d] - 2);
    int64_t target = -stride;
    for (int later = d + 1; later < layout.ndim(); ++later) {
      sum.add(std::abs(layout.strides()[later]), 2 * (layout.shape()[later] - 1));
      target += std::abs(layout.strides()[later]) * (layout.shape()[later] - 1);
    }
    const Overlap found = sum.reaches(target);
    if (found == Overlap::kYes) return found;
    if (found == Overlap::kUnknown) result = found;
  }
  return result;
}

Overlap overlap(const Footprint& a, const Footprint& b) {
  if (a.layout->numel() == 0 || b.layout->numel() == 0) return Overlap::kNo;
  // Walk up from a's lowest byte and down from b's highest; they overlap if the walks can meet.
  BoundedSum sum;
  for (const Footprint* side : {&a, &b}) {
    for (int d = 0; d < side->layout->ndim(); ++d) {
      sum.add(std::abs(side->layout->strides()[d]) * side->itemsize, side->layout->shape()[d] - 1);
    }
    sum.add(1, side->itemsize - 1);
  }
  const int64_t lowest = a.address + (a.layout->min_offset() - a.layout->offset()) * a.itemsize;
  const int64_t highest =
      b.address + (b.layout->max_offset() - b.layout->offset() + 1) * b.itemsize - 1;
  return sum.reaches(highest - lowest);
}

}  // namespace restride::plan
