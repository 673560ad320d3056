#pragma once

// The part of NCCL's interface that we use, declared here so that restride builds without its
// header. tests/abi holds it against nccl.h.

#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>

#include "restride/core/dtype.h"
#include "restride/core/reduce_op.h"

namespace restride::distributed::nccl {

using Handle = void*;
using UniqueId = std::array<char, 128>;

inline constexpr int kRemoteError = 6;
inline constexpr int kInProgress = 7;
inline constexpr int kOldestVersion = 21800;
inline constexpr int kByteType = 1;

/// In the order of NCCL's enumerations.
inline constexpr std::array kTypes = {
    DType::kInt8,   DType::kUInt8,   DType::kInt32,   DType::kUInt32,  DType::kInt64,
    DType::kUInt64, DType::kFloat16, DType::kFloat32, DType::kFloat64, DType::kBFloat16};
inline constexpr std::array kOps = {ReduceOp::kSum, ReduceOp::kProduct, ReduceOp::kMax,
                                    ReduceOp::kMin};

/// As of version 2.18. Later ones take it, and use their defaults for what they added.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldestVersion;
  int blocking = 0;
  int cluster_size = INT_MIN;
  int least_blocks = INT_MIN;
  int most_blocks = INT_MIN;
  const char* network = nullptr;
  int split_share = INT_MIN;
};

/// (result, our name, the library's, parameters)
#define RESTRIDE_NCCL_FUNCTIONS(X)                                                                \
  X(const char*, error_text, ncclGetErrorString, int result)                                      \
  X(const char*, last_error, ncclGetLastError, Handle communicator)                               \
  X(int, get_version, ncclGetVersion, int* version)                                               \
  X(int, unique_id, ncclGetUniqueId, UniqueId* id)                                                \
  X(int, init, ncclCommInitRankConfig, Handle*, int size, UniqueId id, int rank, Config*)         \
  X(int, status, ncclCommGetAsyncError, Handle communicator, int* result)                         \
  X(int, abort, ncclCommAbort, Handle communicator)                                               \
  X(int, group_start, ncclGroupStart, )                                                           \
  X(int, group_end, ncclGroupEnd, )                                                               \
  X(int, send, ncclSend, const void*, size_t, int type, int peer, Handle, uintptr_t stream)       \
  X(int, recv, ncclRecv, void*, size_t, int type, int peer, Handle, uintptr_t stream)             \
  X(int, all_reduce, ncclAllReduce, const void*, void*, size_t, int type, int op, Handle,         \
    uintptr_t stream)                                                                             \
  X(int, reduce_scatter, ncclReduceScatter, const void*, void*, size_t, int type, int op, Handle, \
    uintptr_t stream)                                                                             \
  X(int, reduce, ncclReduce, const void*, void*, size_t, int type, int op, int root, Handle,      \
    uintptr_t stream)                                                                             \
  X(int, all_gather, ncclAllGather, const void*, void*, size_t, int type, Handle,                 \
    uintptr_t stream)                                                                             \
  X(int, broadcast, ncclBroadcast, const void*, void*, size_t, int type, int root, Handle,        \
    uintptr_t stream)

struct Functions {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define RESTRIDE_DECLARE(Result, name, symbol, ...) Result (*name)(__VA_ARGS__) = nullptr;
  RESTRIDE_NCCL_FUNCTIONS(RESTRIDE_DECLARE)
#undef RESTRIDE_DECLARE
};

}  // namespace restride::distributed::nccl
