#pragma once

// A SYCL queue, ours or another library's, as the runtime's Queue.

#include <deque>
#include <mutex>

#include "backends/cpu/host_allocator.h"
#include "backends/gpu/host_call.h"
#include "backends/sycl/platform.h"
#include "core/check.h"
#include "core/text.h"
#include "runtime/device/backend.h"
#include "tasks/findings.h"

namespace restride::xpu {

/// Turns what the module throws into a DeviceError: "cannot `action`: ...".
template <class Work>
auto attempt(std::string_view action, const Work& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    fail<DeviceError>("cannot {}: {}", action, escape(error.what()));
  }
}

/// What a queue needs of its backend, which outlives it.
struct QueueHome {
  Platform& platform;
  cpu::HostAllocator& pinned;
  gpu::Failures& failures;
  int root;
};

class SyclQueue final : public runtime::Queue {
 public:
  SyclQueue(QueueHome home, const runtime::QueueSpec& spec, std::unique_ptr<NativeQueue> outside);
  ~SyclQueue() override;
  SyclQueue(const SyclQueue&) = delete;
  SyclQueue& operator=(const SyclQueue&) = delete;

  void launch(const runtime::Launch& launch) override;
  void call(StreamFunction function, const LaunchOptions& options) override;
  void run(const tasks::Task& task, const LaunchOptions& accesses) override;
  std::shared_ptr<runtime::NativeEvent> record(bool timed) override;
  void wait(const runtime::NativeEvent& event) override;
  uintptr_t handle() const override;

  int root() const { return home_.root; }
  /// Waits for all its work.
  void finish();
  /// Logs what finished tasks have repaired, and throws what they found wrong as a DeviceError.
  void report_findings();

 private:
  // These need the lock.
  NativeQueue& native() const;
  std::byte* allocate(int64_t size_bytes);
  void upload(std::byte* to, const void* from, int64_t size_bytes);
  void fetch_findings();

  QueueHome home_;
  runtime::QueueSpec spec_;
  mutable std::mutex mutex_;
  /// Ours is made when it is first needed.
  mutable std::unique_ptr<NativeQueue> native_;
  /// Device memory. An outgrown table may still be in use, so it stays.
  std::vector<std::byte*> owned_;
  /// The queue is in order, so one table serves all its launches.
  std::byte* table_ = nullptr;
  int64_t table_capacity_ = 0;
  std::vector<int64_t> table_words_;
  std::deque<std::pair<std::shared_ptr<Marker>, std::shared_ptr<runtime::Storage>>> uploads_;
  /// Not every device can count atomically in the host's memory, so a copy precedes each marker.
  std::byte* findings_ = nullptr;
  std::shared_ptr<runtime::Storage> findings_on_host_;
  std::shared_ptr<Marker> findings_copied_;
  int tasks_since_copy_ = 0;
};

}  // namespace restride::xpu
