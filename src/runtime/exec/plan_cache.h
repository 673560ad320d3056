#pragma once

// The cache that makes a repeated call skip planning.

#include <cstdint>
#include <list>
#include <memory>
#include <unordered_map>
#include <vector>

#include "core/system/fork_safe_mutex.h"
#include "restride/runtime/device.h"
#include "runtime/exec/compiled_plan.h"

namespace restride::runtime {

enum class PlanKind : uint8_t {
  kFill,
  kElementwise,
  kPad,
  kCat,
  kRedistribute,
  kCopyEach,
  kReduceAmong,
  kExchange,
  kTraced,
  kCollective,
  kMessage,
  kQuantized,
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
  PlanKey& add(const plan::Expr& expr);
  PlanKey& add(Device device) {
    return add(int64_t{device.index} << 8 | static_cast<int>(device.type));
  }
  PlanKey& add(const std::vector<bool>& flags);
  /// Leaves the offset out, as plans do.
  PlanKey& add(const Layout& layout, DType dtype);

  uint64_t hash() const { return hash_; }
  int64_t size_bytes() const { return std::ssize(words_) * 8; }
  friend bool operator==(const PlanKey&, const PlanKey&) = default;

 private:
  std::vector<int64_t> words_;
  uint64_t hash_ = 0;
};

/// Keeps the most recently used values, up to a number of bytes. Thread-safe.
template <class Value>
class LruCache {
 public:
  struct Stats {
    int64_t hits = 0;
    int64_t misses = 0;
    int64_t size_bytes = 0;
  };

  explicit LruCache(int64_t capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  std::shared_ptr<const Value> find(const PlanKey& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = index_.find(&key);
    if (found == index_.end()) {
      ++stats_.misses;
      return nullptr;
    }
    ++stats_.hits;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->value;
  }

  /// It replaces the value that the key had.
  void insert(PlanKey key, const std::shared_ptr<const Value>& value) {
    const int64_t size_bytes = key.size_bytes() + value->size_bytes();
    std::list<Entry> evicted;  // destroyed after the lock, because a value may own users' tensors
    const std::scoped_lock lock(mutex_);
    if (size_bytes > capacity_bytes_) return;
    const auto evict = [&](auto entry) {
      stats_.size_bytes -= entry->size_bytes;
      index_.erase(&entry->key);
      evicted.splice(evicted.end(), entries_, entry);
    };
    if (const auto same = index_.find(&key); same != index_.end()) evict(same->second);
    while (stats_.size_bytes + size_bytes > capacity_bytes_) evict(std::prev(entries_.end()));
    entries_.push_front({std::move(key), value, size_bytes});
    index_.emplace(&entries_.front().key, entries_.begin());
    stats_.size_bytes += size_bytes;
  }

  Stats stats() {
    const std::scoped_lock lock(mutex_);
    return stats_;
  }

 private:
  struct Entry {
    PlanKey key;
    std::shared_ptr<const Value> value;
    int64_t size_bytes = 0;
  };
  struct ByKey {
    size_t operator()(const PlanKey* key) const { return key->hash(); }
    bool operator()(const PlanKey* a, const PlanKey* b) const { return *a == *b; }
  };

  int64_t capacity_bytes_;
  ForkSafeMutex mutex_;
  std::list<Entry> entries_;  // newest first
  std::unordered_map<const PlanKey*, typename std::list<Entry>::iterator, ByKey, ByKey> index_;
  Stats stats_;
};

using PlanCache = LruCache<CompiledPlan>;

}  // namespace restride::runtime
