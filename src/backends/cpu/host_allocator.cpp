#include "backends/cpu/host_allocator.h"

#include <sys/mman.h>

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/system/pages.h"

namespace restride::cpu {
namespace {

constexpr int64_t kAlignment = 64;
/// malloc reuses smaller blocks well by itself.
constexpr int64_t kSmallestMapped = 128 * kKiB;

struct HeapStorage : runtime::Storage {
  std::unique_ptr<std::byte[]> block;  // NOLINT(*-c-arrays)
};

int64_t block_size(int64_t size_bytes) {
  return round_up(size_bytes, size_bytes >= 2 * kHugePage ? kHugePage : 64 * kKiB);
}

std::byte* map_block(int64_t size_bytes) {
  std::byte* data = map_aligned(size_bytes, PROT_READ | PROT_WRITE);
  // Only a hint, so failure does not matter.
  if (data != nullptr && size_bytes >= kHugePage) madvise(data, size_bytes, MADV_HUGEPAGE);
  return data;
}

}  // namespace

HostPages HostPages::pageable() { return {kSmallestMapped, map_block, munmap}; }

struct HostAllocator::MappedStorage : runtime::Storage {
  std::shared_ptr<HostAllocator> allocator;
  Block block;

  MappedStorage(std::shared_ptr<HostAllocator> from, int64_t wanted_bytes)
      : allocator(std::move(from)), block(allocator->take(block_size(wanted_bytes))) {
    kind = Kind::kPlain;
    data = block.data;
    size_bytes = wanted_bytes;
  }
  ~MappedStorage() { allocator->give_back(block); }
  MappedStorage(const MappedStorage&) = delete;
  MappedStorage& operator=(const MappedStorage&) = delete;
};

std::shared_ptr<runtime::Storage> HostAllocator::allocate(int64_t size_bytes) {
  if (size_bytes >= pages_.least_bytes) {
    return std::make_shared<MappedStorage>(shared_from_this(), size_bytes);
  }
  // Aligning by hand is several times faster than aligned_alloc.
  auto storage = std::make_shared<HeapStorage>();
  // NOLINTNEXTLINE(*-c-arrays)
  storage->block = std::make_unique_for_overwrite<std::byte[]>(size_bytes + kAlignment - 1);
  storage->data =
      storage->block.get() + -reinterpret_cast<uintptr_t>(storage->block.get()) % kAlignment;
  storage->size_bytes = size_bytes;
  storage->kind = runtime::Storage::Kind::kPlain;
  return storage;
}

HostAllocator::Block HostAllocator::take(int64_t size_bytes) {
  {
    const std::scoped_lock lock(mutex_);
    auto fit = by_size_.lower_bound(size_bytes);
    if (fit != by_size_.end() && fit->first - size_bytes <= size_bytes / 8) {
      fit = std::prev(by_size_.upper_bound(fit->first));  // the newest may still be in the cache
      const Block block = *fit->second;
      by_age_.erase(fit->second);
      by_size_.erase(fit);
      cached_bytes_ -= block.size_bytes;
      return block;
    }
  }
  std::byte* data = pages_.map(size_bytes);
  if (data == nullptr) {
    empty_cache();
    data = pages_.map(size_bytes);
  }
  if (data == nullptr) fail<MemoryError>("cannot allocate {} bytes of host memory", size_bytes);
  return {data, size_bytes};
}

void HostAllocator::give_back(Block block) {
  if (block.size_bytes > max_cached_bytes_) {
    pages_.unmap(block.data, block.size_bytes);
    return;
  }
  {
    const std::scoped_lock lock(mutex_);
    by_size_.emplace(block.size_bytes, by_age_.insert(by_age_.end(), block));
    cached_bytes_ += block.size_bytes;
  }
  shrink_to(max_cached_bytes_);
}

void HostAllocator::shrink_to(int64_t size_bytes) {
  std::list<Block> evicted;
  {
    const std::scoped_lock lock(mutex_);
    while (cached_bytes_ > size_bytes) {
      // Equal keys keep their order, so the oldest block is the first of its size.
      by_size_.erase(by_size_.lower_bound(by_age_.front().size_bytes));
      cached_bytes_ -= by_age_.front().size_bytes;
      evicted.splice(evicted.end(), by_age_, by_age_.begin());
    }
  }
  for (const Block& block : evicted) pages_.unmap(block.data, block.size_bytes);
}

int64_t HostAllocator::cached_bytes() {
  const std::scoped_lock lock(mutex_);
  return cached_bytes_;
}

}  // namespace restride::cpu
