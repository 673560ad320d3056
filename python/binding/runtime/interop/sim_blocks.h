#pragma once

// Other libraries know simulated memory by its address alone, and the checker by its Storage. This
// finds the one from the other. Thread-safe.

#include <memory>
#include <string_view>

#include "restride/runtime/tensor.h"

namespace restride::python {

/// Keeps the memory alive and listed, until the result is released.
std::shared_ptr<void> list_block(std::shared_ptr<runtime::Storage> storage);

/// The one that holds that byte, or null.
std::shared_ptr<runtime::Storage> find_block(const void* address);

/// `data` is the first element. Throws ValueError unless a listed block holds all of them.
Tensor view_of_block(std::string_view op, const void* data, const Layout& layout, DType dtype,
                     int device);

}  // namespace restride::python
