#pragma once

#include <atomic>

namespace restride {

/// A front end's check for Ctrl-C, which throws to end the wait. A thread that waits for a device
/// calls it several times a second, holding no lock.
inline std::atomic<void (*)()> interrupt_check{[] {}};

}  // namespace restride
