#pragma once

// The one way to keep a global.

#include <atomic>
#include <memory>

namespace restride {

/// What `make` returned on the first call from this place. It is never destroyed, because other
/// threads may still be working when the process exits.
///
/// A function's own static would do, but a child forked while another thread initializes one waits
/// for that thread for ever. Here threads that race each make their own, and all but one discard
/// it.
template <class Make>
auto& process_wide(const Make& make) {
  using T = decltype(make());
  static constinit std::atomic<T*> slot{nullptr};
  T* present = slot.load(std::memory_order_acquire);
  if (present != nullptr) [[likely]]
    return *present;
  std::unique_ptr<T> made(new T(make()));
  return slot.compare_exchange_strong(present, made.get()) ? *made.release() : *present;
}

}  // namespace restride
