// The allocators, and the ops that only allocate or describe memory.

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "shim.h"

namespace restride::shim {
namespace {

using torch::jit::Stack;

c10::DataPtr to_data_ptr(Block block, c10::Device device) {
  using Owner = std::shared_ptr<void>;
  return {block.data, new Owner(std::move(block.owner)),
          [](void* owner) { delete static_cast<Owner*>(owner); }, device};
}

void copy_bytes(void* dst, const void* src, size_t count) {
  const auto size = static_cast<int64_t>(count);
  TORCH_CHECK(count == 0 || bridge().copy(view_of_bytes(dst, bridge().device_of(dst), size),
                                          view_of_bytes(src, bridge().device_of(src), size), false),
              "cannot copy a storage that is not a sim device's");
}

class DeviceMemory final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t size_bytes) override {
    const auto device = static_cast<c10::DeviceIndex>(bridge().current_device());
    return to_data_ptr(bridge().allocate(device, size_bytes), {kSim, device});
  }
  void copy_data(void* dst, const void* src, size_t count) const override {
    copy_bytes(dst, src, count);
  }
  bool initialized() override { return bridge().is_started(); }
  void emptyCache(c10::MempoolId_t /*pool*/) override {
    if (initialized()) bridge().empty_cache();
  }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    bridge().record_stream(data.get(), id_of(stream));
  }
  void resetAccumulatedStats(c10::DeviceIndex device) override { bridge().reset_totals(device); }
  void resetPeakStats(c10::DeviceIndex device) override { bridge().reset_peaks(device); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const std::map<std::string, int64_t> ours = bridge().memory_stats(device);
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (const auto& [measure, pools] : {std::pair("allocated", &stats.allocated_bytes),
                                         {"reserved", &stats.reserved_bytes},
                                         {"active", &stats.active_bytes},
                                         {"requested", &stats.requested_bytes}}) {
      auto* stat = pools->data();
      for (const char* pool : {"all", "small_pool", "large_pool"}) {
        const std::string prefix = c10::str(measure, "_bytes.", pool, ".");
        stat->current = ours.at(prefix + "current");
        stat->peak = ours.at(prefix + "peak");
        stat->allocated = ours.at(prefix + "allocated");
        stat->freed = ours.at(prefix + "freed");
        ++stat;
      }
    }
    stats.num_alloc_retries = ours.at("num_alloc_retries");
    stats.num_ooms = ours.at("num_ooms");
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const int64_t total = bridge().total_memory(device);
    return {total - bridge().memory_stats(device).at("reserved_bytes.all.current"), total};
  }
};

/// It keeps no cache, and needs no events: a copy holds the memory until it has run.
class PinnedMemory final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(size_t size_bytes) override {
    watch_host();
    return to_data_ptr(bridge().allocate(kHost, size_bytes), c10::kCPU);
  }
  void copy_data(void* dst, const void* src, size_t count) const override {
    default_copy_data(dst, src, count);
  }
  bool record_event(void* data, void* /*context*/, c10::Stream /*stream*/) override {
    return bridge().is_pinned(data);
  }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

void check_options(std::optional<at::Layout> layout, std::optional<bool> pinned) {
  TORCH_CHECK(layout.value_or(at::kStrided) == at::kStrided, "sim tensors must be strided");
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
}

