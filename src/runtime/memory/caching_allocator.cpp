#include "runtime/memory/caching_allocator.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/arithmetic.h"
#include "core/check.h"
#include "runtime/device/observer.h"
#include "runtime/exec/safeguard.h"

namespace restride::runtime {
namespace {

constexpr int64_t kGranuleBytes = 512;
constexpr int64_t kLargestSmallBytes = 1 * kMiB;
constexpr size_t kMostEndangered = 16;

int64_t segment_size(int64_t block_bytes) {
  if (block_bytes <= kLargestSmallBytes) return 2 * kMiB;
  return block_bytes < 10 * kMiB ? 20 * kMiB : round_up(block_bytes, 2 * kMiB);
}

}  // namespace

struct CachingAllocator::Block {
  Queue* stream = nullptr;
  bool is_small = false;
  int64_t size_bytes = 0;
  int64_t requested_bytes = 0;
  int64_t segment_number = 0;
  std::byte* data = nullptr;
  std::shared_ptr<Storage> segment{};
  Block* before = nullptr;
  Block* after = nullptr;
  bool is_available = false;
  std::vector<Queue*> recorded{};
  int pending_events = 0;

  std::span<std::byte> bytes() const { return {data, static_cast<size_t>(size_bytes)}; }
};

struct CachingAllocator::BlockStorage : Storage {
  std::shared_ptr<CachingAllocator> allocator;
  Block* block = nullptr;  // null if empty

