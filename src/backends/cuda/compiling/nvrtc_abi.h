#pragma once

// The part of NVRTC's interface that we use. tests/abi holds it against nvrtc.h.

#include "backends/cuda/driver.h"

namespace restride::cuda {

/// Earlier ones compile none of the kernels. pyproject.toml asks for the same.
inline constexpr int kOldestNvrtc = 12030;

/// (our name, the library's, parameters)
#define RESTRIDE_NVRTC_FUNCTIONS(X)                                                               \
  X(version, nvrtcVersion, int* major, int* minor)                                                \
  X(count_capabilities, nvrtcGetNumSupportedArchs, int* count)                                    \
  X(list_capabilities, nvrtcGetSupportedArchs, int* capabilities)                                 \
  X(create, nvrtcCreateProgram, Handle* program, const char* source, const char* name, int count, \
    const char* const* headers, const char* const* names)                                         \
  X(destroy, nvrtcDestroyProgram, Handle* program)                                                \
  X(compile, nvrtcCompileProgram, Handle program, int count, const char* const* options)          \
  X(log_size, nvrtcGetProgramLogSize, Handle program, size_t* bytes)                              \
  X(log, nvrtcGetProgramLog, Handle program, char* text)                                          \
  X(cubin_size, nvrtcGetCUBINSize, Handle program, size_t* bytes)                                 \
  X(cubin, nvrtcGetCUBIN, Handle program, char* image)                                            \
  X(ptx_size, nvrtcGetPTXSize, Handle program, size_t* bytes)                                     \
  X(ptx, nvrtcGetPTX, Handle program, char* text)

struct NvrtcFunctions {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define RESTRIDE_DECLARE(name, symbol, ...) Status (*name)(__VA_ARGS__) = nullptr;
  RESTRIDE_NVRTC_FUNCTIONS(RESTRIDE_DECLARE)
#undef RESTRIDE_DECLARE
};

}  // namespace restride::cuda
