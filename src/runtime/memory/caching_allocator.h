#pragma once

// The allocator of device memory.

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "core/system/fork.h"
#include "runtime/device/backend.h"

namespace restride::runtime {

/// One device's stream-ordered memory, with PyTorch's sizes and rules. It takes segments from the
/// backend and cuts them into blocks, each of which serves one stream for good. Thread-safe. Its
/// storages keep it alive.
class CachingAllocator : public std::enable_shared_from_this<CachingAllocator> {
 public:
  CachingAllocator(std::shared_ptr<Backend> backend, Device device, uint64_t runtime_id);
  ~CachingAllocator();
  CachingAllocator(const CachingAllocator&) = delete;
  CachingAllocator& operator=(const CachingAllocator&) = delete;

  std::shared_ptr<Storage> allocate(int64_t size_bytes, Queue& stream);
  /// Does nothing for memory of any other kind.
  static void record_stream(Storage& storage, Queue& stream);

  /// Returns the segments that hold no tensor, once the device is idle.
  void empty_cache();
  /// The same without waiting, for a backend that runs no more work. Nothing is cached from now on.
  void close();

  std::map<std::string, int64_t> stats();
  void reset_peaks();
  /// Sets the counts of what has been allocated and freed to 0.
  void reset_totals();
  /// From now on it reserves no more than this.
  void set_limit(int64_t limit_bytes) { limit_bytes_ = limit_bytes; }
  int64_t limit_bytes() const { return limit_bytes_; }

 private:
  struct Block;
  struct BlockStorage;
  struct BestFit {
    bool operator()(const Block* a, const Block* b) const;
  };
  struct Counter {
    int64_t current = 0;
    int64_t peak = 0;
    int64_t allocated = 0;
    int64_t freed = 0;
  };
  enum Measure : uint8_t { kAllocated, kReserved, kActive, kRequested, kNumMeasures };
  using Segments = std::vector<std::shared_ptr<Storage>>;

  Block* acquire(int64_t size_bytes, Queue& stream);
  Block* take_cached(const Block& wanted);
  Block* take_endangered(const Block& wanted);
  static Block* split(Block* block, int64_t first_bytes);
  Block* take_new(const Block& wanted, int64_t segment_bytes);
  Block* hand_out(Block* block, const Block& wanted);
  void free(Block* block);
  void make_available(Block* block);
  void collect_held();
  Segments take_idle_segments();
  void count(Measure measure, const Block& block, int64_t change_bytes);

  std::shared_ptr<Backend> backend_;
  Device device_;
  uint64_t runtime_id_;
  ForkDetector fork_;
  std::atomic<int64_t> limit_bytes_{INT64_MAX};

  std::mutex mutex_;
  std::set<Block*, BestFit> available_;
  /// Freed blocks that wait for other streams, oldest first.
  std::map<Queue*, std::deque<std::pair<std::shared_ptr<NativeEvent>, Block*>>> held_;
  /// Under a checker, the latest blocks that were freed while another stream was using them. They
  /// are reused first, so that a race does not hide behind the luck of the best fit.
  std::deque<std::pair<Queue*, std::span<std::byte>>> endangered_;
  /// By measure, for all, the small pool and the large pool.
  std::array<std::array<Counter, 3>, kNumMeasures> counters_{};
  int64_t num_segments_ = 0;
  int64_t num_retries_ = 0;
  int64_t num_ooms_ = 0;
  bool closed_ = false;
};

}  // namespace restride::runtime
