#pragma once

// The binary layout of DLPack 1.3, declared here because distributions ship only its 0.x header.
// tests/abi holds it against dlpack.h.

#include <cstdint>

namespace restride::dlpack {

inline constexpr int32_t kCpu = 1;
inline constexpr int32_t kCuda = 2;
inline constexpr int32_t kCudaHost = 3;
inline constexpr int32_t kExtension = 12;
inline constexpr int32_t kCudaManaged = 13;
inline constexpr int32_t kOneApi = 14;
inline constexpr uint64_t kReadOnlyFlag = 1;
inline constexpr uint64_t kCopiedFlag = 2;

struct Version {
  uint32_t major;
  uint32_t minor;
};
inline constexpr Version kVersion{1, 3};

struct DataType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
};

struct View {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  DataType dtype;
  int64_t* shape;
  int64_t* strides;  // in elements; null means row-major
  uint64_t byte_offset;
};

struct Legacy {
  static constexpr const char* kCapsule = "dltensor";
  static constexpr const char* kUsedCapsule = "used_dltensor";

  View view;
  void* context;
  void (*deleter)(Legacy*);
};

struct Versioned {
  static constexpr const char* kCapsule = "dltensor_versioned";
  static constexpr const char* kUsedCapsule = "used_dltensor_versioned";

  Version version;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  View view;
};

/// A type's `__dlpack_c_exchange_api__`. Its functions return 0, or set a Python error.
struct ExchangeApi {
  static constexpr const char* kCapsule = "dlpack_exchange_api";

  Version version;
  void* previous;
  void* allocate;
  int (*share)(void* object, Versioned** out);
  int (*adopt)(Versioned* tensor, void** object);
  int (*borrow)(void* object, View* out);  // may be null
  int (*current_stream)(int32_t device_type, int32_t device_id, void** stream);
};

}  // namespace restride::dlpack
