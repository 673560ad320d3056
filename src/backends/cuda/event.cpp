#include "backends/cuda/event.h"

#include "core/check.h"

namespace restride::cuda {
namespace {

using Flag = std::shared_ptr<std::atomic<bool>>;

/// It is set when the graph and everything instantiated from it have been destroyed.
Flag watch(const Driver& driver, Handle graph) {
  constexpr std::string_view kAction = "tie memory to a CUDA graph";
  Flag is_gone = std::make_shared<std::atomic<bool>>(false);
  auto held = std::make_unique<Flag>(is_gone);
  const HostFunction destroy = [](void* pointer) {
    const std::unique_ptr<Flag> flag(static_cast<Flag*>(pointer));
    **flag = true;
  };
  Handle object = nullptr;
  driver.check(driver.create_user_object(&object, held.get(), destroy, 1, kNoDestructorSync),
               kAction);
  static_cast<void>(held.release());  // NOLINT(bugprone-unused-return-value)
  driver.check(driver.retain_user_object(graph, object, 1, kMoveReference), kAction);
  return is_gone;
}

}  // namespace

Handle capturing_graph(const Driver& driver, Handle stream) {
  int status = 0;
  Handle graph = nullptr;
  driver.check(driver.capture_info(stream, &status, nullptr, &graph, nullptr, nullptr),
               "use the stream");
  return status != 0 ? graph : nullptr;
}

CudaEvent::CudaEvent(Gpu& gpu, Handle stream, bool timed)
    : gpu_(gpu), timed_(timed), event_(gpu.take_event(timed)) {
  const Driver& driver = gpu.driver();
  try {
    if (Handle graph = capturing_graph(driver, stream)) graph_is_gone_ = watch(driver, graph);
    driver.check(driver.record_event(event_, stream), "record an event");
  } catch (...) {
    gpu.give_back_event(event_, timed);
    throw;
  }
}

CudaEvent::~CudaEvent() {
  if (!fork_.has_forked()) gpu_.give_back_event(event_, timed_);
}

void CudaEvent::refuse_if_captured() const {
  if (is_captured()) {
    fail<DeviceError>("the host cannot wait for work that is captured in a CUDA graph");
  }
}

bool CudaEvent::query() {
  refuse_if_captured();
  const OnGpu on(gpu_);
  const Status status = gpu_.driver().query_event(event_);
  if (status != kNotReady) gpu_.driver().check(status, "finish the GPU's work");
  return status == kSuccess;
}

bool CudaEvent::poll() {
  if (is_captured()) return *graph_is_gone_;
  try {
    return query();
  } catch (const std::exception&) {
    return true;  // the context is lost, and runs nothing more
  }
}

void CudaEvent::synchronize() {
  refuse_if_captured();
  const OnGpu on(gpu_);
  gpu_.driver().check(gpu_.driver().synchronize_event(event_), "finish the GPU's work");
}

double CudaEvent::milliseconds_to(const runtime::NativeEvent& end) const {
  const OnGpu on(gpu_);
  float milliseconds = 0;
  gpu_.driver().check(
      gpu_.driver().elapsed_time(&milliseconds, event_, static_cast<const CudaEvent&>(end).event_),
      "time the events");
  return milliseconds;
}

}  // namespace restride::cuda
