#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "restride/runtime/device.h"

namespace restride {

/// The memory behind tensors. It is released with `owner`.
struct Storage {
  std::byte* data = nullptr;
  int64_t size_bytes = 0;
  Device device;
  bool read_only = false;
  std::shared_ptr<void> owner{};
};

}  // namespace restride
