#pragma once

// The simulator's backend: it passes each call to the checker, and its work to the scheduler.

#include <deque>
#include <memory>
#include <optional>

#include "backends/sim/check/check_log.h"
#include "backends/sim/check/checker.h"
#include "backends/sim/scheduler.h"
#include "backends/sim/trace.h"
#include "restride/runtime/simulate.h"
#include "runtime/device/observer.h"

namespace restride::sim {

/// Devices whose memory is the host's and whose kernels are the CPU's. The scheduler's lock guards
/// all of its state.
class SimBackend final : public runtime::Backend, public runtime::Observer {
 public:
  /// The options are valid.
  explicit SimBackend(const SimulateOptions& options);
  ~SimBackend() override;
  SimBackend(const SimBackend&) = delete;
  SimBackend& operator=(const SimBackend&) = delete;

  int device_count() const override { return static_cast<int>(options_.devices); }
  std::string describe() const override;
  DeviceProperties properties(int device) const override;
  bool has_fp64(int /*device*/) const override { return options_.has_fp64; }
  bool can_access_peer(int device, int peer) const override;

  std::shared_ptr<runtime::Storage> allocate(int device, int64_t size_bytes) override;
  std::unique_ptr<const runtime::Program> compile(const plan::Plan& plan) override;
  runtime::Queue& make_queue(const runtime::QueueSpec& spec) override;
  void synchronize(int device) override;

  runtime::Observer* observer() override { return this; }
  std::shared_ptr<void> lease(const runtime::Storage& segment, std::span<std::byte> block,
                              runtime::Queue& stream) override;
  bool is_in_use_elsewhere(std::span<std::byte> block, runtime::Queue& stream) override;
  void observe_reuse(std::span<std::byte> block, const runtime::NativeEvent& event) override;
  void observe_pinned(std::span<std::byte> bytes) override { poison(bytes); }
  void observe_host(const runtime::Launch& launch) override;
  void observe_host(const LaunchOptions& accesses) override;
  void observe_rank(int rank, int size) override;
  void observe_conflict(const std::string& report) override;
  std::optional<int64_t> progress() override;

  /// From now on, what is checked and found is also written there. Throws OSError.
  void keep_log(const std::filesystem::path& folder);

  /// For a kernel that the caller is about to run on its own thread, as the queue's next work. It
  /// is checked as such, and all that comes before it has run on return. That is no
  /// synchronization: the checker does not count it as a wait of the host.
  void take_turn(runtime::Queue& queue, const LaunchOptions& accesses);
  /// The same for memory that the kernel has turned out to write, which is no further operation.
  void extend_turn(runtime::Queue& queue, const LaunchOptions& accesses);
  /// Whether nothing has been allocated or enqueued so far, so that there are no threads either.
  bool is_untouched();

  /// Runs all that is left. Returns the error that no synchronization has thrown.
  std::optional<std::string> drain();
  /// Nothing runs after this.
  void stop();
  /// After `stop`. Throws OSError.
  void save_trace();

  Reports reports();
  /// The same, and it starts afresh: a race that happens again is reported again.
  Reports take_reports();

 private:
  class SimQueue;
  class SimEvent;

  Scheduler::Lock enter(std::string_view op);
  void enqueue(SimQueue& queue, std::string_view op, std::unique_ptr<Action> action,
               std::vector<Access> accesses, int64_t host_bytes, bool is_counted = true);
  void run_turn(SimQueue& queue, const LaunchOptions& accesses, bool is_counted);
  void count_operation(SimQueue& queue);
  void check_devices(const SimQueue& queue, const Operation& operation,
                     std::span<const Access> accesses);
  template <class Accesses>
  void check_host(std::string_view op, const Accesses& accesses);
  std::optional<std::string> wait_for(std::span<const SimEvent* const> events);
  std::optional<std::string> wait_for_queues(std::optional<int> device);
  void release(const runtime::Storage& segment);

  SimulateOptions options_;
  std::unique_ptr<Trace> trace_;
  std::unique_ptr<CheckLog> log_;
  std::shared_ptr<Scheduler> scheduler_;
  Checker checker_;
  std::vector<std::unique_ptr<SimQueue>> queues_;
  std::shared_ptr<LeasesInUse> leases_ = std::make_shared<LeasesInUse>();
  std::vector<int64_t> free_bytes_;  // by device
  int64_t free_host_bytes_;
};

}  // namespace restride::sim
