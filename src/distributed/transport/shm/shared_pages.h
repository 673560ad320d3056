#pragma once

// Host memory without a name, which another process maps from its descriptor.

#include <cstdint>
#include <memory>

#include "core/system/descriptor.h"
#include "runtime/memory/storage.h"

namespace restride::distributed {

/// Zeros.
Descriptor create_shared_pages(int64_t size_bytes);
/// Refuses a file that is shorter.
std::shared_ptr<runtime::Storage> map_shared_pages(const Descriptor& file, int64_t size_bytes);

}  // namespace restride::distributed
