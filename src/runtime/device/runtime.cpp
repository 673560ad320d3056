#include "runtime/device/runtime.h"

#include <algorithm>

#include "core/check.h"
#include "core/system/process_wide.h"

namespace restride::runtime {
namespace {

constexpr size_t kPoolSize = 32;

struct Registry {
  ForkSafeMutex mutex;
  std::array<std::shared_ptr<Runtime>, kMaxDeviceTypes> runtimes;
};

Registry& registry() {
  return process_wide([] { return Registry(); });
}

uint64_t next_runtime_id() {
  static std::atomic<uint64_t> last{0};
  return ++last;
}

/// Tries once, and gives the reason if that failed.
template <size_t kIndex>
const std::string& start_once() {
  return process_wide([]() -> std::string {
    const BackendEntry& entry = backend_table()[kIndex];
    if (entry.start == nullptr) return std::string(entry.how_to_start);
    try {
      std::make_shared<Runtime>(entry.type, entry.start())->install();
      return "";
    } catch (const DeviceError& error) {
      return error.what();
    }
  });
}

const std::string& start(DeviceType type) {
  static constexpr auto kStarters = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{start_once<kIndex>...};
  }(std::make_index_sequence<kMaxDeviceTypes>());
  return kStarters.at(static_cast<size_t>(type))();
}

}  // namespace

std::string why_absent(DeviceType type) { return start(type); }

std::shared_ptr<Runtime> find_observer() {
  const std::shared_ptr<Runtime> runtime = Runtime::find_started(DeviceType::kSim);
  return runtime && runtime->is_usable() ? runtime : nullptr;
}

struct Runtime::PerThread {
  uint64_t runtime_id = 0;
  int device = 0;
  std::vector<StreamState*> streams{};
};

Runtime::Runtime(DeviceType type, std::shared_ptr<Backend> backend)
    : type_(type), id_(next_runtime_id()), backend_(std::move(backend)), executor_(*this) {
  for (int device = 0; device < backend_->device_count(); ++device) {
    const QueueSpec spec{.device = device};
    defaults_.push_back(
        &streams_.emplace_back(StreamState{*this, spec, backend_->make_queue(spec)}));
    if (is_asynchronous()) {
      allocators_.push_back(
          std::make_shared<CachingAllocator>(backend_, Device{type, device}, id_));
    }
  }
}

Runtime& Runtime::cpu() {
  return *process_wide(
      [] { return std::make_shared<Runtime>(DeviceType::kCpu, backend_table()[0].start()); });
}

std::shared_ptr<Runtime> Runtime::find(DeviceType type) {
  std::shared_ptr<Runtime> runtime = find_started(type);
  if (runtime) return runtime;
  start(type);
  return find_started(type);
}

std::shared_ptr<Runtime> Runtime::find_started(DeviceType type) {
  if (type == DeviceType::kCpu) return cpu().shared_from_this();
  const std::scoped_lock lock(registry().mutex);
  return registry().runtimes.at(static_cast<size_t>(type));
}

std::shared_ptr<Runtime> Runtime::of(Device& device) {
  std::shared_ptr<Runtime> runtime = find(device.type);
  if (!runtime) {
    fail<DeviceError>("device {} is not available: {}", to_string(device), why_absent(device.type));
  }
  if (!runtime->is_usable()) runtime->checked("device " + to_string(device));
  if (device.index == Device::kCurrent) device.index = runtime->current_device();
  if (const int64_t count = std::ssize(runtime->defaults_);
      device.index < 0 || device.index >= count) {
    fail<IndexError>("device {} has an index out of range; {} devices are numbered [0, {})",
                     to_string(device), to_string(device.type), count);
  }
  return runtime;
}

std::shared_ptr<Runtime> Runtime::of(std::optional<Device>& device) {
  if (!device) device = {accelerator(), Device::kCurrent};
  return of(*device);
}

DeviceType Runtime::accelerator() {
  for (const BackendEntry& entry : backend_table()) {
    const DeviceType type = entry.type;
    if (type != DeviceType::kCpu && find(type)) return type;
  }
  return DeviceType::kCpu;
}

bool Runtime::install() {
  const std::scoped_lock lock(registry().mutex);
  std::shared_ptr<Runtime>& slot = registry().runtimes[static_cast<size_t>(type_)];
  if (slot) return false;
  slot = shared_from_this();
  ++num_installed;
  return true;
}

void Runtime::close() {
  if (closed_.exchange(true)) return;
  const std::shared_ptr<Runtime> self = shared_from_this();
  {
    const std::scoped_lock lock(registry().mutex);
    registry().runtimes[static_cast<size_t>(type_)].reset();
    --num_installed;
  }
  executor_.release_all();
  for (const std::shared_ptr<CachingAllocator>& allocator : allocators_) allocator->close();
}

bool Runtime::is_usable() const {
  return type_ == DeviceType::kCpu ||
         !(closed_.load(std::memory_order_relaxed) || fork_.has_forked());
}

Runtime& Runtime::checked(std::string_view op) {
  if (is_usable()) return *this;
  if (closed_) fail<DeviceError>("{}: the simulation that this belongs to has ended", op);
  fail<DeviceError>(
      "{}: cannot use {} devices in a forked subprocess of one that had started them; fork before "
      "their first use, or use the 'spawn' start method",
      op, to_string(type_));
}

