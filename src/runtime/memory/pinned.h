#pragma once

// Page-locked host memory, for transfers that do not block.

#include <memory>

#include "runtime/memory/storage.h"

namespace restride::runtime {

class Runtime;

/// Host memory that the executor lets devices use after a call has returned. Its pages are locked
/// if there are devices that need it.
std::shared_ptr<Storage> allocate_pinned(int64_t size_bytes);
/// The same for the executor's own use.
std::shared_ptr<Storage> allocate_staging(Runtime& runtime, int64_t size_bytes);

/// Also true of pinned memory that has come back through another library, or is its own.
bool is_pinned(const Storage& storage);

}  // namespace restride::runtime
