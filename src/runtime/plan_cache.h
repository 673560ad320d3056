#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <unordered_map>
#include <vector>

#include "core/fork_safe_mutex.h"
#include "runtime/compiled_plan.h"

namespace restride {

enum class PlanKind : uint8_t {
  kFill,
  kElementwise,
  kPad,
  kCat,
  kRedistribute,
  kCopyEach,
  kReduceAmong,
  kExchange,
};

/// Everything that a plan depends on, as a string of words.
class PlanKey {
 public:
  /// This thread's key, emptied: reusing it keeps allocation out of small calls.
  static PlanKey& begin(PlanKind kind);

  PlanKey& add(int64_t word) {
    words_.push_back(word);
    hash_ = (hash_ ^ static_cast<uint64_t>(word)) * 0x9E3779B97F4A7C15ULL + (hash_ >> 32);
    return *this;
  }
  PlanKey& add(const Dims& dims);
  PlanKey& add(const Expr& expr);
  /// Leaves the offset out, as plans do.
  PlanKey& add(const Layout& layout, DType dtype);

  uint64_t hash() const { return hash_; }
  int64_t size_bytes() const { return std::ssize(words_) * 8; }
  friend bool operator==(const PlanKey&, const PlanKey&) = default;

 private:
  std::vector<int64_t> words_;
  uint64_t hash_ = 0;
};

/// Keeps the most recently used plans, up to a number of bytes. Thread-safe.
class PlanCache {
 public:
  struct Stats {
    int64_t hits = 0;
    int64_t misses = 0;
    int64_t size_bytes = 0;
  };

  explicit PlanCache(int64_t capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  std::shared_ptr<const CompiledPlan> find(const PlanKey& key);
  void insert(PlanKey key, std::shared_ptr<const CompiledPlan> plan);
  Stats stats();

 private:
  struct Entry {
    PlanKey key;
    std::shared_ptr<const CompiledPlan> plan;
    int64_t size_bytes;
  };
  struct ByKey {
    size_t operator()(const PlanKey* key) const { return key->hash(); }
    bool operator()(const PlanKey* a, const PlanKey* b) const { return *a == *b; }
  };

  int64_t capacity_bytes_;
  ForkSafeMutex mutex_;
  std::list<Entry> entries_;  // newest first
  std::unordered_map<const PlanKey*, std::list<Entry>::iterator, ByKey, ByKey> index_;
  Stats stats_;
};

}  // namespace restride
