#include "backends/sycl/module/queue.h"

#include <algorithm>
#include <mutex>
#include <optional>

#include "backends/sycl/module/kernels.h"

namespace restride::xpu {
namespace {

bool is_complete(const sycl::event& event) {
  return event.get_info<sycl::info::event::command_execution_status>() ==
         sycl::info::event_command_status::complete;
}

class Barrier final : public Marker {
 public:
  /// The first is the barrier. `reporter` passes errors to our handler; another library's queue is
  /// not asked for them, because SYCL's default handler ends the process.
  Barrier(std::vector<sycl::event> events, std::optional<sycl::queue> reporter)
      : events_(std::move(events)), reporter_(std::move(reporter)) {}

  const std::vector<sycl::event>& events() const { return events_; }

  bool has_passed() override {
    const bool passed = std::ranges::all_of(events_, is_complete);
    if (passed && reporter_) reporter_->throw_asynchronous();
    return passed;
  }
  void wait() override {
    for (sycl::event& event : events_) event.wait();
    if (reporter_) reporter_->throw_asynchronous();
  }
  uint64_t nanoseconds() const override {
    return events_.front().get_profiling_info<sycl::info::event_profiling::command_end>();
  }

 private:
  std::vector<sycl::event> events_;
  std::optional<sycl::queue> reporter_;
};

class InOrderQueue final : public NativeQueue {
 public:
  InOrderQueue(sycl::queue queue, uintptr_t outside)
      : queue_(std::move(queue)), outside_(outside) {}

  uintptr_t handle() const override {
    return outside_ != 0 ? outside_ : reinterpret_cast<uintptr_t>(&queue_);
  }

  std::shared_ptr<Marker> copy(void* to, const void* from, int64_t bytes) override {
    const std::scoped_lock lock(mutex_);
    last_copy_ = queue_.memcpy(to, from, bytes);
    return std::make_shared<Barrier>(std::vector{*last_copy_}, std::nullopt);
  }
  void move(const MoveLaunch& launch) override {
    if (launch.kernel.goes_by_lines) {
      launch_lines(queue_, launch);
    } else if (launch.kernel.plain_bytes > 0) {
      launch_copies(queue_, launch);
    } else {
      launch_interpreter(queue_, launch);
    }
  }
  void run(const tasks::Task& task) override { launch_task(queue_, task); }
  void call(std::function<void()> function) override {
    queue_.submit([&](sycl::handler& handler) { handler.host_task(std::move(function)); });
  }

  std::shared_ptr<Marker> mark(bool timed) override {
    const std::scoped_lock lock(mutex_);
    const std::optional reporter = outside_ == 0 ? std::optional(queue_) : std::nullopt;
    if (last_copy_ && is_complete(*last_copy_)) last_copy_.reset();
    // Even on an idle queue a barrier takes a while, in which a query would call it busy.
    if (!timed && !last_copy_ && queue_.ext_oneapi_empty())
      return std::make_shared<Barrier>(std::vector<sycl::event>(), reporter);
    std::vector events = {timed ? sycl::ext::oneapi::experimental::submit_profiling_tag(queue_)
                                : queue_.ext_oneapi_submit_barrier()};
    // A barrier has been reported to miss a copy to the host that came before it.
    if (last_copy_) events.push_back(*last_copy_);
    return std::make_shared<Barrier>(std::move(events), reporter);
  }
  /// A barrier with a list of events would block the host while a host task precedes them.
  void wait_for(const Marker& marker) override {
    const std::vector<sycl::event>& events = static_cast<const Barrier&>(marker).events();
    if (!events.empty()) queue_.single_task(events, [] {});
  }
  void finish() override { outside_ == 0 ? queue_.wait_and_throw() : queue_.wait(); }

 private:
  sycl::queue queue_;
  uintptr_t outside_;
  std::mutex mutex_;
  std::optional<sycl::event> last_copy_;
};

}  // namespace

std::unique_ptr<NativeQueue> adopt_queue(sycl::queue queue, uintptr_t outside) {
  return std::make_unique<InOrderQueue>(std::move(queue), outside);
}

}  // namespace restride::xpu
