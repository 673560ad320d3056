#pragma once

// Memory straight from the kernel.

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"

namespace restride {

inline constexpr int64_t kHugePage = 2 * kMiB;

/// Anonymous memory that starts on a huge page's boundary, or null. `size_bytes` is whole pages,
/// and `protection` is mmap's. Release it with munmap.
std::byte* map_aligned(int64_t size_bytes, int protection);

}  // namespace restride
