#include "restride/runtime/memory.h"

#include "core/check.h"
#include "runtime/device/runtime.h"

namespace restride {
namespace {

std::shared_ptr<runtime::CachingAllocator> allocator_of(std::string_view op,
                                                        std::optional<Device> device) {
  const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::of(device);
  RESTRIDE_CHECK(runtime->is_asynchronous(),
                 "{}: the device is cpu; only the other devices keep statistics", op);
  return runtime->allocator(device->index).shared_from_this();
}

}  // namespace

std::map<std::string, int64_t> memory_stats(std::optional<Device> device) {
  return allocator_of("memory_stats", device)->stats();
}

int64_t memory_allocated(std::optional<Device> device) {
  return allocator_of("memory_allocated", device)->stats().at("allocated_bytes.all.current");
}

int64_t max_memory_allocated(std::optional<Device> device) {
  return allocator_of("max_memory_allocated", device)->stats().at("allocated_bytes.all.peak");
}

int64_t memory_reserved(std::optional<Device> device) {
  return allocator_of("memory_reserved", device)->stats().at("reserved_bytes.all.current");
}

void reset_peak_memory_stats(std::optional<Device> device) {
  allocator_of("reset_peak_memory_stats", device)->reset_peaks();
}

void empty_cache() {
  for (const runtime::BackendEntry& entry : runtime::backend_table()) {
    const DeviceType type = entry.type;
    const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::find_started(type);
    if (!runtime || !runtime->is_asynchronous() || !runtime->is_usable()) continue;
    runtime->executor().release_finished();
    for (int device = 0; device < runtime->backend().device_count(); ++device) {
      runtime->allocator(device).empty_cache();
    }
    runtime->executor().release_finished();
    runtime->backend().empty_cache();
  }
  runtime::Runtime::cpu().backend().empty_cache();
}

}  // namespace restride
