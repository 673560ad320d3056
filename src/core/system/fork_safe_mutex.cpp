#include "core/system/fork_safe_mutex.h"

#include <pthread.h>

#include <vector>

#include "core/system/process_wide.h"

namespace restride {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<ForkSafeMutex*> members;
};

Registry& registry() {
  return process_wide([] { return Registry(); });
}

void lock_all() {
  registry().mutex.lock();
  for (ForkSafeMutex* member : registry().members) member->lock();
}

void unlock_all() {
  for (ForkSafeMutex* member : registry().members) member->unlock();
  registry().mutex.unlock();
}

[[gnu::constructor]] void hold_across_forks() { pthread_atfork(lock_all, unlock_all, unlock_all); }

}  // namespace

ForkSafeMutex::ForkSafeMutex() {
  const std::scoped_lock lock(registry().mutex);
  registry().members.push_back(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::scoped_lock lock(registry().mutex);
  std::erase(registry().members, this);
}

}  // namespace restride
