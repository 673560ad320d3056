#pragma once

// Lets Ctrl-C or a deadlock end a wait, although the runtime knows neither Python nor groups.

#include <atomic>

namespace restride::runtime {

/// Each throws to end the wait. A front end sets the first, for Ctrl-C.
inline std::atomic<void (*)()> interrupt_check{[] {}};
inline std::atomic<void (*)()> deadlock_check{[] {}};

/// A thread that waits calls it several times a second, holding no lock.
inline void check_while_waiting() {
  interrupt_check.load()();
  deadlock_check.load()();
}

}  // namespace restride::runtime
