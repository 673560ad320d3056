#include "core/system/fork.h"

#include <pthread.h>

#include <atomic>

namespace restride {
namespace {

constinit std::atomic<uint64_t> forks{0};

[[gnu::constructor]] void count_forks() {
  pthread_atfork(nullptr, nullptr, [] { ++forks; });
}

}  // namespace

uint64_t ForkDetector::generation() { return forks.load(std::memory_order_relaxed); }

}  // namespace restride