  explicit BlockStorage(std::shared_ptr<CachingAllocator> from) : allocator(std::move(from)) {}
  ~BlockStorage() {
    if (allocator->fork_.has_forked()) {
      // Another thread may have held a lock at the fork, so a child gives nothing back.
      static_cast<void>(new (std::nothrow) std::shared_ptr<void>(std::move(owner)));
      return;
    }
    owner.reset();
    if (block != nullptr) allocator->free(block);
  }
  BlockStorage(const BlockStorage&) = delete;
  BlockStorage& operator=(const BlockStorage&) = delete;
};

/// Ties go by a segment's age, not its address, so that a run can be replayed.
bool CachingAllocator::BestFit::operator()(const Block* a, const Block* b) const {
  const auto key = [](const Block* block) {
    return std::tuple(reinterpret_cast<uintptr_t>(block->stream), block->is_small,
                      block->size_bytes, block->segment_number,
                      reinterpret_cast<uintptr_t>(block->data));
  };
  return key(a) < key(b);
}

CachingAllocator::CachingAllocator(std::shared_ptr<Backend> backend, Device device,
                                   uint64_t runtime_id)
    : backend_(std::move(backend)), device_(device), runtime_id_(runtime_id) {}

CachingAllocator::~CachingAllocator() { close(); }

std::shared_ptr<Storage> CachingAllocator::allocate(int64_t size_bytes, Queue& stream) {
  auto storage = std::make_shared<BlockStorage>(shared_from_this());
  storage->device = device_;
  storage->runtime_id = runtime_id_;
  storage->kind = Storage::Kind::kStreamOrdered;
  if (size_bytes == 0) return storage;
  storage->block = acquire(size_bytes, stream);
  storage->data = storage->block->data;
  storage->size_bytes = size_bytes;
  if (Observer* const observer = backend_->observer()) {
    storage->owner = observer->lease(*storage->block->segment, storage->block->bytes(), stream);
  }
  return storage;
}

CachingAllocator::Block* CachingAllocator::acquire(int64_t size_bytes, Queue& stream) {
  const int64_t rounded = round_up(size_bytes, kGranuleBytes);
  const Block wanted{.stream = &stream,
                     .is_small = rounded <= kLargestSmallBytes,
                     .size_bytes = rounded,
                     .requested_bytes = size_bytes};
  if (Block* block = take_cached(wanted)) return block;
  if (Block* block = take_new(wanted, segment_size(rounded))) return block;
  {
    const std::scoped_lock lock(mutex_);
    ++num_retries_;
  }
  empty_cache();
  if (Block* block = take_cached(wanted)) return block;
  for (const int64_t segment_bytes : {segment_size(rounded), rounded}) {
    if (Block* block = take_new(wanted, segment_bytes)) return block;
  }
  const int64_t total = std::min(backend_->properties(device_.index).total_memory, limit_bytes());
  const std::scoped_lock lock(mutex_);
  ++num_ooms_;
  fail<MemoryError>(
      "out of memory on {}. Tried to allocate {} bytes; the device has {}, of which {} are "
      "reserved and {} allocated",
      to_string(device_), size_bytes, total, counters_[kReserved][0].current,
      counters_[kAllocated][0].current);
}

CachingAllocator::Block* CachingAllocator::take_cached(const Block& wanted) {
  const std::scoped_lock lock(mutex_);
  collect_held();
  if (Block* block = take_endangered(wanted)) return hand_out(block, wanted);
  const auto fit = available_.lower_bound(const_cast<Block*>(&wanted));
  if (fit == available_.end() || (*fit)->stream != wanted.stream ||
      (*fit)->is_small != wanted.is_small) {
    return nullptr;
  }
  return hand_out(available_.extract(fit).value(), wanted);
}

CachingAllocator::Block* CachingAllocator::take_endangered(const Block& wanted) {
  std::erase_if(endangered_, [&](const auto& entry) {
    return entry.first == wanted.stream &&
           !backend_->observer()->is_in_use_elsewhere(entry.second, *entry.first);
  });
  for (auto entry = endangered_.begin(); entry != endangered_.end(); ++entry) {
    const auto [stream, bytes] = *entry;
    if (stream != wanted.stream || std::ssize(bytes) < wanted.size_bytes) continue;
    // It may have merged with its neighbours.
    for (auto fit = available_.lower_bound(const_cast<Block*>(&wanted));
         fit != available_.end() && (*fit)->stream == stream && (*fit)->is_small == wanted.is_small;
         ++fit) {
      const int64_t offset = bytes.data() - (*fit)->data;
      if (offset < 0 || offset + wanted.size_bytes > (*fit)->size_bytes) continue;
      endangered_.erase(entry);
      Block* const whole = available_.extract(fit).value();
      if (offset == 0) return whole;
      Block* const block = split(whole, offset);
      available_.insert(whole);
      return block;
    }
  }
  return nullptr;
}

/// Gives the second part. Neither is listed as available.
CachingAllocator::Block* CachingAllocator::split(Block* block, int64_t first_bytes) {
  auto* rest = new Block(*block);
  rest->data += first_bytes;
  rest->size_bytes -= first_bytes;
  rest->before = block;
  rest->is_available = true;
  if (rest->after != nullptr) rest->after->before = rest;
  block->after = rest;
  block->size_bytes = first_bytes;
  return rest;
}

CachingAllocator::Block* CachingAllocator::take_new(const Block& wanted, int64_t segment_bytes) {
  if (const std::scoped_lock lock(mutex_);
      segment_bytes > limit_bytes_ - counters_[kReserved][0].current) {
    return nullptr;
  }
  auto block = std::make_unique<Block>(wanted);
  try {
    block->segment = backend_->allocate(device_.index, segment_bytes);
  } catch (const MemoryError&) {
    return nullptr;
  }
  block->data = block->segment->data;
  block->size_bytes = segment_bytes;
  const std::scoped_lock lock(mutex_);
  block->segment_number = ++num_segments_;
  count(kReserved, *block, segment_bytes);
  return hand_out(block.release(), wanted);
}

CachingAllocator::Block* CachingAllocator::hand_out(Block* block, const Block& wanted) {
  const int64_t left = block->size_bytes - wanted.size_bytes;
  if (block->is_small ? left >= kGranuleBytes : left > kLargestSmallBytes) {
    available_.insert(split(block, wanted.size_bytes));
  }
  block->is_available = false;
  block->requested_bytes = wanted.requested_bytes;
  count(kAllocated, *block, block->size_bytes);
  count(kActive, *block, block->size_bytes);
  count(kRequested, *block, block->requested_bytes);
  return block;
}

void CachingAllocator::record_stream(Storage& storage, Queue& stream) {
  if (storage.kind != Storage::Kind::kStreamOrdered) return;
  const auto& own = static_cast<BlockStorage&>(storage);
  if (own.block == nullptr || own.block->stream == &stream) return;
  const std::scoped_lock lock(own.allocator->mutex_);
  std::vector<Queue*>& recorded = own.block->recorded;
  if (std::ranges::find(recorded, &stream) == recorded.end()) recorded.push_back(&stream);
}

void CachingAllocator::free(Block* block) {
  Segments released;  // after the lock
  const std::scoped_lock lock(mutex_);
  count(kAllocated, *block, -block->size_bytes);
  for (Queue* stream : std::exchange(block->recorded, {})) {
    if (closed_ || !upholds(Safeguard::kHoldRecorded)) break;
    try {
      std::shared_ptr<NativeEvent> event = stream->record(/*timed=*/false);
      held_[stream].emplace_back(std::move(event), block);
      ++block->pending_events;
    } catch (const DeviceError&) {
      continue;  // a destructor called us; a device that refuses an event runs nothing more
    }
  }
  if (block->pending_events == 0) {
    Observer* const observer = closed_ ? nullptr : backend_->observer();
    if (observer != nullptr && observer->is_in_use_elsewhere(block->bytes(), *block->stream)) {
      if (endangered_.size() == kMostEndangered) endangered_.pop_front();
      endangered_.emplace_back(block->stream, block->bytes());
    }
    make_available(block);
  }
  if (closed_) released = take_idle_segments();
}

void CachingAllocator::make_available(Block* block) {
  count(kActive, *block, -block->size_bytes);
  count(kRequested, *block, -block->requested_bytes);
  const auto absorb_next = [](Block* first) {
    const std::unique_ptr<Block> second(first->after);
    first->size_bytes += second->size_bytes;
    first->after = second->after;
    if (first->after != nullptr) first->after->before = first;
  };
  if (block->after != nullptr && block->after->is_available) {
    available_.erase(block->after);
    absorb_next(block);
  }
  if (block->before != nullptr && block->before->is_available) {
    block = block->before;
    available_.erase(block);
    absorb_next(block);
  }
  block->is_available = true;
  available_.insert(block);
}

void CachingAllocator::collect_held() {
  for (auto entry = held_.begin(); entry != held_.end();) {
    auto& waiting = entry->second;
    for (; !waiting.empty() && (closed_ || waiting.front().first->poll()); waiting.pop_front()) {
      const auto& [event, block] = waiting.front();
      if (Observer* const observer = backend_->observer())
        observer->observe_reuse(block->bytes(), *event);
      if (--block->pending_events == 0) make_available(block);
    }
    entry = waiting.empty() ? held_.erase(entry) : std::next(entry);
  }
}

CachingAllocator::Segments CachingAllocator::take_idle_segments() {
  collect_held();
  Segments segments;
  for (auto entry = available_.begin(); entry != available_.end();) {
    if ((*entry)->before != nullptr || (*entry)->after != nullptr) {
      ++entry;
      continue;
    }
    const std::unique_ptr<Block> block(*entry);
    entry = available_.erase(entry);
    count(kReserved, *block, -block->size_bytes);
    segments.push_back(std::move(block->segment));
  }
  return segments;
}

void CachingAllocator::empty_cache() {
  // Waiting holds no lock, because the work that is waited for may free tensors.
  std::unique_lock lock(mutex_);
  std::vector<std::shared_ptr<NativeEvent>> events;
  events.reserve(held_.size());
  for (const auto& [stream, waiting] : held_) {
    if (!waiting.back().first->is_captured()) events.push_back(waiting.back().first);
  }
  lock.unlock();
  for (const std::shared_ptr<NativeEvent>& event : events) event->synchronize();
  lock.lock();
  const Segments segments = take_idle_segments();
  lock.unlock();
  if (!segments.empty() && upholds(Safeguard::kSyncBeforeRelease)) {
    backend_->synchronize(device_.index);
  }
}

void CachingAllocator::close() {
  Segments released;  // after the lock
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  released = take_idle_segments();
}

void CachingAllocator::count(Measure measure, const Block& block, int64_t change_bytes) {
  for (const int pool : {0, block.is_small ? 1 : 2}) {
    Counter& counter = counters_[measure][pool];
    counter.current += change_bytes;
    counter.peak = std::max(counter.peak, counter.current);
    (change_bytes > 0 ? counter.allocated : counter.freed) += std::abs(change_bytes);
  }
}

std::map<std::string, int64_t> CachingAllocator::stats() {
  constexpr std::array kMeasures = {"allocated", "reserved", "active", "requested"};
  constexpr std::array kPools = {"all", "small_pool", "large_pool"};
  const std::scoped_lock lock(mutex_);
  std::map<std::string, int64_t> all = {{"num_alloc_retries", num_retries_},
                                        {"num_ooms", num_ooms_}};
  for (size_t measure = 0; measure < kMeasures.size(); ++measure) {
    for (size_t pool = 0; pool < kPools.size(); ++pool) {
      const Counter& counter = counters_[measure][pool];
      const std::string prefix = fmt::format("{}_bytes.{}.", kMeasures[measure], kPools[pool]);
      all.insert({{prefix + "current", counter.current},
                  {prefix + "peak", counter.peak},
                  {prefix + "allocated", counter.allocated},
                  {prefix + "freed", counter.freed}});
    }
  }
  return all;
}

void CachingAllocator::reset_peaks() {
  const std::scoped_lock lock(mutex_);
  for (auto& pools : counters_) {
    for (Counter& counter : pools) counter.peak = counter.current;
  }
}

void CachingAllocator::reset_totals() {
  const std::scoped_lock lock(mutex_);
  num_retries_ = num_ooms_ = 0;
  for (auto& pools : counters_) {
    for (Counter& counter : pools) counter.allocated = counter.freed = 0;
  }
}

}  // namespace restride::runtime
