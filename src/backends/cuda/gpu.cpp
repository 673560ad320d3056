#include "backends/cuda/gpu.h"

#include "core/check.h"

namespace restride::cuda {

Gpu::Gpu(const Driver& driver, int ordinal) : driver_(driver), ordinal_(ordinal) {
  constexpr std::string_view kAction = "describe a GPU";
  std::array<char, 256> name{};
  int major = 0;
  int minor = 0;
  driver.check(driver.device_name(name.data(), name.size() - 1, ordinal), kAction);
  driver.check(driver.device_attribute(&major, kMajorCapabilityAttribute, ordinal), kAction);
  driver.check(driver.device_attribute(&minor, kMinorCapabilityAttribute, ordinal), kAction);
  name_ = name.data();
  capability_ = 10 * major + minor;
}

Handle Gpu::context() {
  Handle context = context_.load();
  if (context != nullptr) return context;
  if (!is_supported()) {
    fail<DeviceError>("cuda:{} ({}) has compute capability {}.{}; restride needs 8.0 or later",
                      ordinal_, name_, capability_ / 10, capability_ % 10);
  }
  driver_.check(driver_.retain_context(&context, ordinal_), "start the GPU");
  context_ = context;  // threads that race get the same one
  return context;
}

Handle Gpu::context_if_active() const {
  Handle context = context_.load();
  unsigned flags = 0;
  int is_active = 0;
  if (context == nullptr && driver_.context_state(ordinal_, &flags, &is_active) == kSuccess &&
      is_active != 0) {
    driver_.retain_context(&context, ordinal_);
  }
  return context;
}

bool Gpu::is_open_to(int peer, const std::byte* data, int64_t size_bytes) {
  const OnGpu on(*this);
  constexpr std::array kAttributes = {kIpcCapableAttribute, kManagedAttribute, kPoolAttribute};
  unsigned is_plain = 0;
  unsigned is_managed = 0;
  Handle pool = nullptr;
  std::array<void*, 3> values = {&is_plain, &is_managed, static_cast<void*>(&pool)};
  if (driver_.pointer_attributes(3, kAttributes.data(), values.data(), data) != kSuccess)
    return false;
  // Peer access covers plain allocations. A pool, which cudaMallocAsync uses, and virtual memory,
  // which PyTorch's expandable segments use, each have a list of the GPUs that may use them.
  const MemoryLocation location{.id = peer};
  if (pool != nullptr) {
    unsigned access = 0;
    return driver_.pool_access(&access, pool, &location) == kSuccess && access == kReadWriteAccess;
  }
  const auto is_mapped = [&](const std::byte* address) {
    unsigned long long access = 0;
    return driver_.memory_access(&access, &location, address) == kSuccess &&
           access == kReadWriteAccess;
  };
  return is_plain != 0 || is_managed != 0 || (is_mapped(data) && is_mapped(data + size_bytes - 1));
}

Handle Gpu::take_event(bool timed) {
  Handle event = nullptr;
  const std::scoped_lock lock(events_mutex_);
  std::vector<Handle>& spare = events_[timed ? 1 : 0];
  if (spare.empty()) {
    driver_.check(driver_.create_event(&event, timed ? 0 : kUntimedEvent), "create an event");
  } else {
    event = spare.back();
    spare.pop_back();
  }
  return event;
}

void Gpu::give_back_event(Handle event, bool timed) {
  const std::scoped_lock lock(events_mutex_);
  events_[timed ? 1 : 0].push_back(event);
}

OnGpu::OnGpu(Gpu& gpu) : driver_(gpu.driver()), own_(gpu.context()) {
  driver_.get_context(&previous_);
  if (previous_ != own_) driver_.check(driver_.set_context(own_), "switch to the GPU");
  driver_.exchange_capture_mode(&capture_mode_);
}

OnGpu::~OnGpu() {
  driver_.exchange_capture_mode(&capture_mode_);
  if (previous_ != own_) driver_.set_context(previous_);
}

}  // namespace restride::cuda
