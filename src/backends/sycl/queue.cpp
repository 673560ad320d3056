#include "backends/sycl/queue.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "backends/sycl/program.h"
#include "core/system/fork.h"
#include "plan/move/vector_width.h"
#include "tasks/messages.h"
#include "tasks/task.h"

namespace restride::xpu {
namespace {

constexpr int64_t kLeastTableBytes = 16 * kKiB;
/// A program that only waits through another library would otherwise never hear of bad data.
constexpr int kMostTasksUnchecked = 64;

class SyclEvent final : public runtime::NativeEvent {
 public:
  explicit SyclEvent(std::shared_ptr<Marker> marker) : marker_(std::move(marker)) {}
  ~SyclEvent() override {
    // A forked child has none of SYCL's threads, and may have its locks taken.
    if (fork_.has_forked())
      static_cast<void>(new (std::nothrow) std::shared_ptr(std::move(marker_)));
  }
  SyclEvent(const SyclEvent&) = delete;
  SyclEvent& operator=(const SyclEvent&) = delete;

  const Marker& marker() const { return *marker_; }

  bool query() override {
    return attempt("finish the device's work", [&] { return marker_->has_passed(); });
  }
  bool poll() override {
    try {
      return query();
    } catch (const DeviceError&) {
      return true;  // the device is lost, and runs nothing more
    }
  }
  void synchronize() override {
    attempt("finish the device's work", [&] { marker_->wait(); });
  }
  double milliseconds_to(const runtime::NativeEvent& end) const override {
    return attempt("time the events", [&] {
      const uint64_t later = static_cast<const SyclEvent&>(end).marker().nanoseconds();
      return static_cast<double>(static_cast<int64_t>(later - marker_->nanoseconds())) / 1e6;
    });
  }

