#include "backends/cuda/ipc.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/system/fork.h"

namespace restride::cuda {
namespace {

constexpr std::string_view kOpenMemory = "open another process's GPU memory";

Handle native_stream(const runtime::Queue& queue) { return std::bit_cast<Handle>(queue.handle()); }

std::string handle_to_text(const IpcHandle& handle) {
  return {handle.bytes.begin(), handle.bytes.end()};
}

IpcHandle handle_from_text(const std::string& text) {
  IpcHandle handle;
  text.copy(handle.bytes.data(), handle.bytes.size());
  return handle;
}

/// Calls `release` in the GPU's context when the result goes, unless that is in a forked child.
template <class Release>
std::shared_ptr<void> on_release(Gpu& gpu, const Release& release) {
  return {
      &gpu, [release, fork = ForkDetector()](Gpu* own) {
        if (fork.has_forked()) return;
        try {
          const OnGpu on(*own);
          release();
        } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): it went with the context
        }
      }};
}

class CudaIpcEvent final : public runtime::InterprocessEvent {
 public:
  CudaIpcEvent(Gpu& gpu, Handle event, const IpcHandle& handle)
      : gpu_(gpu),
        event_(event),
        handle_(handle),
        owner_(on_release(gpu, [&gpu, event] { gpu.driver().destroy_event(event); })) {}

  std::string handle() const override { return handle_to_text(handle_); }

  void record(runtime::Queue& queue) override {
    const OnGpu on(gpu_);
    gpu_.driver().check(gpu_.driver().record_event(event_, native_stream(queue)),
                        "record an event");
  }

  bool query() override {
    const OnGpu on(gpu_);
    const Status status = gpu_.driver().query_event(event_);
    if (status != kNotReady) gpu_.driver().check(status, "follow another process's work");
    return status == kSuccess;
  }

 private:
  Gpu& gpu_;
  Handle event_;
  IpcHandle handle_;
  std::shared_ptr<void> owner_;
};

/// Only as many addresses are reserved as the pages need. The context is current.
void import_pages(Gpu& gpu, std::span<const int64_t> sizes, runtime::MemoryHandle handle,
                  FunctionRef<runtime::MemoryHandle()> next, runtime::Storage& storage) {
  const Driver& driver = gpu.driver();
  void* first = nullptr;
  driver.check(driver.reserve_addresses(&first, storage.size_bytes, 0, nullptr, 0), kOpenMemory);
  storage.data = static_cast<std::byte*>(first);
  const auto mapped = std::make_shared<std::vector<std::span<std::byte>>>();
  storage.owner = on_release(gpu, [&driver, mapped, first, total = storage.size_bytes] {
    for (const std::span<std::byte> page : *mapped) driver.unmap_page(page.data(), page.size());
    driver.free_addresses(first, total);
  });
  for (std::byte* address = storage.data; const int64_t size : sizes) {
    if (!mapped->empty()) handle = next();
    Handle page = nullptr;
    driver.check(driver.import_page(&page, handle.file.get(), kFileHandleType), kOpenMemory);
    const Status status = driver.map_page(address, size, 0, page, 0);
    driver.release_page(page);  // the mapping keeps it
    driver.check(status, kOpenMemory);
    mapped->emplace_back(address, size);
    address += size;
  }
  const MemoryAccess access{{.id = gpu.ordinal()}};
  driver.check(driver.set_access(first, storage.size_bytes, &access, 1), kOpenMemory);
}

}  // namespace

std::optional<runtime::Allocation> CudaIpc::find_allocation(int device, const std::byte* address) {
  const OnGpu on(gpu_of(device));
  const auto ask = [&]<class Value>(int attribute, Value answer) {
    auto* place = static_cast<void*>(&answer);
    driver_.pointer_attributes(1, &attribute, &place, address);
    return answer;
  };
  constexpr std::byte* kNoAddress = nullptr;
  if (ask(kIpcCapableAttribute, 0U) != 0) {
    return runtime::Allocation{ask(kBufferIdAttribute, uint64_t{0}),
                               ask(kRangeStartAttribute, kNoAddress),
                               ask(kRangeSizeAttribute, int64_t{0})};
  }
  // A pool, which cudaMallocAsync uses, has handles of yet another kind.
  if (ask(kPoolAttribute, kNoAddress) != nullptr ||
      (ask(kHandleTypesAttribute, uint64_t{0}) & kFileHandleType) == 0) {
    return std::nullopt;
  }
  return runtime::Allocation{ask(kBlockIdAttribute, uint64_t{0}),
                             ask(kMappingStartAttribute, kNoAddress),
                             ask(kMappingSizeAttribute, int64_t{0}), /*is_page=*/true};
}

