#include <ATen/dlpack.h>

#include "binding/runtime/interop/dlpack_abi.h"
#include "core/numbers/dtype_traits.h"
#include "same_abi.h"

namespace restride::dlpack {

static_assert(kVersion.major == DLPACK_MAJOR_VERSION && kVersion.minor <= DLPACK_MINOR_VERSION);
static_assert(kCpu == kDLCPU);
static_assert(kCuda == kDLCUDA);
static_assert(kCudaHost == kDLCUDAHost);
static_assert(kExtension == kDLExtDev);
static_assert(kCudaManaged == kDLCUDAManaged);
static_assert(kOneApi == kDLOneAPI);
static_assert(kReadOnlyFlag == DLPACK_FLAG_BITMASK_READ_ONLY);
static_assert(kCopiedFlag == DLPACK_FLAG_BITMASK_IS_COPIED);

constexpr int code_of(DType dtype) { return traits_of(dtype).dlpack_code; }
static_assert(code_of(DType::kBool) == kDLBool);
static_assert(code_of(DType::kInt8) == kDLInt);
static_assert(code_of(DType::kInt16) == kDLInt);
static_assert(code_of(DType::kInt32) == kDLInt);
static_assert(code_of(DType::kInt64) == kDLInt);
static_assert(code_of(DType::kUInt8) == kDLUInt);
static_assert(code_of(DType::kUInt16) == kDLUInt);
static_assert(code_of(DType::kUInt32) == kDLUInt);
static_assert(code_of(DType::kUInt64) == kDLUInt);
static_assert(code_of(DType::kFloat8E4M3FN) == kDLFloat8_e4m3fn);
static_assert(code_of(DType::kFloat8E4M3FNUZ) == kDLFloat8_e4m3fnuz);
static_assert(code_of(DType::kFloat8E5M2) == kDLFloat8_e5m2);
static_assert(code_of(DType::kFloat8E5M2FNUZ) == kDLFloat8_e5m2fnuz);
static_assert(code_of(DType::kFloat8E8M0FNU) == kDLFloat8_e8m0fnu);
static_assert(code_of(DType::kFloat16) == kDLFloat);
static_assert(code_of(DType::kBFloat16) == kDLBfloat);
static_assert(code_of(DType::kFloat32) == kDLFloat);
static_assert(code_of(DType::kFloat64) == kDLFloat);
static_assert(code_of(DType::kComplex64) == kDLComplex);
static_assert(code_of(DType::kComplex128) == kDLComplex);

SAME_FIELD(Version, major, DLPackVersion, major);
SAME_FIELD(Version, minor, DLPackVersion, minor);
SAME_FIELD(DataType, code, DLDataType, code);
SAME_FIELD(DataType, bits, DLDataType, bits);
SAME_FIELD(DataType, lanes, DLDataType, lanes);
SAME_FIELD(View, data, DLTensor, data);
SAME_FIELD(View, device_type, DLTensor, device.device_type);
SAME_FIELD(View, device_id, DLTensor, device.device_id);
SAME_FIELD(View, ndim, DLTensor, ndim);
SAME_FIELD(View, dtype, DLTensor, dtype);
SAME_FIELD(View, shape, DLTensor, shape);
SAME_FIELD(View, strides, DLTensor, strides);
SAME_FIELD(View, byte_offset, DLTensor, byte_offset);
SAME_FIELD(Legacy, view, DLManagedTensor, dl_tensor);
SAME_FIELD(Legacy, context, DLManagedTensor, manager_ctx);
SAME_FIELD(Legacy, deleter, DLManagedTensor, deleter);
SAME_FIELD(Versioned, version, DLManagedTensorVersioned, version);
SAME_FIELD(Versioned, context, DLManagedTensorVersioned, manager_ctx);
SAME_FIELD(Versioned, deleter, DLManagedTensorVersioned, deleter);
SAME_FIELD(Versioned, flags, DLManagedTensorVersioned, flags);
SAME_FIELD(Versioned, view, DLManagedTensorVersioned, dl_tensor);
SAME_FIELD(ExchangeApi, version, DLPackExchangeAPI, header.version);
SAME_FIELD(ExchangeApi, previous, DLPackExchangeAPI, header.prev_api);
SAME_FIELD(ExchangeApi, allocate, DLPackExchangeAPI, managed_tensor_allocator);
SAME_FIELD(ExchangeApi, share, DLPackExchangeAPI, managed_tensor_from_py_object_no_sync);
SAME_FIELD(ExchangeApi, adopt, DLPackExchangeAPI, managed_tensor_to_py_object_no_sync);
SAME_FIELD(ExchangeApi, borrow, DLPackExchangeAPI, dltensor_from_py_object_no_sync);
SAME_FIELD(ExchangeApi, current_stream, DLPackExchangeAPI, current_work_stream);

}  // namespace restride::dlpack
