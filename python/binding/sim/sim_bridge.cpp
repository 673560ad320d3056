#include "binding/sim/sim_bridge.h"

#include <atomic>
#include <cstring>

#include "binding/runtime/interop/sim_blocks.h"
#include "binding/runtime/interop/torch/torch_storage.h"
#include "binding/runtime/python.h"
#include "core/arithmetic.h"
#include "core/numbers/dtype_traits.h"
#include "core/numbers/pointwise_traits.h"
#include "core/text.h"
#include "restride/ops/math.h"
#include "restride/runtime/memory.h"
#include "runtime/device/thread_pool.h"
#include "runtime/memory/pinned.h"

namespace restride::python {
namespace {

using shim::StreamId;
using shim::View;

std::atomic<uint64_t> started_runtime{0};

Device sim_device(int index) { return {DeviceType::kSim, index}; }

Stream stream_of(runtime::Runtime& runtime, StreamId stream) {
  return runtime.share(runtime.stream_with_id(stream.device, stream.id));
}

const Event& event_of(void* event) { return *static_cast<Event*>(event); }

/// Opaque elements become integers of their size.
DType dtype_of(const View& view) {
  if (view.dtype != shim::kOpaque) return static_cast<DType>(view.dtype);
  for (const DType dtype : {DType::kUInt8, DType::kUInt16, DType::kUInt32, DType::kUInt64}) {
    if (itemsize(dtype) == view.itemsize) return dtype;
  }
  fail("elements of {} bytes are not supported", view.itemsize);
}

/// Holding a storage does not keep the program from resizing it.
std::shared_ptr<void> keep_memory_of(const std::shared_ptr<void>& storage) {
  if (!storage) return nullptr;
  const AcquireGil acquired;
  const nb::object theirs =
      loaded_module("torch")
          .attr("UntypedStorage")
          .attr("_new_with_weak_ptr")(reinterpret_cast<uintptr_t>(storage.get()));
  return std::make_shared<std::array<std::shared_ptr<void>, 2>>(
      std::array{storage, keep_host_memory(theirs)});
}

Tensor tensor_of(std::string_view op, const View& view) {
  RESTRIDE_CHECK(std::ssize(view.shape) <= kMaxDims, "{}: a tensor has too many dimensions", op);
  if (view.device == shim::kHost) {
    return Tensor::wrap(view.data, Dims(view.shape), dtype_of(view),
                        {.strides = Dims(view.strides), .owner = keep_memory_of(view.owner)});
  }
  return view_of_block(op, view.data, Layout(Dims(view.shape), Dims(view.strides)), dtype_of(view),
                       view.device);
}

/// With more dimensions than restride has, all from its first element to its last counts.
Tensor touched_by(std::string_view op, const View& view) {
  if (std::ssize(view.shape) <= kMaxDims) return tensor_of(op, view);
  int64_t span = std::ranges::count(view.shape, 0) == 0 ? 1 : 0;
  for (size_t d = 0; d < view.shape.size() && span > 0; ++d) {
    span += (view.shape[d] - 1) * view.strides[d];
  }
  const int64_t stride = 1;
  View flat = view;
  flat.shape = {&span, 1};
  flat.strides = {&stride, 1};
  return tensor_of(op, flat);
}

LaunchOptions options_of(const shim::Accesses& accesses) {
  LaunchOptions options{.name = std::string(accesses.op)};
  options.reads.reserve(accesses.reads.size());
  for (const View& view : accesses.reads) options.reads.push_back(touched_by(accesses.op, view));
  for (const View& view : accesses.writes) options.writes.push_back(touched_by(accesses.op, view));
  return options;
}

void check_usable(runtime::Runtime& runtime, int device, const LaunchOptions& options) {
  for (const std::vector<Tensor>* tensors : {&options.reads, &options.writes}) {
    for (const Tensor& tensor : *tensors) {
      runtime.check_owns(options.name, *tensor.storage());
      if (real_dtype(tensor.dtype()) == DType::kFloat64 && !runtime.backend().has_fp64(device)) {
        fail<DeviceError>("{}: sim:{} has no fp64; it only copies float64 and complex128",
                          options.name, device);
      }
    }
  }
}

Scalar scalar_of(const shim::Number& number) {
  using Kind = shim::Number::Kind;
  if (number.kind == Kind::kComplex) return std::complex(number.real, number.imaginary);
  return number.kind == Kind::kReal ? Scalar(number.real) : Scalar(number.integer);
}

Argument argument_of(std::string_view op, const shim::Term& term) {
  if (term.tensor != nullptr) return tensor_of(op, *term.tensor);
  if (term.number.kind == shim::Number::Kind::kBool) return term.number.integer != 0;
  return scalar_of(term.number);
}

Pointwise pointwise_named(std::string_view name) {
  for (int i = 0; i < kNumPointwise; ++i) {
    if (to_string(static_cast<Pointwise>(i)) == name) return static_cast<Pointwise>(i);
  }
  fail("{} is not a pointwise op of restride", quote(name));
}

runtime::CallSite users_line() {
  const AcquireGil acquired;
  return calling_line();
}

class SimBridge final : public shim::Bridge {
 public:
  int device_count() noexcept override {
    const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::find(DeviceType::kSim);
    return runtime ? runtime->backend().device_count() : 0;
  }
  bool is_started() noexcept override { return is_started_for_torch() && runtime::find_observer(); }
  int current_device() override {
    return ask([](runtime::Runtime& runtime) { return runtime.current_device(); });
  }
  void set_device(int device) override {
    ask([&](runtime::Runtime& runtime) { runtime.set_current_device(checked(runtime, device)); });
  }
  void synchronize_device(int device) override {
    work([&](runtime::Runtime& runtime) { synchronize(sim_device(checked(runtime, device))); });
  }
  bool has_fp64() override {
    return ask([](runtime::Runtime& runtime) { return runtime.backend().has_fp64(0); });
  }

