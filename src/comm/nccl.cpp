#include <cstring>

#include "comm/fabric.h"
#include "comm/nccl_abi.h"
#include "core/settings.h"
#include "core/shared_library.h"
#include "runtime/library_folders.h"

namespace restride {
namespace {

using Kind = Collective::Kind;
using nccl::Handle;
using nccl::UniqueId;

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

struct Nccl : nccl::Functions {
  Nccl() {
    const SharedLibrary library = open_nccl();
    library.find(get_version, "ncclGetVersion");
    get_version(&version);
    if (version < nccl::kOldestVersion) fail<DeviceError>("{} is older than 2.18", name());
#define RESTRIDE_FIND(Result, name, symbol, ...) library.find(name, #symbol);
    RESTRIDE_NCCL_FUNCTIONS(RESTRIDE_FIND)
#undef RESTRIDE_FIND
  }

  std::string name() const {
    return fmt::format("NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  }
  void check(int result) const {
    if (result == 0 || result == nccl::kInProgress) return;
    fail<DeviceError>("{} failed: {} ({})", name(), error_text(result),
                      escape(last_error(nullptr)));
  }

  int version = 0;
};

const Nccl& loaded_nccl() {
  return process_wide([] { return Nccl(); });
}

int type_of(DType dtype) {
  return static_cast<int>(std::ranges::find(nccl::kTypes, dtype) - nccl::kTypes.begin());
}

int op_of(ReduceOp op) {
  return static_cast<int>(std::ranges::find(nccl::kOps, op) - nccl::kOps.begin());
}

class NcclFabric final : public Fabric {
 public:
  NcclFabric(const std::string& id, int rank, int size) {
    UniqueId bytes{};
    std::memcpy(bytes.data(), id.data(), std::min(id.size(), bytes.size()));
    nccl::Config config;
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
      nccl_.send(data, size, nccl::kByteType, peer, communicator_, stream);
    }
    for (const auto& [peer, data, size] : receives) {
      nccl_.recv(data, size, nccl::kByteType, peer, communicator_, stream);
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

  const Nccl& nccl_ = loaded_nccl();
  Handle communicator_ = nullptr;
};

}  // namespace

std::string describe_nccl() { return loaded_nccl().name(); }

std::string make_nccl_id() {
  UniqueId id{};
  loaded_nccl().check(loaded_nccl().unique_id(&id));
  return {id.data(), id.size()};
}

std::unique_ptr<Fabric> start_nccl(const std::string& id, int rank, int size) {
  return std::make_unique<NcclFabric>(id, rank, size);
}

}  // namespace restride
