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