  StreamId current_stream(int device) override {
    return ask([&](runtime::Runtime& runtime) {
      return id_of(*runtime.current_stream(checked(runtime, device)));
    });
  }
  StreamId new_stream(int device, int priority) override {
    return ask([&](runtime::Runtime& runtime) {
      return id_of(*Stream(sim_device(checked(runtime, device)), priority).state());
    });
  }
  void set_current_stream(StreamId stream) override {
    ask([&](runtime::Runtime& runtime) {
      runtime::StreamState& state =
          runtime.stream_with_id(checked(runtime, stream.device), stream.id);
      runtime.current_stream(state.spec.device) = &state;
    });
  }
  uintptr_t native_handle(StreamId stream) override {
    return ask(
        [&](runtime::Runtime& runtime) { return stream_of(runtime, stream).native_handle(); });
  }
  bool query_stream(StreamId stream) override {
    return work([&](runtime::Runtime& runtime) { return stream_of(runtime, stream).query(); });
  }
  void synchronize_stream(StreamId stream) override {
    work([&](runtime::Runtime& runtime) { stream_of(runtime, stream).synchronize(); });
  }

  void* new_event(bool timed) override { return new Event(timed); }
  void delete_event(void* event) noexcept override { delete static_cast<Event*>(event); }
  void record(void* event, StreamId stream) override {
    work([&](runtime::Runtime& runtime) { event_of(event).record(stream_of(runtime, stream)); });
  }
  void wait(void* event, StreamId stream) override {
    work(
        [&](runtime::Runtime& runtime) { stream_of(runtime, stream).wait_event(event_of(event)); });
  }
  bool query_event(void* event) override {
    return work([&](runtime::Runtime&) { return event_of(event).query(); });
  }
  void synchronize_event(void* event) override {
    work([&](runtime::Runtime&) { event_of(event).synchronize(); });
  }
  double elapsed_milliseconds(void* start, void* end) override {
    return work([&](runtime::Runtime&) { return event_of(start).elapsed_time(event_of(end)); });
  }

