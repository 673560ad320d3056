#include "runtime/plan_cache.h"

namespace restride {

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

PlanKey& PlanKey::add(const Expr& expr) {
  for (const int64_t word : expr.words()) add(word);
  return *this;
}

PlanKey& PlanKey::add(const Layout& layout, DType dtype) {
  add(static_cast<int64_t>(dtype) << 8 | layout.ndim());
  for (int d = 0; d < layout.ndim(); ++d) add(layout.shape()[d]).add(layout.strides()[d]);
  return *this;
}

std::shared_ptr<const CompiledPlan> PlanCache::find(const PlanKey& key) {
  const std::scoped_lock lock(mutex_);
  const auto found = index_.find(&key);
  if (found == index_.end()) {
    ++stats_.misses;
    return nullptr;
  }
  ++stats_.hits;
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->plan;
}

void PlanCache::insert(PlanKey key, std::shared_ptr<const CompiledPlan> plan) {
  const int64_t size_bytes = key.size_bytes() + plan->size_bytes();
  const std::scoped_lock lock(mutex_);
  if (size_bytes > capacity_bytes_ || index_.contains(&key)) return;
  while (stats_.size_bytes + size_bytes > capacity_bytes_) {
    stats_.size_bytes -= entries_.back().size_bytes;
    index_.erase(&entries_.back().key);
    entries_.pop_back();
  }
  entries_.push_front({std::move(key), std::move(plan), size_bytes});
  index_.emplace(&entries_.front().key, entries_.begin());
  stats_.size_bytes += size_bytes;
}

PlanCache::Stats PlanCache::stats() {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

}  // namespace restride
