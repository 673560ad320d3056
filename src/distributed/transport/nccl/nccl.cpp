#include "distributed/transport/nccl/nccl.h"

#include <cstring>
#include <future>
#include <mutex>

#include "core/system/settings.h"
#include "core/system/shared_library.h"
#include "distributed/transport/nccl/nccl_abi.h"
#include "runtime/device/library_folders.h"
#include "runtime/device/runtime.h"
#include "runtime/device/thread_pool.h"

namespace restride::distributed {
namespace {

using nccl::Handle;
using nccl::UniqueId;
static_assert(sizeof(UniqueId) == kNcclIdBytes);

/// The copy that PyTorch has loaded, or would load, comes first: a process can only have one.
SharedLibrary open_nccl() {
  constexpr const char* kName = "libnccl.so.2";
  if (!settings().nccl.empty()) return SharedLibrary(settings().nccl);
  if (dlopen(kName, RTLD_NOW | RTLD_NOLOAD) == nullptr) {
    for (const std::string& packages : runtime::library_folders()) {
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
    const std::string cause =
        fmt::format("{} failed: {} ({})", name(), error_text(result), escape(last_error(nullptr)));
    if (result == nccl::kRemoteError) fail<PeerLostError>("a rank is lost: {}", cause);
    throw DeviceError(cause);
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

/// Its communicator does not block, which lets another thread abort it safely at any time.
class NcclTransport final : public runtime::DeviceTransport {
 public:
  explicit NcclTransport(NcclOptions options) : options_(std::move(options)) {}
  ~NcclTransport() override {
    if (!fork_.has_forked()) NcclTransport::abort();  // NCCL's threads are not in a child
  }
  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;

  void connect() {
    UniqueId id{};
    std::memcpy(id.data(), options_.id.data(), std::min(options_.id.size(), id.size()));
    nccl::Config config;
    submit([&] { return nccl_.init(&communicator_, options_.size, id, options_.rank, &config); });
  }

  std::string name() const override { return nccl_.name(); }

  void transfer(std::string_view /*op*/, std::span<const Buffer> sends,
                std::span<const Buffer> receives, runtime::Queue& queue) override {
    const uintptr_t stream = queue.handle();
    submit([&] {
      nccl_.check(nccl_.group_start());
      // A group that is left open would swallow this thread's later calls. Its end has the errors.
      for (const auto& [peer, bytes] : sends) {
        nccl_.send(bytes.data_ptr(), bytes.numel(), nccl::kByteType, number_of(peer), communicator_,
                   stream);
      }
      for (const auto& [peer, bytes] : receives) {
        nccl_.recv(bytes.data_ptr(), bytes.numel(), nccl::kByteType, number_of(peer), communicator_,
                   stream);
      }
      return nccl_.group_end();
    });
  }

  void run(std::string_view /*op*/, const plan::NativeCollective& call, const Tensor& input,
           const Tensor& output, runtime::Queue& queue) override {
    // NCCL wants both pointers on every rank.
    const Tensor& in = input.numel() > 0 ? input : output;
    const Tensor& out = output.numel() > 0 ? output : input;
    const int64_t count = std::min(in.numel(), out.numel()) / itemsize(call.dtype);
    submit([&] { return enqueue(call, in.data_ptr(), out.data_ptr(), count, queue.handle()); });
  }

  void check() override { is_ready(); }

  /// On a thread of its own, because NCCL then waits for every graph that holds one of its kernels.
  void abort() override {
    {
      const std::scoped_lock lock(mutex_);
      if (std::exchange(is_aborted_, true) || communicator_ == nullptr) return;
    }
    const auto done = std::make_shared<std::promise<void>>();
    const std::future<void> ended = done->get_future();
    runtime::start_thread([done, &library = nccl_, handle = communicator_,
                           runtime = options_.runtime, device = options_.device] {
      runtime->backend().call_on(device, [&] { library.abort(handle); });
      done->set_value();
    });
    ended.wait_for(std::chrono::seconds(2));
  }

 private:
  int number_of(int peer) const { return options_.is_pair ? 1 - options_.rank : peer; }

  bool is_ready() {
    const std::scoped_lock lock(mutex_);
    if (is_aborted_) throw DeviceError("NCCL has been stopped");
    int state = 0;
    nccl_.check(nccl_.status(communicator_, &state));
    nccl_.check(state);
    return state == 0;
  }

  /// Returns once the call is on its stream.
  void submit(FunctionRef<int()> call) {
    options_.runtime->backend().call_on(options_.device, [&] {
      const std::scoped_lock lock(mutex_);
      if (is_aborted_) throw DeviceError("NCCL has been stopped");
      nccl_.check(call());
    });
    options_.wait_until([&] { return is_ready(); });
  }

  int enqueue(const plan::NativeCollective& call, const void* in, void* out, int64_t count,
              uintptr_t stream) const {
    const int type = type_of(call.dtype);
    const int op = op_of(call.op);
    switch (call.kind) {
      case plan::CollectiveKind::kAllReduce:
        return nccl_.all_reduce(in, out, count, type, op, communicator_, stream);
      case plan::CollectiveKind::kReduceScatter:
        return nccl_.reduce_scatter(in, out, count, type, op, communicator_, stream);
      case plan::CollectiveKind::kReduce:
        return nccl_.reduce(in, out, count, type, op, call.root, communicator_, stream);
      case plan::CollectiveKind::kAllGather:
        return nccl_.all_gather(in, out, count, type, communicator_, stream);
      default:
        return nccl_.broadcast(in, out, count, type, call.root, communicator_, stream);
    }
  }

  const Nccl& nccl_ = loaded_nccl();
  NcclOptions options_;
  ForkDetector fork_;
  std::mutex mutex_;
  Handle communicator_ = nullptr;
  bool is_aborted_ = false;
};

}  // namespace

std::string describe_nccl() { return loaded_nccl().name(); }

std::string make_nccl_id() {
  UniqueId id{};
  loaded_nccl().check(loaded_nccl().unique_id(&id));
  return {id.data(), id.size()};
}

std::shared_ptr<runtime::DeviceTransport> connect_nccl(NcclOptions options) {
  auto transport = std::make_shared<NcclTransport>(std::move(options));
  transport->connect();
  return transport;
}

}  // namespace restride::distributed