  shim::Block allocate(int device, size_t size_bytes) override {
    return ask([&](runtime::Runtime& runtime) -> shim::Block {
      const auto size = static_cast<int64_t>(std::min<size_t>(size_bytes, INT64_MAX - kGiB));
      try {
        std::shared_ptr<runtime::Storage> storage =
            device == shim::kHost ? runtime::allocate_pinned(size) : runtime.allocate(device, size);
        return {storage->data, device == shim::kHost ? storage : list_block(storage)};
      } catch (const MemoryError& error) {
        fail<MemoryError>("SIM out of memory. Tried to allocate {:.2f} GiB ({})",
                          static_cast<double>(size_bytes) / kGiB, error.what());
      }
    });
  }
  int device_of(const void* address) override {
    const std::shared_ptr<runtime::Storage> storage = find_block(address);
    return storage ? storage->device.index : current_device();
  }
  bool is_pinned(const void* address) noexcept override {
    return restride::runtime::is_pinned(
        {.data = static_cast<std::byte*>(const_cast<void*>(address)), .size_bytes = 1});
  }
  void record_stream(const void* address, StreamId stream) override {
    ask([&](runtime::Runtime& runtime) {
      const std::shared_ptr<runtime::Storage> storage = find_block(address);
      if (storage) Tensor(storage, {}, DType::kUInt8).record_stream(stream_of(runtime, stream));
    });
  }
  void empty_cache() override {
    work([](runtime::Runtime&) { restride::empty_cache(); });
  }
  std::map<std::string, int64_t> memory_stats(int device) override {
    return ask([&](runtime::Runtime& runtime) { return allocator(runtime, device).stats(); });
  }
  void reset_peaks(int device) override {
    ask([&](runtime::Runtime& runtime) { allocator(runtime, device).reset_peaks(); });
  }
  void reset_totals(int device) override {
    ask([&](runtime::Runtime& runtime) { allocator(runtime, device).reset_totals(); });
  }
  int64_t total_memory(int device) override {
    return ask([&](runtime::Runtime& runtime) {
      return runtime.backend().properties(checked(runtime, device)).total_memory;
    });
  }

  void take_turn(int device, const shim::Accesses& accesses) override {
    work([&](runtime::Runtime& runtime) {
      const LaunchOptions options = options_of(accesses);
      check_usable(runtime, device, options);
      sim_backend(runtime).take_turn(runtime.current_stream(checked(runtime, device))->queue,
                                     options);
    });
  }
  void extend_turn(int device, const shim::Accesses& accesses) override {
    work([&](runtime::Runtime& runtime) {
      sim_backend(runtime).extend_turn(runtime.current_stream(checked(runtime, device))->queue,
                                       options_of(accesses));
    });
  }
  void copy_bytes(void* dst, const void* src, int64_t size_bytes) override {
    const runtime::OpenMpScope among_pytorchs_kernels;
    runtime::parallel_for(size_bytes, 64 * kKiB, [&](runtime::RangeSource& ranges) {
      for (Interval range; !(range = ranges.next()).empty();) {
        std::memcpy(static_cast<std::byte*>(dst) + range.begin,
                    static_cast<const std::byte*>(src) + range.begin, range.size());
      }
    });
  }
  void announce(const shim::Accesses& accesses) override {
    if (is_started())
      work([&](runtime::Runtime&) { runtime::announce_host_access(options_of(accesses)); });
  }

