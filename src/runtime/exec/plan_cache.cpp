#include "runtime/exec/plan_cache.h"

namespace restride::runtime {

PlanKey& PlanKey::begin(PlanKind kind) {
  thread_local PlanKey key;
  key.words_.clear();
  key.hash_ = 0;
  return key.add(static_cast<int64_t>(kind));
}

PlanKey& PlanKey::add(const Dims& dims) {
  add(dims.size());
  for (const int64_t value : dims) add(value);
  return *this;
}

PlanKey& PlanKey::add(const plan::Expr& expr) {
  for (const int64_t word : expr.words()) add(word);
  return *this;
}

PlanKey& PlanKey::add(const Layout& layout, DType dtype) {
  add(static_cast<int64_t>(dtype) << 8 | layout.ndim());
  for (int d = 0; d < layout.ndim(); ++d) add(layout.shape()[d]).add(layout.strides()[d]);
  return *this;
}

PlanKey& PlanKey::add(const std::vector<bool>& flags) {
  for (int64_t i = 0; i < std::ssize(flags); ++i) {
    if (flags[i]) add(i);
  }
  return add(-1);
}

}  // namespace restride::runtime
