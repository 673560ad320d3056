#pragma once

// The part of the CUDA driver's interface that we use, declared here so that building needs no
// toolkit. Handles are opaque, and device addresses are pointers. tests/abi holds it against
// cuda.h.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace restride::cuda {

using Status = int;
inline constexpr Status kSuccess = 0;
inline constexpr Status kOutOfMemory = 2;
inline constexpr Status kNotReady = 600;
inline constexpr Status kPeerAccessAlreadyEnabled = 704;

inline constexpr int kMajorCapabilityAttribute = 75;
inline constexpr int kMinorCapabilityAttribute = 76;
inline constexpr int kMemoryTypeAttribute = 2;
inline constexpr int kDevicePointerAttribute = 3;
inline constexpr int kBufferIdAttribute = 7;
inline constexpr int kManagedAttribute = 8;
inline constexpr int kIpcCapableAttribute = 10;
inline constexpr int kRangeStartAttribute = 11;
inline constexpr int kRangeSizeAttribute = 12;
inline constexpr int kHandleTypesAttribute = 14;
inline constexpr int kPoolAttribute = 17;
inline constexpr int kMappingSizeAttribute = 18;
inline constexpr int kMappingStartAttribute = 19;
inline constexpr int kBlockIdAttribute = 20;
inline constexpr unsigned kFileHandleType = 1;
inline constexpr unsigned kLazyPeerAccess = 1;
inline constexpr unsigned kWaitUntilAtLeast = 0;
inline constexpr unsigned kInterprocessEvent = 4;
inline constexpr unsigned kReadWriteAccess = 3;
inline constexpr unsigned kHostMemoryType = 1;
inline constexpr unsigned kPortableAndMapped = 3;
inline constexpr unsigned kNonBlockingStream = 1;
inline constexpr unsigned kUntimedEvent = 2;
inline constexpr int kRelaxedCapture = 2;
inline constexpr unsigned kNoDestructorSync = 1;
inline constexpr unsigned kMoveReference = 1;

using Handle = void*;
using HostFunction = void (*)(void*);

struct MemoryLocation {
  unsigned type = 1;  // a device
  int id = 0;
};

struct MemoryAccess {
  MemoryLocation location;
  unsigned flags = kReadWriteAccess;
};

struct IpcHandle {
  std::array<char, 64> bytes{};
};

struct PitchedCopy {
  struct Side {
    size_t x = 0;
    size_t y = 0;
    unsigned memory_type = 4;  // any address
    const void* on_host = nullptr;
    std::byte* address = nullptr;
    Handle array = nullptr;
    size_t pitch = 0;
  };

  Side from;
  Side to;
  size_t row_bytes = 0;
  size_t rows = 0;
};

