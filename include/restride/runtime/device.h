#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "restride/core/export.h"

namespace restride {

enum class DeviceType : uint8_t { kCpu, kSim, kCuda, kXpu };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

/// "cpu", or a type and an index such as "cuda:1". Parsing does not check that it exists.
RESTRIDE_API Device parse_device(std::string_view name);
RESTRIDE_API std::string to_string(Device device);

}  // namespace restride