void Runtime::check_owns(std::string_view op, const Storage& storage) const {
  if (storage.runtime_id != id_) {
    fail<DeviceError>("{}: a tensor on {} belongs to a simulation that has ended", op,
                      to_string(storage.device));
  }
}

std::shared_ptr<Storage> Runtime::allocate(int device, int64_t size_bytes) {
  if (!is_asynchronous()) return backend_->allocate(device, size_bytes);
  return allocator(device).allocate(size_bytes, current_stream(device)->queue);
}

void Runtime::after_wait() {
  executor_.release_finished();
  std::unique_lock lock(streams_mutex_);
  const std::vector<std::weak_ptr<FaultSource>> sources = fault_sources_;
  lock.unlock();
  for (const std::weak_ptr<FaultSource>& entry : sources) {
    if (const std::shared_ptr<FaultSource> source = entry.lock()) source->report();
  }
  backend_->report_failures();
}

void Runtime::add_fault_source(const std::shared_ptr<FaultSource>& source) {
  const std::scoped_lock lock(streams_mutex_);
  std::erase_if(fault_sources_, [](const auto& entry) { return entry.expired(); });
  fault_sources_.push_back(source);
}

Runtime::PerThread& Runtime::per_thread() {
  thread_local std::array<PerThread, kMaxDeviceTypes> by_type;
  PerThread& state = by_type[static_cast<size_t>(type_)];
  if (state.runtime_id != id_) state = {.runtime_id = id_, .streams = defaults_};
  return state;
}

int Runtime::current_device() {
  int& own = per_thread().device;
  const std::optional<int> hardware = backend_->thread_device();
  if (hardware && *hardware != backend_->hardware_device(own) &&
      *hardware < std::ssize(defaults_)) {
    own = *hardware;
  }
  return own;
}

void Runtime::set_current_device(int device) {
  backend_->set_thread_device(device, /*start=*/true);
  per_thread().device = device;
}

void Runtime::restore_current_device(int device) {
  if (is_usable()) backend_->set_thread_device(device, /*start=*/false);
  per_thread().device = device;
}

StreamState*& Runtime::current_stream(int device) { return per_thread().streams[device]; }

QueueSpec Runtime::next_spec(int device, int priority) const {
  return {device, priority, std::ranges::count_if(streams_, [&](const StreamState& stream) {
            return stream.spec.device == device;
          })};
}

StreamState& Runtime::pooled_stream(int device, int priority) {
  const std::scoped_lock lock(streams_mutex_);
  Pool& pool = pools_[{device, priority}];
  if (pool.streams.size() < kPoolSize) {
    const QueueSpec spec = next_spec(device, priority);
    pool.streams.push_back(
        &streams_.emplace_back(StreamState{*this, spec, backend_->make_queue(spec)}));
  }
  return *pool.streams[pool.handed_out++ % kPoolSize];
}

Stream Runtime::dedicated_stream(int device) {
  const std::scoped_lock lock(streams_mutex_);
  StreamState* stream = nullptr;
  if (const auto spare = spare_dedicated_.extract(device)) {
    stream = spare.mapped();
  } else {
    QueueSpec spec = next_spec(device, 0);
    spec.is_dedicated = true;
    stream = &streams_.emplace_back(StreamState{*this, spec, backend_->make_queue(spec)});
  }
  return Stream({stream, [self = shared_from_this()](StreamState* spare) {
                   const std::scoped_lock relock(self->streams_mutex_);
                   self->spare_dedicated_.emplace(spare->spec.device, spare);
                 }});
}

StreamState& Runtime::stream_with_id(int device, int64_t stream_id) {
  const std::scoped_lock lock(streams_mutex_);
  for (StreamState& stream : streams_) {
    if (stream.spec.device == device && stream.spec.stream_id == stream_id) return stream;
  }
  fail("{} has no stream with the id {}", to_string(Device{type_, device}), stream_id);
}

StreamState& Runtime::external_stream(int device, uintptr_t handle) {
  const std::scoped_lock lock(streams_mutex_);
  for (StreamState& stream : streams_) {
    if (stream.spec.device == device && stream.queue.handle() == handle) return stream;
  }
  const QueueSpec spec = next_spec(device, 0);
  Queue* const queue = backend_->wrap_queue(spec, handle);
  RESTRIDE_CHECK(queue != nullptr,
                 "get_stream_from_external: {:#x} is not the handle of a native stream of {}",
                 handle, to_string(Device{type_, device}));
  return streams_.emplace_back(StreamState{*this, spec, *queue});
}

Queue& Runtime::link_of(StreamState& stream, int link) {
  if (link == 0) return stream.queue;
  const std::scoped_lock lock(streams_mutex_);
  while (std::ssize(stream.links) < link) {
    QueueSpec spec = stream.spec;
    spec.link = static_cast<int>(stream.links.size()) + 1;
    stream.links.push_back(&backend_->make_queue(spec));
  }
  return *stream.links[link - 1];
}

}  // namespace restride::runtime
