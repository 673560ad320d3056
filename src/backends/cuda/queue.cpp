#include "backends/cuda/queue.h"

#include <algorithm>

#include "core/check.h"
#include "plan/move/vector_width.h"

namespace restride::cuda {
namespace {

/// Below this, a copy engine's start costs more than its copy.
constexpr int64_t kLeastEngineBytes = 256 * kKiB;

constexpr int64_t kLeastEngineRowBytes = 256;
constexpr int64_t kMostPitch = (int64_t{1} << 31) - 1;

bool is_pitched(const plan::Move& move, const plan::Operand& operand) {
  const int64_t row_bytes = move.shape.back() * itemsize(operand.dtype);
  const int64_t pitch = operand.strides_bytes[0];
  return plan::inner_access(move.shape, operand) == plan::InnerAccess::kConsecutive &&
         (move.shape.size() == 1 || (move.shape.size() == 2 && row_bytes >= kLeastEngineRowBytes &&
                                     row_bytes <= pitch && pitch <= kMostPitch));
}

/// Copy engines leave the multiprocessors free, so they take the long rows that cross the bus.
bool suits_copy_engine(const runtime::Launch& launch) {
  const plan::Plan& plan = launch.compiled->plan;
  const auto is_on_host = [&](const plan::Operand& o) {
    return launch.tensors[o.buffer]->device() == Device();
  };
  return plan.bytes_written() >= (std::ssize(plan.moves()) - 1) * kLeastEngineBytes &&
         std::ranges::all_of(plan.moves(), [&](const plan::Move& move) {
           return move.is_plain_copy() && is_on_host(move.dst) != is_on_host(move.sources[0]) &&
                  is_pitched(move, move.dst) && is_pitched(move, move.sources[0]);
         });
}

}  // namespace

Handle CudaQueue::stream() const {
  const std::scoped_lock lock(mutex_);
  if (!stream_) {
    const OnGpu on(site_.gpu);
    const Driver& driver = site_.gpu.driver();
    Handle stream = nullptr;
    driver.check(driver.create_stream(&stream, kNonBlockingStream, priority_), "create a stream");
    stream_ = stream;
  }
  return *stream_;
}

void CudaQueue::launch(const runtime::Launch& launch) {
  const OnGpu on(site_.gpu);
  if (!suits_copy_engine(launch)) {
    static_cast<const CudaProgram&>(*launch.compiled->program)
        .launch(site_, stream(), launch.addresses);
    return;
  }
  const Driver& driver = site_.gpu.driver();
  const auto side = [&](const plan::Operand& o) {
    return PitchedCopy::Side{.address = launch.addresses[o.buffer] + o.offset_bytes,
                             .pitch = static_cast<size_t>(o.strides_bytes[0])};
  };
  for (const plan::Move& move : launch.compiled->plan.moves()) {
    const PitchedCopy copy{side(move.sources[0]), side(move.dst),
                           static_cast<size_t>(move.shape.back() * itemsize(move.dst.dtype)),
                           static_cast<size_t>(move.shape[0])};
    driver.check(move.shape.size() == 1
                     ? driver.copy(copy.to.address, copy.from.address, copy.row_bytes, stream())
                     : driver.copy_pitched(&copy, stream()),
                 "start a copy");
  }
}

void CudaQueue::prepare(const runtime::Launch& launch) {
  const OnGpu on(site_.gpu);
  static_cast<const CudaProgram&>(*launch.compiled->program).load(site_, launch.addresses);
}

void CudaQueue::call(StreamFunction function, const LaunchOptions& options) {
  const OnGpu on(site_.gpu);
  const Driver& driver = site_.gpu.driver();
  auto call =
      std::make_unique<gpu::HostCall>(gpu::HostCall{std::move(function), options, failures_});
  driver.check(driver.launch_host(stream(), gpu::HostCall::run, call.get()), "enqueue a function");
  static_cast<void>(call.release());  // NOLINT(bugprone-unused-return-value)
}

void CudaQueue::run(const tasks::Task& task, const LaunchOptions& /*accesses*/) {
  // A program that only waits through another library would otherwise never hear of them.
  if (tasks_.has_findings() && !is_capturing()) tasks_.report();
  const OnGpu on(site_.gpu);
  tasks_.launch(task, stream());
}

std::shared_ptr<runtime::NativeEvent> CudaQueue::record(bool timed) {
  const OnGpu on(site_.gpu);
  return std::make_shared<CudaEvent>(site_.gpu, stream(), timed);
}

void CudaQueue::wait(const runtime::NativeEvent& event) {
  const OnGpu on(site_.gpu);
  const Driver& driver = site_.gpu.driver();
  driver.check(driver.wait_event(stream(), static_cast<const CudaEvent&>(event).native(), 0),
               "wait for an event");
}

bool CudaQueue::is_capturing() const {
  const OnGpu on(site_.gpu);
  return capturing_graph(site_.gpu.driver(), stream()) != nullptr;
}

}  // namespace restride::cuda