/// (our name, the library's, parameters)
#define RESTRIDE_DRIVER_FUNCTIONS(X)                                                               \
  X(init, cuInit, unsigned flags)                                                                  \
  X(version, cuDriverGetVersion, int* version)                                                     \
  X(error_name, cuGetErrorName, Status status, const char** name)                                  \
  X(error_text, cuGetErrorString, Status status, const char** text)                                \
  X(device_count, cuDeviceGetCount, int* count)                                                    \
  X(device_name, cuDeviceGetName, char* name, int size, int device)                                \
  X(device_attribute, cuDeviceGetAttribute, int* value, int attribute, int device)                 \
  X(device_memory, cuDeviceTotalMem_v2, size_t* bytes, int device)                                 \
  X(can_access_peer, cuDeviceCanAccessPeer, int* can, int device, int peer)                        \
  X(enable_peer_access, cuCtxEnablePeerAccess, Handle peer, unsigned flags)                        \
  X(retain_context, cuDevicePrimaryCtxRetain, Handle* context, int device)                         \
  X(context_state, cuDevicePrimaryCtxGetState, int device, unsigned* flags, int* is_active)        \
  X(get_context, cuCtxGetCurrent, Handle* context)                                                 \
  X(set_context, cuCtxSetCurrent, Handle context)                                                  \
  X(context_device, cuCtxGetDevice, int* device)                                                   \
  X(synchronize_context, cuCtxSynchronize, )                                                       \
  X(allocate, cuMemAlloc_v2, void** memory, size_t bytes)                                          \
  X(free, cuMemFree_v2, void* memory)                                                              \
  X(allocate_host, cuMemHostAlloc, void** memory, size_t bytes, unsigned flags)                    \
  X(free_host, cuMemFreeHost, void* memory)                                                        \
  X(pointer_attributes, cuPointerGetAttributes, unsigned count, const int* attributes,             \
    void** values, const void* pointer)                                                            \
  X(memory_access, cuMemGetAccess, unsigned long long* access, const MemoryLocation* location,     \
    const void* pointer)                                                                           \
  X(pool_access, cuMemPoolGetAccess, unsigned* access, Handle pool,                                \
    const MemoryLocation* location)                                                                \
  X(export_memory, cuIpcGetMemHandle, IpcHandle* handle, void* memory)                             \
  X(open_memory, cuIpcOpenMemHandle_v2, void** memory, IpcHandle handle, unsigned flags)           \
  X(close_memory, cuIpcCloseMemHandle, void* memory)                                               \
  X(retain_page, cuMemRetainAllocationHandle, Handle* page, void* address)                         \
  X(release_page, cuMemRelease, Handle page)                                                       \
  X(export_page, cuMemExportToShareableHandle, void* file, Handle page, unsigned type,             \
    unsigned long long flags)                                                                      \
  X(import_page, cuMemImportFromShareableHandle, Handle* page, intptr_t file, unsigned type)       \
  X(reserve_addresses, cuMemAddressReserve, void** first, size_t bytes, size_t alignment,          \
    void* hint, unsigned long long flags)                                                          \
  X(free_addresses, cuMemAddressFree, void* first, size_t bytes)                                   \
  X(map_page, cuMemMap, void* address, size_t bytes, size_t offset, Handle page,                   \
    unsigned long long flags)                                                                      \
  X(unmap_page, cuMemUnmap, void* address, size_t bytes)                                           \
  X(set_access, cuMemSetAccess, void* first, size_t bytes, const MemoryAccess* access,             \
    size_t count)                                                                                  \
  X(register_host, cuMemHostRegister_v2, void* memory, size_t bytes, unsigned flags)               \
  X(unregister_host, cuMemHostUnregister, void* memory)                                            \
  X(device_address, cuMemHostGetDevicePointer_v2, void** on_device, void* on_host, unsigned flags) \
  X(wait_value, cuStreamWaitValue64_v2, Handle stream, void* address, uint64_t value,              \
    unsigned flags)                                                                                \
  X(write_value, cuStreamWriteValue32_v2, Handle stream, void* address, uint32_t value,            \
    unsigned flags)                                                                                \
  X(export_event, cuIpcGetEventHandle, IpcHandle* handle, Handle event)                            \
  X(open_event, cuIpcOpenEventHandle, Handle* event, IpcHandle handle)                             \
  X(destroy_event, cuEventDestroy_v2, Handle event)                                                \
  X(copy, cuMemcpyAsync, void* to, const void* from, size_t bytes, Handle stream)                  \
  X(copy_pitched, cuMemcpy2DAsync_v2, const PitchedCopy* copy, Handle stream)                      \
  X(create_stream, cuStreamCreateWithPriority, Handle* stream, unsigned flags, int priority)       \
  X(stream_context, cuStreamGetCtx, Handle stream, Handle* context)                                \
  X(query_stream, cuStreamQuery, Handle stream)                                                    \
  X(wait_event, cuStreamWaitEvent, Handle stream, Handle event, unsigned flags)                    \
  X(create_event, cuEventCreate, Handle* event, unsigned flags)                                    \
  X(record_event, cuEventRecord, Handle event, Handle stream)                                      \
  X(query_event, cuEventQuery, Handle event)                                                       \
  X(synchronize_event, cuEventSynchronize, Handle event)                                           \
  X(elapsed_time, cuEventElapsedTime, float* milliseconds, Handle start, Handle end)               \
  X(load_module, cuModuleLoadData, Handle* module, const void* image)                              \
  X(find_function, cuModuleGetFunction, Handle* function, Handle module, const char* name)         \
  X(launch, cuLaunchKernel, Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z,    \
    unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes, Handle stream,    \
    void** arguments, void** extra)                                                                \
  X(launch_host, cuLaunchHostFunc, Handle stream, HostFunction function, void* argument)           \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int* mode)                           \
  X(capture_info, cuStreamGetCaptureInfo_v2, Handle stream, int* status, uint64_t* id,             \
    Handle* graph, const Handle** dependencies, size_t* num_dependencies)                          \
  X(create_user_object, cuUserObjectCreate, Handle* object, void* pointer, HostFunction destroy,   \
    unsigned references, unsigned flags)                                                           \
  X(retain_user_object, cuGraphRetainUserObject, Handle graph, Handle object, unsigned references, \
    unsigned flags)

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define RESTRIDE_DECLARE(name, symbol, ...) Status (*name)(__VA_ARGS__) = nullptr;
  RESTRIDE_DRIVER_FUNCTIONS(RESTRIDE_DECLARE)
#undef RESTRIDE_DECLARE

  /// Throws MemoryError or DeviceError unless `status` is success. `action` follows "cannot".
  void check(Status status, std::string_view action) const {
    if (status != kSuccess) report(status, action);
  }
  [[noreturn]] void report(Status status, std::string_view action) const;
};

/// Throws DeviceError, saying what is missing.
Driver load_driver();

}  // namespace restride::cuda
