#include "distributed/transport/mpi/mpi.h"

#include <cstdlib>
#include <mutex>
#include <thread>

#include "core/numbers/dtype_traits.h"
#include "core/system/fork.h"
#include "core/system/process_wide.h"
#include "core/system/shared_library.h"
#include "distributed/transport/mpi/mpi_abi.h"
#include "distributed/transport/waiting.h"

namespace restride::distributed {
namespace {

using Launcher = LaunchedJob::Launcher;

SharedLibrary open_mpi(Launcher launcher) {
  std::vector<std::string> names;
  if (launcher != Launcher::kMpich) names = {"libmpi.so.40"};
  if (launcher != Launcher::kOpenMpi) names.insert(names.end(), {"libmpi.so.12", "libmpich.so.12"});
  if (!settings().mpi.empty()) names = {settings().mpi};
  // srun does not say which MPI is meant, but the program may have: a process can only have one.
  std::ranges::stable_partition(names, [](const std::string& name) {
    return dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD) != nullptr;
  });
  std::string first_error;
  for (const std::string& name : names) {
    try {
      // Open MPI's plug-ins look for its symbols in the process.
      return SharedLibrary(name, RTLD_GLOBAL);
    } catch (const DeviceError& error) {
      if (first_error.empty()) first_error = error.what();
    }
  }
  fail<Error>("MPI is missing: install it, or set RESTRIDE_MPI to its library's path ({})",
              first_error);
}

std::string name_of(const SharedLibrary& library) {
  return library.address_of(mpi::kOpenMpiSymbols.world) != nullptr ? "Open MPI" : "MPICH";
}

template <class Handle>
class Mpi final : public Transport {
 public:
  Mpi(const SharedLibrary& library, mpi::Constants<Handle> constants)
      : name_(name_of(library)), constants_(constants) {
#define RESTRIDE_FIND(name, symbol, ...) library.find(api_.name, #symbol);
    RESTRIDE_MPI_FUNCTIONS(RESTRIDE_FIND)
#undef RESTRIDE_FIND
    if (has_ended()) fail<Error>("init: the program has finalized MPI");
    int is_started = 0;
    int level = 0;
    check("MPI_Initialized", api_.initialized(&is_started));
    if (is_started == 0) {
      check("MPI_Init_thread", api_.init_thread(nullptr, nullptr, mpi::kThreadMultiple, &level));
      on_exit(finish, this);
    }
    check("MPI_Query_thread", api_.query_thread(&level));
    if (level < mpi::kThreadSerialized) {
      fail<Error>("init: MPI was started with thread level {}; it needs MPI_THREAD_SERIALIZED",
                  level);
    }
    is_multiple_ = level == mpi::kThreadMultiple;
    check("MPI_Comm_dup", api_.duplicate(constants.world, &communicator_));
    check("MPI_Comm_set_errhandler",
          api_.set_error_handler(communicator_, constants.errors_return));
    check("MPI_Comm_rank", api_.rank(communicator_, &rank_));
    check("MPI_Comm_size", api_.size(communicator_, &size_));
  }

  std::string name() const override { return name_; }
  int64_t rank() const override { return rank_; }
  int64_t size() const override { return size_; }

  std::unique_ptr<Request> send(const Tensor& buffer, int64_t peer, int64_t tag) override {
    return post(Operation::kSend, buffer, peer, tag);
  }
  std::unique_ptr<Request> recv(const Tensor& buffer, int64_t peer, int64_t tag) override {
    return post(Operation::kReceive, buffer, peer, tag);
  }

  /// At a lower level, the program's own calls of MPI could meet those of our threads.
  bool allows_background_threads() const override { return is_multiple_; }
  bool has_sums() const override { return true; }

  std::unique_ptr<Summer> make_summer(std::span<const int64_t> ranks, uint64_t id) override {
    const std::vector<int> members(ranks.begin(), ranks.end());
    std::unique_lock lock = enter();
    // It blocks, and other threads' messages must go on meanwhile.
    if (is_multiple_) lock.unlock();
    Handle all{};
    Handle some{};
    Handle communicator{};
    check("MPI_Comm_group", api_.group_of(communicator_, &all));
    check("MPI_Group_incl",
          api_.subgroup(all, static_cast<int>(members.size()), members.data(), &some));
    const int result =
        api_.create(communicator_, some, static_cast<int>(id % 32768), &communicator);
    api_.free_group(&some);
    api_.free_group(&all);
    check("MPI_Comm_create_group", result);
    check("MPI_Comm_set_errhandler",
          api_.set_error_handler(communicator, constants_.errors_return));
    return std::make_unique<MpiSummer>(*this, communicator);
  }

 private:
  enum class Operation : uint8_t { kSend, kReceive, kCollective };

  class Pending final : public Request {
   public:
    Pending(Mpi& mpi, Tensor buffer, Operation operation, FunctionRef<int(Handle*)> start)
        : mpi_(mpi), buffer_(std::move(buffer)), operation_(operation) {
      const std::unique_lock lock = mpi.enter();
      error_ = start(&request_);
    }

    ~Pending() override {
      if (is_done_ != 0 || error_ != 0 || mpi_.fork_.has_forked()) return;
      const std::scoped_lock lock(mpi_.mutex_);
      if (mpi_.has_ended()) return;
      if (operation_ == Operation::kReceive) mpi_.api_.cancel(&request_);
      // MPI forbids freeing the request of a collective.
      if (operation_ != Operation::kCollective) mpi_.api_.free(&request_);
      mpi_.abandoned_.push_back(std::move(buffer_));
    }
    Pending(const Pending&) = delete;
    Pending& operator=(const Pending&) = delete;

