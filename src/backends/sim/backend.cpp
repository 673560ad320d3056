#include "backends/sim/backend.h"

#include <algorithm>
#include <utility>

#include "backends/sim/actions.h"
#include "core/check.h"
#include "core/system/host.h"
#include "runtime/device/runtime.h"
#include "runtime/device/wiring.h"

namespace restride::sim {
namespace {

void throw_if_failed(const std::optional<std::string>& error) {
  if (error) throw DeviceError(*error);
}

int64_t bytes_on_host(const Tensor& tensor) {
  return tensor.storage()->kind == runtime::Storage::Kind::kStreamOrdered ? 0 : tensor.nbytes();
}

}  // namespace

class SimBackend::SimEvent final : public runtime::NativeEvent {
 public:
  /// Under the lock.
  SimEvent(SimBackend& backend, SimQueue& queue);

  bool query() override;
  bool poll() override {
    const Scheduler::Lock lock = backend_.scheduler_->lock();
    // When checking, reuse of memory must not depend on what happens to have run.
    return point.is_reached() && (backend_.scheduler_->is_settled(count_) || host_knows());
  }
  bool has_passed() override {
    const Scheduler::Lock lock = backend_.scheduler_->lock();
    return point.is_reached();
  }
  void synchronize() override {
    throw_if_failed(backend_.wait_for(std::array<const SimEvent*, 1>{this}));
  }
  double milliseconds_to(const runtime::NativeEvent& end) const override {
    return std::chrono::duration<double, std::milli>(*static_cast<const SimEvent&>(end).time -
                                                     *time)
        .count();
  }

  Point point;
  Clock clock;
  std::shared_ptr<Time> time;

 private:
  bool host_knows() const {
    return backend_.options_.check ? backend_.checker_.host_knows(clock) : point.is_reached();
  }

  SimBackend& backend_;
  SimQueue& queue_;
  int64_t count_;
};

class SimBackend::SimQueue final : public runtime::Queue {
 public:
  SimQueue(SimBackend& backend, int on_device, Timeline& own_timeline)
      : device(on_device), timeline(own_timeline), backend_(backend) {}

  void launch(const runtime::Launch& launch) override {
    int64_t host_bytes = 0;
    for (const runtime::BufferUse use : launch.compiled->uses) {
      host_bytes += bytes_on_host(*launch.tensors[use.buffer]);
    }
    backend_.enqueue(*this, launch.op, make_move_action(launch),
                     backend_.options_.check ? accesses_of(launch) : std::vector<Access>(),
                     host_bytes);
  }

  void call(StreamFunction function, const LaunchOptions& options) override {
    int64_t host_bytes = 0;
    for (const Tensor& tensor : options.reads) host_bytes += bytes_on_host(tensor);
    for (const Tensor& tensor : options.writes) host_bytes += bytes_on_host(tensor);
    backend_.enqueue(*this, options.name, make_function_action(std::move(function), options),
                     accesses_of(options), host_bytes);
  }

  void wait_for_peers(std::string_view op, std::function<void()> wait) override {
    backend_.enqueue(*this, op, make_peer_wait_action(std::move(wait)), {}, 0);
  }

  void run(const tasks::Task& task, const LaunchOptions& accesses) override {
    backend_.enqueue(*this, accesses.name, make_task_action(task, accesses),
                     backend_.options_.check ? accesses_of(accesses) : std::vector<Access>(), 0);
  }

  /// Without timing it never waits or throws, because freeing a tensor calls it.
  std::shared_ptr<runtime::NativeEvent> record(bool timed) override {
    Scheduler::Lock lock = timed ? backend_.enter("record") : backend_.scheduler_->lock();
    std::shared_ptr<Time> time;
    if (timed) {
      time = std::make_shared<Time>();
      backend_.scheduler_->make_room(lock);
      backend_.scheduler_->push(timeline, {.action = make_timestamp_action(time)});
    }
    auto event = std::make_shared<SimEvent>(backend_, *this);
    event->time = std::move(time);
    return event;
  }

  void wait(const runtime::NativeEvent& event) override {
    const auto& awaited = static_cast<const SimEvent&>(event);
    Scheduler::Lock lock = backend_.enter("wait");
    if (awaited.point.timeline == &timeline) return;
    backend_.scheduler_->make_room(lock);
    backend_.scheduler_->push(timeline, {.awaited = awaited.point});
    backend_.checker_.wait(timeline.number, awaited.clock);
  }

