#include "distributed/transport/shm/shared_heap.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <mutex>

#include "core/check.h"
#include "core/system/fork.h"
#include "core/system/host.h"
#include "core/system/pages.h"

namespace restride::distributed {
namespace {

/// Far more than blocks of all sizes can take together.
constexpr int64_t kStretchBytes = int64_t{1} << 52;

int64_t stretch_of(int member) { return (member + 1) * kStretchBytes; }

/// The room that an allocation gets in the file. A few sizes keep the gaps reusable.
int64_t room_for(int64_t size_bytes) {
  return static_cast<int64_t>(
      std::bit_ceil(static_cast<uint64_t>(std::max(size_bytes, kHugePage))));
}

}  // namespace

struct SharedHeap::Blocks {
  struct Block {
    int64_t offset_bytes;
    int64_t size_bytes;
  };

  int64_t take_room(int64_t size_bytes) {
    const std::scoped_lock lock(mutex);
    auto gap = gaps.extract(room_for(size_bytes));
    return gap ? gap.mapped() : end_bytes.fetch_add(room_for(size_bytes));
  }

  void release(std::byte* data, Block block) {
    // A forked child shares the pages, which are its parent's to drop.
    if (!fork.has_forked()) {
      madvise(data, block.size_bytes, MADV_REMOVE);
      const std::scoped_lock lock(mutex);
      live.erase(data);
      gaps.emplace(room_for(block.size_bytes), block.offset_bytes);
    }
    munmap(data, block.size_bytes);
  }

  ForkDetector fork;
  std::atomic<int64_t> end_bytes = 0;
  std::mutex mutex;
  std::map<const std::byte*, Block, std::greater<>> live;
  std::multimap<int64_t, int64_t> gaps;  // by their room, the offsets
};

SharedHeap::SharedHeap(const Segment& segment, int own)
    : segment_(segment),
      own_(own),
      blocks_(std::make_shared<Blocks>()),
      windows_(segment.sizes().members) {}

SharedHeap::~SharedHeap() {
  for (const std::span<std::byte> window : windows_) {
    if (!window.empty()) munmap(window.data(), window.size());
  }
}

std::shared_ptr<runtime::Storage> SharedHeap::allocate(int64_t size_bytes) {
  // The kernel would not refuse the pages, but kill a process to find them.
  if (const int64_t most = read_host_resources().memory_bytes; size_bytes > most)
    fail<MemoryError>("cannot share {} bytes; this host has {}", size_bytes, most);
  const Blocks::Block block{blocks_->take_room(size_bytes), std::max<int64_t>(size_bytes, 1)};
  const int file = segment_.file().get();
  const int64_t place = stretch_of(own_) + block.offset_bytes;
  const auto refuse = [&] {
    fail<MemoryError>("cannot share {} bytes: {}", size_bytes,
                      std::generic_category().message(errno));
  };
  void* const mapped =
      mmap(nullptr, block.size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, place);
  if (mapped == MAP_FAILED) refuse();
  auto* const data = static_cast<std::byte*>(mapped);
  const std::shared_ptr<void> owner(
      data, [blocks = blocks_, block](std::byte* own) { blocks->release(own, block); });
  while (fallocate(file, 0, place, block.size_bytes) != 0) {
    if (errno != EINTR) refuse();
  }
  const std::scoped_lock lock(blocks_->mutex);
  blocks_->live.emplace(data, block);
  return std::make_shared<runtime::Storage>(
      runtime::Storage{.data = data, .size_bytes = size_bytes, .owner = owner});
}

bool SharedHeap::is_used() const { return blocks_->end_bytes.load(std::memory_order_relaxed) > 0; }

std::optional<int64_t> SharedHeap::offset_of(const std::byte* address, int64_t size_bytes) const {
  const std::scoped_lock lock(blocks_->mutex);
  const auto found = blocks_->live.lower_bound(address);
  if (found == blocks_->live.end()) return std::nullopt;
  const int64_t within = std::bit_cast<int64_t>(address) - std::bit_cast<int64_t>(found->first);
  if (within + size_bytes > found->second.size_bytes) return std::nullopt;
  return found->second.offset_bytes + within;
}

std::byte* SharedHeap::map(int member, int64_t offset_bytes, int64_t size_bytes) {
  std::span<std::byte>& window = windows_[member];
  if (offset_bytes + size_bytes > std::ssize(window)) {
    const auto wanted = static_cast<size_t>(room_for(offset_bytes + size_bytes));
    void* const data = window.empty()
                           ? mmap(nullptr, wanted, PROT_READ, MAP_SHARED, segment_.file().get(),
                                  stretch_of(member))
                           : mremap(window.data(), window.size(), wanted, MREMAP_MAYMOVE);
    if (data == MAP_FAILED) cannot("map another rank's shared tensors");
    madvise(data, wanted, MADV_DONTDUMP);
    window = {static_cast<std::byte*>(data), wanted};
  }
  return window.data() + offset_bytes;
}

}  // namespace restride::distributed
