#include "restride/runtime/device.h"

#include <algorithm>
#include <array>
#include <limits>

#include "core/check.h"
#include "core/text.h"
#include "runtime/device/runtime.h"

namespace restride {

Device parse_device(std::string_view name) {
  const std::vector<std::string_view> fields = split(name, ':');
  const auto found =
      std::ranges::find(runtime::backend_table(), fields[0], &runtime::BackendEntry::name);
  const std::optional<int64_t> index = fields.size() == 1 ? 0 : parse_int(fields[1]);
  RESTRIDE_CHECK(found != runtime::backend_table().end() && fields.size() <= 2 && index,
                 "device {} is not cpu, sim:N, cuda:N or xpu:N", quote(name));
  const auto type = found->type;
  if (*index < 0 || *index > std::numeric_limits<int>::max()) {
    fail<IndexError>("device {} has an index out of range; {} devices are numbered [0, {})", name,
                     found->name, device_count(type));
  }
  const bool is_current = fields.size() == 1 && type != DeviceType::kCpu;
  return {type, is_current ? Device::kCurrent : static_cast<int>(*index)};
}

std::string_view to_string(DeviceType type) {
  return runtime::backend_table()[static_cast<size_t>(type)].name;
}

std::string to_string(Device device) {
  if (device == Device() || device.index == Device::kCurrent) {
    return std::string(to_string(device.type));
  }
  return fmt::format("{}:{}", to_string(device.type), device.index);
}

int device_count(std::optional<DeviceType> type) {
  const std::shared_ptr<runtime::Runtime> runtime =
      runtime::Runtime::find(type ? *type : runtime::Runtime::accelerator());
  return runtime ? runtime->backend().device_count() : 0;
}

int current_device(std::optional<DeviceType> type) {
  Device device{type ? *type : runtime::Runtime::accelerator(), Device::kCurrent};
  runtime::Runtime::of(device);
  return device.index;
}

void set_device(Device device) {
  const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::of(device);
  runtime->set_current_device(device.index);
}

DeviceGuard::DeviceGuard(std::optional<Device> device) {
  if (!device) return;
  const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::of(device);
  previous_ = {device->type, runtime->current_device()};
  runtime->set_current_device(device->index);
  runtime_id_ = runtime->id();
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor found the same runtime.
DeviceGuard::~DeviceGuard() {
  if (runtime_id_ == 0) return;
  const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::find_started(previous_.type);
  if (runtime && runtime->id() == runtime_id_) runtime->restore_current_device(previous_.index);
}

void synchronize(std::optional<Device> device) {
  const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::of(device);
  try {
    runtime->backend().synchronize(device->index);
    runtime->after_wait();
  } catch (...) {
    rethrow_naming("synchronize");
  }
}

bool can_device_access_peer(Device device, Device peer) {
  const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::of(device);
  runtime::Runtime::of(peer);
  return device.type == peer.type && device.index != peer.index &&
         runtime->backend().can_access_peer(device.index, peer.index);
}

DeviceProperties get_device_properties(std::optional<Device> device) {
  const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::of(device);
  return runtime->backend().properties(device->index);
}

bool is_bf16_supported(bool including_emulation) {
  if (runtime::Runtime::accelerator() == DeviceType::kCpu) return false;
  return including_emulation || get_device_properties().has_bfloat16_conversions;
}

}  // namespace restride
