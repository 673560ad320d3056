#include "backends/cuda/task_launcher.h"

#include <cstring>
#include <utility>

#include "core/arithmetic.h"
#include "core/check.h"
#include "restride/runtime/device.h"
#include "tasks/messages.h"
#include "tasks/task.h"

namespace restride::cuda {
namespace {

constexpr int kWarpThreads = 32;

bool is_described(tasks::Finding& finding) {
  return std::atomic_ref(finding.is_described).load(std::memory_order_acquire) != 0;
}

}  // namespace

tasks::Findings* TaskLauncher::findings() {
  const std::scoped_lock lock(mutex_);
  if (findings_ == nullptr) {
    const Driver& driver = gpu_.driver();
    void* memory = nullptr;
    driver.check(driver.allocate_host(&memory, sizeof(tasks::Findings), kPortableAndMapped),
                 "pin host memory");
    findings_ = new (memory) tasks::Findings;
  }
  return findings_;
}

void TaskLauncher::launch(const tasks::Task& task, Handle stream) {
  alignas(16) std::array<std::byte, kTaskArgumentBytes> argument{};
  Handle function = std::visit(
      [&]<class Work>(const Work& work) {
        const tasks::Launched<Work> launched{
            work, task.items, task.findings != nullptr ? task.findings : findings(), task.op};
        static_assert(sizeof(launched) <= kTaskArgumentBytes);
        std::memcpy(argument.data(), &launched, sizeof(launched));
        static const std::string kName = std::string("restride_") + Work::kName;
        return kernels_.function(gpu_, task_source(Work::kName, launched.form()), kName.c_str());
      },
      task.work);
  const int64_t blocks = ceil_div(task.items, tasks::kWarpsPerBlock);
  RESTRIDE_CHECK(blocks <= INT32_MAX, "{}: it needs {} blocks; the limit is 2^31", task.op, blocks);
  void* pointer = argument.data();
  const Driver& driver = gpu_.driver();
  driver.check(driver.launch(function, blocks, 1, 1, tasks::kWarpsPerBlock * kWarpThreads, 1, 1, 0,
                             stream, &pointer, nullptr),
               "launch a kernel");
}

bool TaskLauncher::has_findings() const {
  tasks::Findings* const found = findings_;
  return found != nullptr && (is_described(found->error) || is_described(found->warning));
}

void TaskLauncher::report() {
  if (!has_findings()) return;
  const std::scoped_lock lock(mutex_);
  tasks::Findings& found = *findings_;
  if (is_described(found.warning)) tasks::log_warning(std::exchange(found.warning, {}));
  if (!is_described(found.error)) return;
  // A kernel that went on counting would undo the reset, and so hide all later errors.
  const OnGpu on(gpu_);
  gpu_.driver().check(gpu_.driver().synchronize_context(), "finish the GPU's work");
  tasks::fail_late(std::exchange(found.error, {}),
                   to_string(Device{DeviceType::kCuda, gpu_.ordinal()}));
}

}  // namespace restride::cuda
