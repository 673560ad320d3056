// NCCL's few functions are declared here, so that restride builds without its header.

#include <array>
#include <climits>
#include <cstring>

#include "comm/fabric.h"
#include "core/settings.h"
#include "core/shared_library.h"
#include "runtime/library_folders.h"

namespace restride {
namespace {

using Kind = Collective::Kind;
using Handle = void*;
using UniqueId = std::array<char, 128>;

constexpr int kInProgress = 7;
constexpr int kOldestVersion = 21800;
constexpr int kByteType = 1;

/// As of version 2.18. Later ones take it, and use their defaults for what they added.
struct NcclConfig {
  size_t size = sizeof(NcclConfig);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldestVersion;
  int blocking = 0;
  int cluster_size = INT_MIN;
  int least_blocks = INT_MIN;
  int most_blocks = INT_MIN;
  const char* network = nullptr;
  int split_share = INT_MIN;
};

/// The copy that PyTorch has loaded, or would load, comes first: a process can only have one.
SharedLibrary open_nccl() {
  constexpr const char* kName = "libnccl.so.2";
  if (!settings().nccl.empty()) return SharedLibrary(settings().nccl);
  if (dlopen(kName, RTLD_NOW | RTLD_NOLOAD) == nullptr) {
    for (const std::string& packages : library_folders()) {
      const std::string path = fmt::format("{}/nvidia/nccl/lib/{}", packages, kName);
      if (dlopen(path.c_str(), RTLD_NOW) != nullptr) return SharedLibrary(path);
    }
  }
  return SharedLibrary(kName);
}

struct Nccl {
  Nccl() {
    const SharedLibrary library = open_nccl();
    int (*get_version)(int*) = nullptr;
    library.find(get_version, "ncclGetVersion");
    get_version(&version);
    if (version < kOldestVersion) fail<DeviceError>("{} is older than 2.18", name());
    library.find(error_text, "ncclGetErrorString");
    library.find(last_error, "ncclGetLastError");
    library.find(unique_id, "ncclGetUniqueId");
    library.find(init, "ncclCommInitRankConfig");
    library.find(status, "ncclCommGetAsyncError");
    library.find(abort, "ncclCommAbort");
    library.find(group_start, "ncclGroupStart");
    library.find(group_end, "ncclGroupEnd");
    library.find(send, "ncclSend");
    library.find(recv, "ncclRecv");
    library.find(all_reduce, "ncclAllReduce");
    library.find(reduce_scatter, "ncclReduceScatter");
    library.find(reduce, "ncclReduce");
    library.find(all_gather, "ncclAllGather");
    library.find(broadcast, "ncclBroadcast");
  }

  std::string name() const {
    return fmt::format("NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  }
  void check(int result) const {
    if (result == 0 || result == kInProgress) return;
    fail<DeviceError>("{} failed: {} ({})", name(), error_text(result),
                      escape(last_error(nullptr)));
  }

  int version = 0;
  const char* (*error_text)(int) = nullptr;
  const char* (*last_error)(Handle) = nullptr;
  int (*unique_id)(UniqueId*) = nullptr;
  int (*init)(Handle*, int, UniqueId, int, NcclConfig*) = nullptr;
  int (*status)(Handle, int*) = nullptr;
  int (*abort)(Handle) = nullptr;
  int (*group_start)() = nullptr;
  int (*group_end)() = nullptr;
  int (*send)(const void*, size_t, int, int, Handle, uintptr_t) = nullptr;
  int (*recv)(void*, size_t, int, int, Handle, uintptr_t) = nullptr;
  int (*all_reduce)(const void*, void*, size_t, int, int, Handle, uintptr_t) = nullptr;
  int (*reduce_scatter)(const void*, void*, size_t, int, int, Handle, uintptr_t) = nullptr;
  int (*reduce)(const void*, void*, size_t, int, int, int, Handle, uintptr_t) = nullptr;
  int (*all_gather)(const void*, void*, size_t, int, Handle, uintptr_t) = nullptr;
  int (*broadcast)(const void*, void*, size_t, int, int, Handle, uintptr_t) = nullptr;
};

const Nccl& nccl() {
  return process_wide([] { return Nccl(); });
}

/// The position in NCCL's enumeration. Its half floats are left out, as they never come here.
int type_of(DType dtype) {
  constexpr std::array kTypes = {DType::kInt8,    DType::kUInt8,   DType::kInt32,
                                 DType::kUInt32,  DType::kInt64,   DType::kUInt64,
                                 DType::kFloat16, DType::kFloat32, DType::kFloat64};
  return static_cast<int>(std::ranges::find(kTypes, dtype) - kTypes.begin());
}

int op_of(ReduceOp op) {
  constexpr std::array kOps = {ReduceOp::kSum, ReduceOp::kProduct, ReduceOp::kMax, ReduceOp::kMin};
  return static_cast<int>(std::ranges::find(kOps, op) - kOps.begin());
}

class NcclFabric final : public Fabric {
 public:
  NcclFabric(const std::string& id, int rank, int size) {
    UniqueId bytes{};
    std::memcpy(bytes.data(), id.data(), std::min(id.size(), bytes.size()));
    NcclConfig config;
    nccl_.check(nccl_.init(&communicator_, size, bytes, rank, &config));
  }
  ~NcclFabric() override { nccl_.abort(communicator_); }
  NcclFabric(const NcclFabric&) = delete;
  NcclFabric& operator=(const NcclFabric&) = delete;

  std::string name() const override { return nccl_.name(); }

  bool is_ready() override {
    int state = 0;
    nccl_.check(nccl_.status(communicator_, &state));
    nccl_.check(state);
    return state == 0;
  }

  void transfer(std::span<const Message> sends, std::span<const Message> receives,
                uintptr_t stream) override {
    nccl_.check(nccl_.group_start());
    // A group that is left open would swallow this thread's later calls. Its end has the errors.
    for (const auto& [peer, data, size] : sends) {
      nccl_.send(data, size, kByteType, peer, communicator_, stream);
    }
    for (const auto& [peer, data, size] : receives) {
      nccl_.recv(data, size, kByteType, peer, communicator_, stream);
    }
    nccl_.check(nccl_.group_end());
  }

  void run(const Native& call, uintptr_t stream) override { nccl_.check(enqueue(call, stream)); }

 private:
  int enqueue(const Native& call, uintptr_t stream) const {
    const auto& [kind, in, out, count, dtype, op, root] = call;
    const int type = type_of(dtype);
    switch (kind) {
      case Kind::kAllReduce:
        return nccl_.all_reduce(in, out, count, type, op_of(op), communicator_, stream);
      case Kind::kReduceScatter:
        return nccl_.reduce_scatter(in, out, count, type, op_of(op), communicator_, stream);
      case Kind::kReduce:
        return nccl_.reduce(in, out, count, type, op_of(op), root, communicator_, stream);
      case Kind::kAllGather:
        return nccl_.all_gather(in, out, count, type, communicator_, stream);
      default:
        return nccl_.broadcast(in, out, count, type, root, communicator_, stream);
    }
  }

  const Nccl& nccl_ = nccl();
  Handle communicator_ = nullptr;
};

}  // namespace

std::string describe_nccl() { return nccl().name(); }

std::string make_nccl_id() {
  UniqueId id{};
  nccl().check(nccl().unique_id(&id));
  return {id.data(), id.size()};
}

std::unique_ptr<Fabric> start_nccl(const std::string& id, int rank, int size) {
  return std::make_unique<NcclFabric>(id, rank, size);
}

}  // namespace restride
