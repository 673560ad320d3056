#pragma once

// Devices. Each thread has its own current device of every type. A function that takes an optional
// device uses the accelerator's current one without it; the accelerator is the running simulation,
// or else CUDA if there is a GPU, or else the CPU. An absent backend throws DeviceError, and an
// index out of range IndexError.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "restride/core/export.h"

namespace restride {

enum class DeviceType : uint8_t { kCpu, kSim, kCuda, kXpu };

struct Device {
  /// The index of a device that is named by its type alone: the calling thread's current one.
  static constexpr int kCurrent = -1;

  DeviceType type = DeviceType::kCpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

/// "cpu", a type such as "sim", or a type and an index such as "sim:1". It need not exist.
RESTRIDE_API Device parse_device(std::string_view name);
RESTRIDE_API std::string to_string(Device device);
RESTRIDE_API std::string_view to_string(DeviceType type);

/// 0 if the backend is absent.
RESTRIDE_API int device_count(std::optional<DeviceType> type = std::nullopt);
RESTRIDE_API int current_device(std::optional<DeviceType> type = std::nullopt);
RESTRIDE_API void set_device(Device device);

/// Makes a device current while it lives. With none, it changes nothing.
class RESTRIDE_API DeviceGuard {
 public:
  explicit DeviceGuard(std::optional<Device> device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  Device previous_;
  uint64_t runtime_id_ = 0;
};

/// Waits for every stream of one device. Throws the error of any work that has failed meanwhile.
RESTRIDE_API void synchronize(std::optional<Device> device = std::nullopt);

/// Whether work on `device` can use the memory of `peer`. False for a device and itself.
RESTRIDE_API bool can_device_access_peer(Device device, Device peer);

struct DeviceProperties {
  std::string name;
  std::string vendor;
  std::string version;
  std::string driver_version;
  int64_t total_memory = 0;
  bool has_fp16 = true;
  /// Without it, float64 and complex128 can be copied and filled, but not cast or reduced.
  bool has_fp64 = true;
  bool has_atomic64 = true;
  bool has_bfloat16_conversions = true;

  friend bool operator==(const DeviceProperties&, const DeviceProperties&) = default;
};

RESTRIDE_API DeviceProperties get_device_properties(std::optional<Device> device = std::nullopt);

/// For the accelerator's current device; false if the CPU is all there is.
RESTRIDE_API bool is_bf16_supported(bool including_emulation = true);

}  // namespace restride