at::Tensor empty(c10::IntArrayRef shape, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<at::Device> device,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  check_options(layout, pinned);
  const c10::DeviceGuard guard(existing(device.value_or(kSim)));
  return at::detail::empty_generic(shape, device_allocator(),
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef shape, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                         std::optional<at::Device> device, std::optional<bool> pinned) {
  check_options(layout, pinned);
  const c10::DeviceGuard guard(existing(device.value_or(kSim)));
  return at::detail::empty_strided_generic(shape, strides, device_allocator(),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

/// For ops whose CPU kernel touches no memory itself.
void as_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

/// So that the CPU's kernel finds room, and does not make any itself.
void reserve(const c10::Storage& storage, const at::Tensor& like, int64_t offset,
             const std::vector<int64_t>& shape, const std::vector<int64_t>& strides) {
  const auto is_negative = [](int64_t value) { return value < 0; };
  if (offset < 0 || std::ranges::any_of(shape, is_negative) ||
      std::ranges::any_of(strides, is_negative) || std::ranges::count(shape, 0) > 0 ||
      (!strides.empty() && strides.size() != shape.size()) || storage.device_type() != kSim) {
    return;  // there is no need, or the kernel refuses
  }
  const size_t needed =
      strides.empty() ? at::detail::computeStorageNbytesContiguous(shape, like.itemsize(), offset)
                      : at::detail::computeStorageNbytes(shape, strides, like.itemsize(), offset);
  if (needed > storage.nbytes()) resize_storage(storage, needed);
}

void resize(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 3);
  const at::Tensor& self = arguments[0].toTensor();
  const std::vector<int64_t> shape = arguments[1].toIntVector();
  if (self.sizes() != shape) reserve(self.storage(), self, self.storage_offset(), shape, {});
  as_on_cpu(op, stack);
}

void set_to_part(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 5);
  reserve(arguments[1].toStorage(), arguments[0].toTensor(), arguments[2].toInt(),
          arguments[3].toIntVector(), arguments[4].toIntVector());
  as_on_cpu(op, stack);
}

at::Tensor& set_to_nothing(at::Tensor& self) {
  return self.set_(new_storage(self.device(), 0), 0, {0}, {});
}

/// PyTorch lets `x.data = y` move a tensor between the CPU and a GPU, but not to a device like
/// ours. `model.cuda()` would then make new Parameters, which its optimizer and its tied layers
/// lack.
bool may_take_data_of(const at::Tensor& self, const at::Tensor& from) {
  const auto is_dense = [](const at::Tensor& x) {
    return x.key_set().has(c10::DispatchKey::Dense) && (x.is_cpu() || is_sim(x));
  };
  return self.key_set() == from.key_set() || (is_dense(self) && is_dense(from));
}

void record_stream(at::Tensor& self, c10::Stream stream) {
  TORCH_CHECK(stream.device_type() == kSim, "record_stream: the tensor is on ", self.device(),
              " and the stream on ", stream.device(), "; they need one device type");
  bridge().record_stream(self.storage().data(), id_of(stream));
}

/// On a machine with a GPU, PyTorch would pin memory with CUDA, and the checker not know of it.
void pin_in_cudas_place(bool is_simulating) {
  static at::HostAllocator* const cudas = at::getHostAllocator(at::kCUDA);
  if (cudas == nullptr) return;
  at::globalContext().lazyInitDevice(kSim);  // or is_pinned would not ask us
  at::setHostAllocator(at::kCUDA, is_simulating ? at::getHostAllocator(kSim) : cudas, UINT8_MAX);
}

}  // namespace

c10::Allocator* device_allocator() {
  static auto* const allocator = new DeviceMemory;
  return allocator;
}

c10::Allocator* pinned_allocator() { return at::getHostAllocator(kSim); }

c10::Storage new_storage(c10::Device device, size_t size_bytes) {
  const c10::DeviceGuard guard(existing(device));
  return {c10::Storage::use_byte_size_t(), static_cast<int64_t>(size_bytes), device_allocator(),
          /*resizable=*/true};
}

void resize_storage(const c10::Storage& storage, size_t size_bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard guard(existing(storage.device()));
  c10::DataPtr data = device_allocator()->allocate(size_bytes);
  if (const size_t kept = std::min(size_bytes, storage.nbytes()); kept > 0) {
    copy_bytes(data.get(), storage.data(), kept);
    // The program cannot do this, because the old block is freed before we return.
    bridge().record_stream(storage.data(), bridge().current_stream(storage.device().index()));
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size_bytes);
}

void register_memory(torch::Library& library, torch::Library& own) {
  own.def("pin_in_cudas_place(bool is_simulating) -> ()", TORCH_FN(pin_in_cudas_place));
  c10::SetAllocator(kSim, device_allocator());
  at::setHostAllocator(kSim, new PinnedMemory);
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("set_", TORCH_FN(set_to_nothing));
  library.impl("record_stream", TORCH_FN(record_stream));
  for (torch::Library* keyed :
       {&library, &sim_library("aten", c10::DispatchKey::AutogradPrivateUse1)}) {
    keyed->impl("_has_compatible_shallow_copy_type", TORCH_FN(may_take_data_of));
  }
  serve<resize>(library, "resize_");
  serve<set_to_part>(library, "set_.source_Storage_storage_offset");
  // native_dropout calls other ops, and so draws from the device's generator.
  for (const char* op : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real",
                         "view_as_complex", "set_.source_Storage", "set_.source_Tensor",
                         "is_set_to", "_efficientzerotensor", "native_dropout"}) {
    serve<as_on_cpu>(library, op);
  }
}

}  // namespace restride::shim