 private:
  std::shared_ptr<Marker> marker_;
  ForkDetector fork_;
};

/// The queue's own copy leaves the compute units free, and needs no kernel compiled.
bool is_one_run(const plan::Plan& plan) {
  const plan::Move& move = plan.moves().front();
  return plan.moves().size() == 1 && move.is_plain_copy() && move.shape.size() == 1 &&
         plan::inner_access(move.shape, move.dst) == plan::InnerAccess::kConsecutive &&
         plan::inner_access(move.shape, move.sources[0]) == plan::InnerAccess::kConsecutive;
}

}  // namespace

SyclQueue::SyclQueue(QueueHome home, const runtime::QueueSpec& spec,
                     std::unique_ptr<NativeQueue> outside)
    : home_(home), spec_(spec), native_(std::move(outside)) {}

SyclQueue::~SyclQueue() {
  for (std::byte* const memory : owned_) home_.platform.free(memory);
}

NativeQueue& SyclQueue::native() const {
  if (!native_)
    native_ = attempt("create a queue",
                      [&] { return home_.platform.make_queue(home_.root, spec_.priority); });
  return *native_;
}

uintptr_t SyclQueue::handle() const {
  const std::scoped_lock lock(mutex_);
  return native().handle();
}

std::byte* SyclQueue::allocate(int64_t size_bytes) {
  void* const memory =
      attempt("allocate a table", [&] { return home_.platform.allocate(home_.root, size_bytes); });
  if (memory == nullptr)
    fail<MemoryError>("cannot allocate a table of {} bytes: out of memory", size_bytes);
  return owned_.emplace_back(static_cast<std::byte*>(memory));
}

void SyclQueue::upload(std::byte* to, const void* from, int64_t size_bytes) {
  const std::shared_ptr<runtime::Storage> staged = home_.pinned.allocate(size_bytes);
  std::memcpy(staged->data, from, size_bytes);
  attempt("upload a table", [&] {
    while (!uploads_.empty() && uploads_.front().first->has_passed()) uploads_.pop_front();
    uploads_.emplace_back(native().copy(to, staged->data, size_bytes), staged);
  });
}

void SyclQueue::launch(const runtime::Launch& launch) {
  const plan::Plan& plan = launch.compiled->plan;
  if (plan.moves().empty()) return;
  if (is_one_run(plan)) {
    const auto start = [&](const plan::Operand& o) {
      return launch.addresses[o.buffer] + o.offset_bytes;
    };
    const plan::Move& move = plan.moves().front();
    const std::scoped_lock lock(mutex_);
    attempt("start a copy",
            [&] { native().copy(start(move.dst), start(move.sources[0]), plan.bytes_written()); });
    return;
  }
  const auto& program = static_cast<const SyclProgram&>(*launch.compiled->program);
  const auto prepared = program.prepare(launch.addresses);
  const gpu::LaunchTable& launch_table = prepared->fixed.launch_table;
  std::vector<int64_t> words(launch_table.table.size());
  launch_table.bind(launch.addresses, words.data());
  const std::scoped_lock lock(mutex_);
  if (words != table_words_) {
    table_words_.clear();
    if (launch_table.table_bytes() > table_capacity_) {
      const int64_t capacity = std::max(2 * launch_table.table_bytes(), kLeastTableBytes);
      table_ = allocate(capacity);
      table_capacity_ = capacity;
    }
    upload(table_, words.data(), launch_table.table_bytes());
    table_words_ = std::move(words);
  }
  attempt("launch a kernel", [&] {
    native().move({prepared->fixed.kernel, table_, launch_table.blocks, launch_table.shared_bytes});
  });
}

void SyclQueue::call(StreamFunction function, const LaunchOptions& options) {
  auto call =
      std::make_unique<gpu::HostCall>(gpu::HostCall{std::move(function), options, home_.failures});
  const std::scoped_lock lock(mutex_);
  attempt("enqueue a function",
          [&] { native().call([pointer = call.get()] { gpu::HostCall::run(pointer); }); });
  static_cast<void>(call.release());  // NOLINT(bugprone-unused-return-value)
}

void SyclQueue::run(const tasks::Task& task, const LaunchOptions& /*accesses*/) {
  report_findings();
  const std::scoped_lock lock(mutex_);
  if (findings_ == nullptr) {
    const tasks::Findings none;
    findings_on_host_ = home_.pinned.allocate(sizeof(none));
    std::byte* const memory = allocate(sizeof(none));
    upload(memory, &none, sizeof(none));
    findings_ = memory;
  }
  tasks::Task own = task;
  if (own.findings == nullptr) own.findings = reinterpret_cast<tasks::Findings*>(findings_);
  attempt("launch a kernel", [&] { native().run(own); });
  if (++tasks_since_copy_ >= kMostTasksUnchecked) fetch_findings();
}

void SyclQueue::fetch_findings() {
  if (std::exchange(tasks_since_copy_, 0) == 0) return;
  findings_copied_ = attempt("start a copy", [&] {
    return native().copy(findings_on_host_->data, findings_, sizeof(tasks::Findings));
  });
}

void SyclQueue::report_findings() {
  const std::scoped_lock lock(mutex_);
  if (!findings_copied_ ||
      !attempt("finish the device's work", [&] { return findings_copied_->has_passed(); }))
    return;
  findings_copied_.reset();
  tasks::Findings found;
  std::memcpy(static_cast<void*>(&found), findings_on_host_->data, sizeof(found));
  // Each is cleared by itself, so that a later task's error outlives the report of a warning.
  const tasks::Finding none;
  if (found.warning.count > 0) {
    upload(findings_ + offsetof(tasks::Findings, warning), &none, sizeof(none));
    tasks::log_warning(found.warning);
  }
  if (found.error.count == 0) return;
  upload(findings_ + offsetof(tasks::Findings, error), &none, sizeof(none));
  tasks::fail_late(found.error, to_string(Device{DeviceType::kXpu, spec_.device}));
}

std::shared_ptr<runtime::NativeEvent> SyclQueue::record(bool timed) {
  const std::scoped_lock lock(mutex_);
  fetch_findings();
  return std::make_shared<SyclEvent>(
      attempt("record an event", [&] { return native().mark(timed); }));
}

void SyclQueue::wait(const runtime::NativeEvent& event) {
  const std::scoped_lock lock(mutex_);
  attempt("wait for an event",
          [&] { native().wait_for(static_cast<const SyclEvent&>(event).marker()); });
}

void SyclQueue::finish() {
  std::unique_lock lock(mutex_);
  if (!native_) return;
  fetch_findings();
  lock.unlock();
  attempt("finish the device's work", [&] { native_->finish(); });
}

}  // namespace restride::xpu