  int find_dtype(std::string_view name) noexcept override {
    const std::optional<DType> dtype = restride::find_dtype(name);
    return dtype ? static_cast<int>(*dtype) : shim::kOpaque;
  }
  bool copy(const View& dst, const View& src, bool non_blocking) override {
    return attempt(
        [&] { restride::copy(tensor_of("copy", dst), tensor_of("copy", src), non_blocking); });
  }
  bool fill(const View& dst, const shim::Number& value) override {
    return attempt([&] { restride::fill(tensor_of("fill", dst), scalar_of(value)); });
  }
  bool apply(std::string_view op, std::span<const shim::Term> terms, const View& out) override {
    return attempt([&] {
      std::vector<Argument> arguments;
      arguments.reserve(terms.size());
      for (const shim::Term& term : terms) arguments.push_back(argument_of(op, term));
      const Tensor result = tensor_of(op, out);
      restride::apply(pointwise_named(op), arguments, {.out = &result});
    });
  }
  bool cat(std::span<const View> xs, int64_t dim, const View& out) override {
    return attempt([&] {
      std::vector<Tensor> tensors;
      tensors.reserve(xs.size());
      for (const View& x : xs) tensors.push_back(tensor_of("cat", x));
      const Tensor result = tensor_of("cat", out);
      restride::cat(tensors, dim, {.out = &result});
    });
  }
  bool pad(const View& x, std::span<const int64_t> amounts, const shim::Number& value,
           const View& out) override {
    return attempt([&] {
      const Tensor result = tensor_of("pad", out);
      restride::pad(tensor_of("pad", x), {amounts.begin(), amounts.end()},
                    {.value = scalar_of(value), .out = &result});
    });
  }

 private:
  static StreamId id_of(const runtime::StreamState& stream) {
    return {stream.spec.device, stream.spec.stream_id};
  }

  /// PyTorch's index -1 is the current device.
  static int checked(runtime::Runtime& runtime, int device) {
    if (device == -1) return runtime.current_device();
    const int count = runtime.backend().device_count();
    RESTRIDE_CHECK(0 <= device && device < count,
                   "The device index is out of range. It must be in [0, {}), but got {}.", count,
                   device);
    return device;
  }

  static runtime::CachingAllocator& allocator(runtime::Runtime& runtime, int device) {
    return runtime.allocator(checked(runtime, device));
  }

  template <class Body>
  std::invoke_result_t<Body, runtime::Runtime&> ask(const Body& body) {
    try {
      return body(*start_for_torch());
    } catch (const nb::python_error& error) {
      // No exception of Python's can pass through PyTorch, so Ctrl-C is signalled once more.
      const AcquireGil acquired;
      if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
      raise(Failure::kRuntime, error.what());
      throw;
    } catch (const std::exception& error) {
      const bool is_memory = dynamic_cast<const MemoryError*>(&error) != nullptr;
      raise(is_memory ? Failure::kOutOfMemory : Failure::kRuntime, error.what());
      throw;
    }
  }

  /// For a call that enqueues or waits, which must know the user's line and not hold the GIL.
  template <class Body>
  std::invoke_result_t<Body, runtime::Runtime&> work(const Body& body) {
    const runtime::OpenMpScope among_pytorchs_kernels;
    return ask([&](runtime::Runtime& runtime) {
      if (Py_IsInitialized() == 0) return body(runtime);
      if (PyGILState_Check() != 0) return without_gil([&] { return body(runtime); });
      const runtime::CallScope scope(users_line());
      return body(runtime);
    });
  }

  bool attempt(FunctionRef<void()> op) {
    return work([&](runtime::Runtime&) {
      try {
        op();
        return true;
      } catch (const ValueError&) {
        return false;
      } catch (const IndexError&) {
        return false;
      }
    });
  }
};

}  // namespace

shim::Bridge& sim_bridge() {
  static constinit SimBridge bridge;
  return bridge;
}

std::shared_ptr<runtime::Runtime> start_for_torch() {
  std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::find(DeviceType::kSim);
  if (!runtime) {
    fail<DeviceError>("no simulation is running; start one with restride.torch.simulate()");
  }
  if (!runtime->is_usable()) {
    fail<DeviceError>(
        "Cannot re-initialize SIM in forked subprocess. Fork before the first use of a simulated "
        "device, or use the 'spawn' start method");
  }
  started_runtime.store(runtime->id(), std::memory_order_relaxed);
  return runtime;
}

bool is_started_for_torch() {
  const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::find(DeviceType::kSim);
  return runtime && runtime->id() == started_runtime.load(std::memory_order_relaxed);
}

}  // namespace restride::python