    bool wait(Seconds timeout) override {
      for (Backoff backoff(timeout); !test();) {
        if (backoff.waited() >= timeout) return false;
        // Only a call makes progress, so naps stay short.
        if (!backoff.spin()) std::this_thread::sleep_for(Seconds(5e-5));
      }
      return true;
    }

   private:
    bool test() {
      mpi::StatusSpace status{};
      const std::unique_lock lock = mpi_.enter();
      if (error_ == 0 && is_done_ == 0)
        error_ = mpi_.api_.test(&request_, &is_done_, status.data());
      if (error_ != 0) fail<PeerLostError>("{} reports error {}", mpi_.name_, error_);
      return is_done_ != 0;
    }

    Mpi& mpi_;
    Tensor buffer_;
    Operation operation_;
    Handle request_{};
    int is_done_ = 0;
    int error_ = 0;
  };

  class MpiSummer final : public Summer {
   public:
    MpiSummer(Mpi& mpi, Handle communicator) : mpi_(mpi), communicator_(communicator) {}
    ~MpiSummer() override {
      if (mpi_.fork_.has_forked()) return;
      const std::scoped_lock lock(mpi_.mutex_);
      if (!mpi_.has_ended()) mpi_.api_.free_communicator(&communicator_);
    }
    MpiSummer(const MpiSummer&) = delete;
    MpiSummer& operator=(const MpiSummer&) = delete;

    std::unique_ptr<Request> sum(const Tensor& values) override {
      const mpi::Constants<Handle>& known = mpi_.constants_;
      const bool is_wide = itemsize(values.dtype()) == 8;
      const Handle type = is_integer(values.dtype()) ? (is_wide ? known.int64 : known.int32)
                                                     : (is_wide ? known.float64 : known.float32);
      const intptr_t in_place =
          std::is_pointer_v<Handle> ? mpi::kOpenMpiInPlace : mpi::kMpichInPlace;
      return std::make_unique<Pending>(mpi_, values, Operation::kCollective, [&](Handle* request) {
        return mpi_.api_.iallreduce(std::bit_cast<void*>(in_place), values.data_ptr(),
                                    static_cast<int>(values.numel()), type, known.sum,
                                    communicator_, request);
      });
    }

   private:
    Mpi& mpi_;
    Handle communicator_;
  };

  std::unique_ptr<Request> post(Operation operation, const Tensor& buffer, int64_t peer,
                                int64_t tag) {
    return std::make_unique<Pending>(*this, buffer, operation, [&](Handle* request) {
      return (operation == Operation::kSend ? api_.isend : api_.irecv)(
          buffer.data_ptr(), static_cast<int>(buffer.numel()), constants_.byte,
          static_cast<int>(peer), static_cast<int>(tag), communicator_, request);
    });
  }

  void check(const char* symbol, int result) const {
    if (result != 0) fail<Error>("{} failed in {}", symbol, name_);
  }

  bool has_ended() const {
    int answer = 0;
    api_.finalized(&answer);
    return answer != 0;
  }

  /// MPI aborts the process if it is called too late.
  std::unique_lock<std::mutex> enter() {
    std::unique_lock lock(mutex_);
    if (has_ended()) fail<Error>("the program has finalized MPI");
    return lock;
  }

  /// Finalizing waits for all ranks. After a failure it is left out, and the launcher ends the job.
  static void finish(int status, void* argument) {
    Mpi& self = *static_cast<Mpi*>(argument);
    if (status != 0 || self.fork_.has_forked()) return;
    const std::scoped_lock lock(self.mutex_);
    if (!self.has_ended()) self.api_.finalize();
  }

  std::string name_;
  mpi::Constants<Handle> constants_;
  bool is_multiple_ = false;
  Handle communicator_{};
  int rank_ = 0;
  int size_ = 0;
  ForkDetector fork_;
  std::mutex mutex_;
  /// MPI may still use them.
  std::vector<Tensor> abandoned_;
  mpi::Functions<Handle> api_;
};

/// It is never destroyed, because the exit handler uses it.
Transport* start_mpi(Launcher launcher) {
  const SharedLibrary library = open_mpi(launcher);
  // A program that links MPI may hold the only copies of these that the library uses.
  const auto symbol = [](const char* name) { return dlsym(RTLD_DEFAULT, name); };
  if (name_of(library) == "MPICH") return new Mpi<int>(library, mpi::kMpichConstants);
  const auto [world, byte, errors_return, sum, float32, float64, int32, int64] =
      mpi::kOpenMpiSymbols;
  return new Mpi<void*>(library, {symbol(world), symbol(byte), symbol(errors_return), symbol(sum),
                                  symbol(float32), symbol(float64), symbol(int32), symbol(int64)});
}

}  // namespace

std::shared_ptr<Transport> mpi_transport(Launcher launcher) {
  try {
    return {std::shared_ptr<void>(), process_wide([&] { return start_mpi(launcher); })};
  } catch (const Error& error) {
    const std::string_view message = error.what();
    fail<Error>("{}{}", message.starts_with("init") ? "" : "init: ", message);
  }
}

}  // namespace restride::distributed