  int device;
  Timeline& timeline;
  int64_t queried_position = 0;
  bool is_counted = false;

 private:
  SimBackend& backend_;
};

SimBackend::SimEvent::SimEvent(SimBackend& backend, SimQueue& queue)
    : point(queue.timeline.end()),
      clock(backend.options_.check ? backend.checker_.clock_of(queue.timeline.number) : Clock()),
      backend_(backend),
      queue_(queue),
      count_(backend.scheduler_->count()) {}

bool SimBackend::SimEvent::query() {
  {
    Scheduler::Lock lock = backend_.enter("query");
    // The first answer is no, so that a program which asks once and hopes is always caught.
    if (!host_knows() && queue_.queried_position < point.position) {
      queue_.queried_position = point.position;
      return false;
    }
    if (!backend_.scheduler_->approach(lock, point)) return false;
  }
  synchronize();
  return true;
}

SimBackend::SimBackend(const SimulateOptions& options)
    : options_(options),
      free_bytes_(options.devices, options.total_memory),
      free_host_bytes_(read_host_resources().memory_bytes) {
  Scheduler::Listener listener;
  if (!options.trace.empty()) {
    trace_ = std::make_unique<Trace>(options.trace);
    listener = std::bind_front(&Trace::add_task, trace_.get());
  }
  checker_.reports().on_report = [this](const std::string& key, const std::string& text) {
    if (trace_) trace_->add_race(text);
    if (log_) log_->add(CheckLog::Finding::kRace, key, text);
  };
  // A day is as good as for ever, and cannot overflow a clock.
  const std::chrono::duration<double> max_delay(std::clamp(options.max_delay, 1e-4, 86400.0));
  scheduler_ = std::make_shared<Scheduler>(
      options.seed, std::chrono::duration_cast<std::chrono::nanoseconds>(max_delay), listener);
}

SimBackend::~SimBackend() { stop(); }

std::string SimBackend::describe() const {
  return fmt::format("{} devices, peer access {}, seed {}, {}", options_.devices,
                     to_string(options_.peer_access), options_.seed,
                     options_.check ? "checked" : "unchecked");
}

DeviceProperties SimBackend::properties(int /*device*/) const {
  return {.name = "Simulated device",
          .vendor = "restride",
          .version = RESTRIDE_VERSION,
          .driver_version = RESTRIDE_VERSION,
          .total_memory = options_.total_memory,
          .has_fp16 = options_.has_fp16,
          .has_fp64 = options_.has_fp64,
          .has_atomic64 = options_.has_atomic64,
          .has_bfloat16_conversions = options_.has_bfloat16_conversions};
}

bool SimBackend::can_access_peer(int device, int peer) const {
  return runtime::are_wired(options_.peer_access, options_.devices, device, peer);
}

std::shared_ptr<runtime::Storage> SimBackend::allocate(int device, int64_t size_bytes) {
  {
    const Scheduler::Lock lock = scheduler_->lock();
    if (size_bytes > std::min(free_bytes_[device], free_host_bytes_)) {
      fail<MemoryError>("sim:{} cannot allocate {} bytes", device, size_bytes);
    }
    free_bytes_[device] -= size_bytes;
    free_host_bytes_ -= size_bytes;
  }
  std::shared_ptr<runtime::Storage> segment(
      new runtime::Storage{.size_bytes = size_bytes,
                           .device = {DeviceType::kSim, device},
                           .kind = runtime::Storage::Kind::kPlain},
      [this](const runtime::Storage* storage) {
        release(*std::unique_ptr<const runtime::Storage>(storage));
      });
  const std::shared_ptr<runtime::Storage> memory = runtime::Runtime::cpu().allocate(0, size_bytes);
  segment->data = memory->data;
  segment->owner = memory;
  poison({memory->data, static_cast<size_t>(size_bytes)});
  return segment;
}

void SimBackend::release(const runtime::Storage& segment) {
  const Scheduler::Lock lock = scheduler_->lock();
  free_bytes_[segment.device.index] += segment.size_bytes;
  free_host_bytes_ += segment.size_bytes;
  if (!options_.check || scheduler_->is_stopped() || segment.data == nullptr) return;
  const Access unmapping =
      Access::over({segment.data, static_cast<size_t>(segment.size_bytes)}, segment.device);
  checker_.host_access({"empty_cache", runtime::CallScope::current()}, {&unmapping, 1});
  checker_.forget(unmapping, nullptr);
}

std::unique_ptr<const runtime::Program> SimBackend::compile(const plan::Plan& plan) {
  return runtime::Runtime::cpu().backend().compile(plan);
}

runtime::Queue& SimBackend::make_queue(const runtime::QueueSpec& spec) {
  std::string name = spec.stream_id == 0
                         ? fmt::format("the default stream of sim:{}", spec.device)
                         : fmt::format("stream {} of sim:{}", spec.stream_id, spec.device);
  if (spec.is_dedicated) name += " (a group's own)";
  const Scheduler::Lock lock = scheduler_->lock();
  // Before the link's number: a user can act only on the stream that a link serves.
  checker_.add_stream({name, spec.is_dedicated});
  if (spec.link > 0) name += fmt::format(", link {}", spec.link);
  Timeline& timeline = scheduler_->add_timeline(std::move(name));
  if (trace_) trace_->add_timeline(timeline, spec.device);
  return *queues_.emplace_back(std::make_unique<SimQueue>(*this, spec.device, timeline));
}

Scheduler::Lock SimBackend::enter(std::string_view op) {
  if (Scheduler::is_inside_function()) {
    fail<DeviceError>("{}: a function that runs on a stream may not use a device", op);
  }
  Scheduler::Lock lock = scheduler_->lock();
  if (scheduler_->is_stopped()) fail<DeviceError>("{}: the simulation has ended", op);
  return lock;
}

void SimBackend::enqueue(SimQueue& queue, std::string_view op, std::unique_ptr<Action> action,
                         std::vector<Access> accesses, int64_t host_bytes, bool is_counted) {
  std::shared_ptr<const Operation> operation;
  if (options_.check || !options_.trace.empty() || action->may_block()) {
    operation = std::make_shared<const Operation>(Operation::current(op));
  }
  Scheduler::Lock lock = enter(op);
  scheduler_->make_room(lock);
  if (options_.check) {
    if (is_counted && !accesses.empty()) count_operation(queue);
    check_devices(queue, *operation, accesses);
    checker_.launch(queue.timeline.number, operation, std::move(accesses));
  }
  scheduler_->push(queue.timeline, {std::move(action), std::move(operation)}, host_bytes);
}

void SimBackend::count_operation(SimQueue& queue) {
  if (!log_) return;
  ++log_->tally().operations;
  if (!std::exchange(queue.is_counted, true)) ++log_->tally().streams;
}

/// Reading a peer's memory is fine, as long as the work has something to do with its own device.
void SimBackend::check_devices(const SimQueue& queue, const Operation& operation,
                               std::span<const Access> accesses) {
  const StreamName* const stream = &checker_.name_of(queue.timeline.number);
  const Access* on_peer = nullptr;
  bool uses_own = false;
  for (const Access& access : accesses) {
    if (access.device == Device()) continue;
    if (access.device.index == queue.device) {
      uses_own = true;
    } else if (can_access_peer(queue.device, access.device.index)) {
      on_peer = &access;
    } else {
      checker_.reports().wrong_device({operation, access, stream}, false);
    }
  }
  if (on_peer != nullptr && !uses_own) {
    checker_.reports().wrong_device({operation, *on_peer, stream}, true);
  }
}

std::optional<std::string> SimBackend::wait_for(std::span<const SimEvent* const> events) {
  std::vector<Point> points;
  points.reserve(events.size());
  for (const SimEvent* event : events) points.push_back(event->point);
  UploadWatch::Storages borrowed;
  Scheduler::Lock lock = enter("synchronize");
  scheduler_->run_until(lock, points);
  for (const SimEvent* event : events) checker_.host_wait(event->clock, borrowed);
  return scheduler_->take_error();
}

std::optional<std::string> SimBackend::wait_for_queues(std::optional<int> device) {
  std::deque<SimEvent> ends;
  std::vector<const SimEvent*> events;
  {
    const Scheduler::Lock lock = scheduler_->lock();
    for (const std::unique_ptr<SimQueue>& queue : queues_) {
      if (!device || queue->device == device) events.push_back(&ends.emplace_back(*this, *queue));
    }
  }
  return wait_for(events);
}

void SimBackend::take_turn(runtime::Queue& queue, const LaunchOptions& accesses) {
  run_turn(static_cast<SimQueue&>(queue), accesses, /*is_counted=*/true);
}

void SimBackend::extend_turn(runtime::Queue& queue, const LaunchOptions& accesses) {
  run_turn(static_cast<SimQueue&>(queue), accesses, /*is_counted=*/false);
}

void SimBackend::run_turn(SimQueue& queue, const LaunchOptions& accesses, bool is_counted) {
  enqueue(queue, accesses.name, make_turn_action(accesses),
          options_.check ? accesses_of(accesses) : std::vector<Access>(), 0, is_counted);
  Scheduler::Lock lock = enter(accesses.name);
  scheduler_->run_until(lock, std::array{queue.timeline.end()});
}

bool SimBackend::is_untouched() {
  const Scheduler::Lock lock = scheduler_->lock();
  return scheduler_->count() == 0 &&
         std::ranges::count(free_bytes_, options_.total_memory) == options_.devices;
}

void SimBackend::synchronize(int device) { throw_if_failed(wait_for_queues(device)); }

std::optional<std::string> SimBackend::drain() { return wait_for_queues(std::nullopt); }

std::shared_ptr<void> SimBackend::lease(const runtime::Storage& segment, std::span<std::byte> block,
                                        runtime::Queue& stream) {
  return std::make_shared<Lease>(leases_, segment.owner, block,
                                 static_cast<SimQueue&>(stream).timeline.number);
}

bool SimBackend::is_in_use_elsewhere(std::span<std::byte> block, runtime::Queue& stream) {
  const Scheduler::Lock lock = scheduler_->lock();
  return checker_.would_race(static_cast<SimQueue&>(stream).timeline.number, Access::over(block));
}

void SimBackend::observe_reuse(std::span<std::byte> block, const runtime::NativeEvent& event) {
  if (!options_.check) return;
  const Scheduler::Lock lock = scheduler_->lock();
  checker_.forget(Access::over(block), &static_cast<const SimEvent&>(event).clock);
}

template <class Accesses>
void SimBackend::check_host(std::string_view op, const Accesses& accesses) {
  if (!options_.check || Scheduler::is_inside_function()) return;
  const std::vector<Access> boxes = accesses_of(accesses);
  const Scheduler::Lock lock = scheduler_->lock();
  checker_.host_access(Operation::current(op), boxes);
}

void SimBackend::observe_host(const runtime::Launch& launch) { check_host(launch.op, launch); }

void SimBackend::observe_host(const LaunchOptions& accesses) {
  check_host(accesses.name, accesses);
}

void SimBackend::observe_rank(int rank, int size) {
  const Scheduler::Lock lock = scheduler_->lock();
  if (!log_ || size <= log_->tally().group_size) return;
  log_->tally().rank = rank;
  log_->tally().group_size = size;
}

void SimBackend::observe_conflict(const std::string& report) {
  const Scheduler::Lock lock = scheduler_->lock();
  // The ranks that disagree may each put their own call's name in front.
  const std::string key = report.substr(report.find(':') + 1);
  if (log_) log_->add(CheckLog::Finding::kConflict, key, report);
}

std::optional<int64_t> SimBackend::progress() {
  const Scheduler::Lock lock = scheduler_->lock();
  return scheduler_->progress();
}

void SimBackend::keep_log(const std::filesystem::path& folder) {
  auto log = std::make_unique<CheckLog>(folder);
  const Scheduler::Lock lock = scheduler_->lock();
  log_ = std::move(log);
}

void SimBackend::stop() {
  Scheduler::Lock lock = scheduler_->lock();
  checker_.reports().on_report = nullptr;
  log_.reset();
  scheduler_->stop(lock);
}

void SimBackend::save_trace() {
  const Scheduler::Lock lock = scheduler_->lock();
  if (const std::unique_ptr<Trace> trace = std::move(trace_)) trace->finish();
}

Reports SimBackend::reports() {
  const Scheduler::Lock lock = scheduler_->lock();
  return checker_.reports();
}

Reports SimBackend::take_reports() {
  const Scheduler::Lock lock = scheduler_->lock();
  Reports fresh;
  fresh.on_report = checker_.reports().on_report;
  return std::exchange(checker_.reports(), fresh);
}

}  // namespace restride::sim
