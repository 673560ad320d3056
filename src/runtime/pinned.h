#pragma once

#include <memory>

#include "runtime/storage.h"

namespace restride {

/// Host memory that the executor lets devices use after a call has returned. No backend of this
/// build needs its pages locked, so they are not. It belongs to the process, not to a backend.
std::shared_ptr<Storage> allocate_pinned(int64_t size_bytes);
/// The same for the executor's own use.
std::shared_ptr<Storage> allocate_staging(int64_t size_bytes);

/// Also true of pinned memory that has come back through another library.
bool is_pinned(const Storage& storage);

}  // namespace restride
