#pragma once

// PyTorch gives Python no way to keep a storage's memory from being freed, so these reach into the
// C++ object behind a torch.UntypedStorage. They need the GIL; their results do not.

#include "binding/runtime/python.h"

namespace restride::python {

/// While the result lives, a host storage's present memory is not freed, even if `resize_` or
/// `share_memory_` gives the storage other memory. Shared memory, which PyTorch knows by its
/// deleter, gets `forbid_resize` instead.
std::shared_ptr<void> keep_host_memory(nb::handle storage);

/// While the result lives, `resize_` raises an error. This is all that a GPU's storage allows: its
/// allocator would ignore `record_stream` on memory with another deleter.
std::shared_ptr<void> forbid_resize(nb::handle storage);

}  // namespace restride::python
