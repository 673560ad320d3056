#include "backends/sim/device_memory.h"

#include <atomic>
#include <cstring>

#include "core/arithmetic.h"
#include "runtime/device/thread_pool.h"

namespace restride::sim {

void poison(std::span<std::byte> bytes) {
  // Filling all of a huge block would cost as much as the move that is about to overwrite it.
  constexpr size_t kLargestWhole = 32 * kMiB;
  constexpr size_t kSpacingBytes = 64 * kKiB;
  constexpr size_t kLineBytes = 64;
  const size_t whole = bytes.size() <= kLargestWhole ? bytes.size() : kMiB;
  runtime::parallel_for(static_cast<int64_t>(whole), 64 * kKiB, [&](runtime::RangeSource& ranges) {
    for (Interval range; !(range = ranges.next()).empty();) {
      std::memset(&bytes[range.begin], 0xFF, range.size());
    }
  });
  for (size_t at = whole; at + kLineBytes <= bytes.size(); at += kSpacingBytes) {
    std::memset(&bytes[at], 0xFF, kLineBytes);
  }
}

Lease::Lease(std::shared_ptr<LeasesInUse> in_use, std::shared_ptr<void> memory,
             std::span<std::byte> block, int stream)
    : in_use_(std::move(in_use)), memory_(std::move(memory)), block_(block), stream_(stream) {
  static std::atomic<uint64_t> last_id{0};
  id_ = ++last_id;
}

Lease::~Lease() {
  if (!has_begun_) return;
  const std::scoped_lock lock(in_use_->mutex);
  if (!poisons_) return;
  in_use_->by_address.erase(block_.data());
  poison(block_);
}

void Lease::begin_use() {
  const std::scoped_lock lock(in_use_->mutex);
  if (has_begun_) return;
  has_begun_ = poisons_ = true;
  // Leases that share bytes overwrite each other by themselves, and none of them poisons.
  auto& others = in_use_->by_address;
  auto after = others.lower_bound(block_.data() + block_.size());
  while (after != others.begin()) {
    Lease& other = *std::prev(after)->second;
    if (other.block_.data() + other.block_.size() <= block_.data()) break;
    poisons_ = other.poisons_ = false;
    after = others.erase(std::prev(after));
  }
  if (poisons_) others.emplace_hint(after, block_.data(), this);
}

}  // namespace restride::sim
