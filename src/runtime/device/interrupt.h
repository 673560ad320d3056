#pragma once

// Lets Ctrl-C end a wait, although the library knows nothing of Python.

#include <atomic>

namespace restride::runtime {

/// A front end's check for Ctrl-C, which throws to end the wait. A thread that waits for a device
/// calls it several times a second, holding no lock.
inline std::atomic<void (*)()> interrupt_check{[] {}};

}  // namespace restride::runtime