bool CudaIpc::are_allocated(std::span<const runtime::Allocation> allocations) {
  return std::ranges::all_of(allocations, [&](const runtime::Allocation& allocation) {
    const int attribute = allocation.is_page ? kBlockIdAttribute : kBufferIdAttribute;
    uint64_t id = ~allocation.id;
    void* place = &id;
    return driver_.pointer_attributes(1, &attribute, &place, allocation.data) == kSuccess &&
           id == allocation.id;
  });
}

runtime::MemoryHandle CudaIpc::export_memory(int device, const runtime::Allocation& allocation) {
  constexpr std::string_view kAction = "share GPU memory with another process";
  const OnGpu on(gpu_of(device));
  if (!allocation.is_page) {
    IpcHandle handle;
    driver_.check(driver_.export_memory(&handle, allocation.data), kAction);
    return {.bytes = handle_to_text(handle)};
  }
  Handle page = nullptr;
  driver_.check(driver_.retain_page(&page, allocation.data), kAction);
  int file = -1;
  const Status status = driver_.export_page(&file, page, kFileHandleType, 0);
  driver_.release_page(page);
  driver_.check(status, kAction);
  return {.file = Descriptor(file)};
}

std::shared_ptr<runtime::Storage> CudaIpc::import_memory(
    int device, std::span<const int64_t> sizes_bytes, FunctionRef<runtime::MemoryHandle()> next) {
  runtime::MemoryHandle handle = next();
  Gpu& gpu = gpu_of(device);
  const OnGpu on(gpu);
  auto storage = std::make_shared<runtime::Storage>(
      runtime::Storage{.size_bytes = std::reduce(sizes_bytes.begin(), sizes_bytes.end()),
                       .device = {DeviceType::kCuda, device}});
  if (handle.file) {
    import_pages(gpu, sizes_bytes, std::move(handle), next, *storage);
    return storage;
  }
  void* memory = nullptr;
  driver_.check(driver_.open_memory(&memory, handle_from_text(handle.bytes), kLazyPeerAccess),
                kOpenMemory);
  storage->data = static_cast<std::byte*>(memory);
  storage->owner = on_release(gpu, [this, memory] { driver_.close_memory(memory); });
  return storage;
}

bool CudaIpc::is_idle(int device, runtime::Queue& queue) {
  const OnGpu on(gpu_of(device));
  return driver_.query_stream(native_stream(queue)) == kSuccess;
}

std::unique_ptr<runtime::InterprocessEvent> CudaIpc::make_event(int device) {
  constexpr std::string_view kAction = "create an interprocess event";
  const OnGpu on(gpu_of(device));
  Handle event = nullptr;
  driver_.check(driver_.create_event(&event, kUntimedEvent | kInterprocessEvent), kAction);
  IpcHandle handle;
  const Status status = driver_.export_event(&handle, event);
  auto made = std::make_unique<CudaIpcEvent>(gpu_of(device), event, handle);
  driver_.check(status, kAction);
  return made;
}

std::unique_ptr<runtime::InterprocessEvent> CudaIpc::open_event(int device,
                                                                const std::string& handle) {
  const OnGpu on(gpu_of(device));
  Handle event = nullptr;
  driver_.check(driver_.open_event(&event, handle_from_text(handle)),
                "open another process's event");
  return std::make_unique<CudaIpcEvent>(gpu_of(device), event, handle_from_text(handle));
}

std::shared_ptr<void> CudaIpc::register_flags(int device, std::span<std::byte> pages) {
  const OnGpu on(gpu_of(device));
  driver_.check(driver_.register_host(pages.data(), pages.size(), kPortableAndMapped),
                "pin shared memory");
  return on_release(gpu_of(device), [this, pages] { driver_.unregister_host(pages.data()); });
}

void* CudaIpc::on_device(runtime::StreamFlag& flag) const {
  void* address = nullptr;
  driver_.check(driver_.device_address(&address, &flag, 0), "reach shared memory");
  return address;
}

void CudaIpc::set_flag(runtime::Queue& queue, runtime::StreamFlag& flag) {
  driver_.check(driver_.write_value(native_stream(queue), on_device(flag), 1, 0),
                "signal another process");
}

void CudaIpc::take_flag(runtime::Queue& queue, runtime::StreamFlag& flag) {
  constexpr std::string_view kAction = "wait for another process";
  // It waits on both halves as one number, and clears only the first.
  void* const address = on_device(flag);
  driver_.check(driver_.wait_value(native_stream(queue), address, 1, kWaitUntilAtLeast), kAction);
  driver_.check(driver_.write_value(native_stream(queue), address, 0, 0), kAction);
}

void CudaIpc::copy(runtime::Queue& queue, std::byte* to, const std::byte* from,
                   int64_t size_bytes) {
  driver_.check(driver_.copy(to, from, size_bytes, native_stream(queue)), "start a copy");
}

}  // namespace restride::cuda
