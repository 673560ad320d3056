#include <cuda.h>
#include <nvrtc.h>

#include "backends/cuda/compiling/nvrtc_abi.h"
#include "same_abi.h"

namespace restride::cuda {

#define CHECK(name, symbol, ...) SAME_FUNCTION(Driver::name, symbol)
RESTRIDE_DRIVER_FUNCTIONS(CHECK)
#undef CHECK
#define CHECK(name, symbol, ...) SAME_FUNCTION(NvrtcFunctions::name, symbol)
RESTRIDE_NVRTC_FUNCTIONS(CHECK)

static_assert(kSuccess == CUDA_SUCCESS);
static_assert(kSuccess == NVRTC_SUCCESS);
static_assert(kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(kNotReady == CUDA_ERROR_NOT_READY);
static_assert(kPeerAccessAlreadyEnabled == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
static_assert(kMajorCapabilityAttribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kMinorCapabilityAttribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kMemoryTypeAttribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
static_assert(kDevicePointerAttribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
static_assert(kManagedAttribute == CU_POINTER_ATTRIBUTE_IS_MANAGED);
static_assert(kIpcCapableAttribute == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE);
static_assert(kPoolAttribute == CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE);
static_assert(kBufferIdAttribute == CU_POINTER_ATTRIBUTE_BUFFER_ID);
static_assert(kRangeStartAttribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR);
static_assert(kRangeSizeAttribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE);
static_assert(kHandleTypesAttribute == CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES);
static_assert(kMappingSizeAttribute == CU_POINTER_ATTRIBUTE_MAPPING_SIZE);
static_assert(kMappingStartAttribute == CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR);
static_assert(kBlockIdAttribute == CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID);
static_assert(kFileHandleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
static_assert(kLazyPeerAccess == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
static_assert(kWaitUntilAtLeast == CU_STREAM_WAIT_VALUE_GEQ);
static_assert(kInterprocessEvent == CU_EVENT_INTERPROCESS);
static_assert(kPortableAndMapped == (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
static_assert(kReadWriteAccess == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
static_assert(kHostMemoryType == CU_MEMORYTYPE_HOST);
static_assert(kPortableAndMapped == (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
static_assert(kNonBlockingStream == CU_STREAM_NON_BLOCKING);
static_assert(kUntimedEvent == CU_EVENT_DISABLE_TIMING);
static_assert(kRelaxedCapture == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kNoDestructorSync == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
static_assert(kMoveReference == CU_GRAPH_USER_OBJECT_MOVE);
static_assert(MemoryLocation().type == CU_MEM_LOCATION_TYPE_DEVICE);
static_assert(PitchedCopy().from.memory_type == CU_MEMORYTYPE_UNIFIED);

SAME_FIELD(MemoryLocation, type, CUmemLocation, type);
SAME_FIELD(MemoryLocation, id, CUmemLocation, id);
SAME_FIELD(MemoryAccess, location, CUmemAccessDesc, location);
SAME_FIELD(MemoryAccess, flags, CUmemAccessDesc, flags);
SAME_FIELD(PitchedCopy, from.x, CUDA_MEMCPY2D, srcXInBytes);
SAME_FIELD(PitchedCopy, from.y, CUDA_MEMCPY2D, srcY);
SAME_FIELD(PitchedCopy, from.memory_type, CUDA_MEMCPY2D, srcMemoryType);
SAME_FIELD(PitchedCopy, from.on_host, CUDA_MEMCPY2D, srcHost);
SAME_FIELD(PitchedCopy, from.address, CUDA_MEMCPY2D, srcDevice);
SAME_FIELD(PitchedCopy, from.array, CUDA_MEMCPY2D, srcArray);
SAME_FIELD(PitchedCopy, from.pitch, CUDA_MEMCPY2D, srcPitch);
SAME_FIELD(PitchedCopy, to.x, CUDA_MEMCPY2D, dstXInBytes);
SAME_FIELD(PitchedCopy, to.y, CUDA_MEMCPY2D, dstY);
SAME_FIELD(PitchedCopy, to.memory_type, CUDA_MEMCPY2D, dstMemoryType);
SAME_FIELD(PitchedCopy, to.on_host, CUDA_MEMCPY2D, dstHost);
SAME_FIELD(PitchedCopy, to.address, CUDA_MEMCPY2D, dstDevice);
SAME_FIELD(PitchedCopy, to.array, CUDA_MEMCPY2D, dstArray);
SAME_FIELD(PitchedCopy, to.pitch, CUDA_MEMCPY2D, dstPitch);
SAME_FIELD(PitchedCopy, row_bytes, CUDA_MEMCPY2D, WidthInBytes);
SAME_FIELD(PitchedCopy, rows, CUDA_MEMCPY2D, Height);

}  // namespace restride::cuda
