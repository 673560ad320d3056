#include "distributed/transport/tags.h"

#include <deque>
#include <mutex>

#include "core/system/fork_safe_mutex.h"
#include "core/system/process_wide.h"

namespace restride::distributed {
namespace {

constexpr int64_t kLastPortableTag = 32767;

struct TagPool {
  ForkSafeMutex mutex;
  int64_t next = 2;
  std::deque<int64_t> returned;
};

TagPool& tag_pool() {
  return process_wide([] { return TagPool(); });
}

}  // namespace

TagPair::TagPair() {
  TagPool& pool = tag_pool();
  const std::scoped_lock lock(pool.mutex);
  if (pool.next < kLastPortableTag || pool.returned.empty()) {
    first_ = pool.next;
    pool.next += 2;
    return;
  }
  first_ = pool.returned.front();
  pool.returned.pop_front();
}

TagPair::~TagPair() {
  if (is_retired_) return;
  const std::scoped_lock lock(tag_pool().mutex);
  tag_pool().returned.push_back(first_);
}

}  // namespace restride::distributed
