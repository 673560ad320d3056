#include <nccl.h>

#include "distributed/transport/nccl/nccl_abi.h"
#include "same_abi.h"

namespace restride::distributed::nccl {

// Ours is the first part of today's config, and says so in its size.
static_assert(sizeof(Config) <= sizeof(ncclConfig_t));
using Init = ncclResult_t(ncclComm_t*, int, ncclUniqueId, int, ncclConfig_t*);
static_assert(std::is_same_v<decltype(ncclCommInitRankConfig), Init>);
ncclResult_t ncclCommInitRankConfig(ncclComm_t*, int, ncclUniqueId, int, Config*);  // NOLINT

#define CHECK(Result, name, symbol, ...) SAME_FUNCTION(Functions::name, symbol)
RESTRIDE_NCCL_FUNCTIONS(CHECK)

SAME_FIELD(Config, size, ncclConfig_t, size);
SAME_FIELD(Config, magic, ncclConfig_t, magic);
SAME_FIELD(Config, version, ncclConfig_t, version);
SAME_FIELD(Config, blocking, ncclConfig_t, blocking);
SAME_FIELD(Config, cluster_size, ncclConfig_t, cgaClusterSize);
SAME_FIELD(Config, least_blocks, ncclConfig_t, minCTAs);
SAME_FIELD(Config, most_blocks, ncclConfig_t, maxCTAs);
SAME_FIELD(Config, network, ncclConfig_t, netName);
SAME_FIELD(Config, split_share, ncclConfig_t, splitShare);
constexpr ncclConfig_t kDefaults = NCCL_CONFIG_INITIALIZER;
static_assert(Config().magic == kDefaults.magic);
static_assert(Config().cluster_size == kDefaults.cgaClusterSize);
static_assert(Config().least_blocks == kDefaults.minCTAs);
static_assert(Config().most_blocks == kDefaults.maxCTAs);
static_assert(Config().network == kDefaults.netName);
static_assert(Config().split_share == kDefaults.splitShare);

static_assert(kOldestVersion == NCCL_VERSION(2, 18, 0));
static_assert(kInProgress == ncclInProgress);
static_assert(kRemoteError == ncclRemoteError);
static_assert(kByteType == ncclUint8);
static_assert(kTypes[ncclInt8] == DType::kInt8);
static_assert(kTypes[ncclUint8] == DType::kUInt8);
static_assert(kTypes[ncclInt32] == DType::kInt32);
static_assert(kTypes[ncclUint32] == DType::kUInt32);
static_assert(kTypes[ncclInt64] == DType::kInt64);
static_assert(kTypes[ncclUint64] == DType::kUInt64);
static_assert(kTypes[ncclFloat16] == DType::kFloat16);
static_assert(kTypes[ncclFloat32] == DType::kFloat32);
static_assert(kTypes[ncclFloat64] == DType::kFloat64);
static_assert(kTypes[ncclBfloat16] == DType::kBFloat16);
static_assert(kOps[ncclSum] == ReduceOp::kSum);
static_assert(kOps[ncclProd] == ReduceOp::kProduct);
static_assert(kOps[ncclMax] == ReduceOp::kMax);
static_assert(kOps[ncclMin] == ReduceOp::kMin);

}  // namespace restride::distributed::nccl
