// MPI as a Transport.

#include <cstdlib>
#include <thread>

#include "comm/connect.h"
#include "comm/mpi_abi.h"
#include "core/process_wide.h"
#include "core/shared_library.h"

namespace restride {
namespace {

using Launcher = LaunchedJob::Launcher;

SharedLibrary open_mpi(Launcher launcher) {
  std::vector<std::string> names;
  if (launcher != Launcher::kMpich) names = {"libmpi.so.40"};
  if (launcher != Launcher::kOpenMpi) names.insert(names.end(), {"libmpi.so.12", "libmpich.so.12"});
  if (!settings().mpi.empty()) names = {settings().mpi};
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
      : name_(name_of(library)), byte_(constants.byte) {
#define RESTRIDE_FIND(name, symbol, ...) library.find(api_.name, #symbol);
    RESTRIDE_MPI_FUNCTIONS(RESTRIDE_FIND)
#undef RESTRIDE_FIND
    const auto check = [&](const char* symbol, int result) {
      if (result != 0) fail<Error>("init: {} failed in {}", symbol, name_);
    };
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
    return std::make_unique<Pending>(*this, api_.isend, buffer, peer, tag);
  }
  std::unique_ptr<Request> recv(const Tensor& buffer, int64_t peer, int64_t tag) override {
    return std::make_unique<Pending>(*this, api_.irecv, buffer, peer, tag);
  }

 private:
  using Post = decltype(mpi::Functions<Handle>::isend);

  class Pending final : public Request {
   public:
    Pending(Mpi& mpi, Post post, const Tensor& buffer, int64_t peer, int64_t tag)
        : mpi_(mpi), buffer_(buffer), is_receive_(post == mpi.api_.irecv) {
      const std::unique_lock lock = mpi.enter();
      error_ = post(buffer.data_ptr(), static_cast<int>(buffer.numel()), mpi.byte_,
                    static_cast<int>(peer), static_cast<int>(tag), mpi.communicator_, &request_);
    }

    ~Pending() override {
      if (is_done_ != 0 || error_ != 0 || mpi_.fork_.has_forked()) return;
      const std::scoped_lock lock(mpi_.mutex_);
      if (mpi_.has_ended()) return;
      if (is_receive_) mpi_.api_.cancel(&request_);
      mpi_.api_.free(&request_);
      mpi_.abandoned_.push_back(std::move(buffer_));
    }
    Pending(const Pending&) = delete;
    Pending& operator=(const Pending&) = delete;

    bool wait(Seconds timeout) override {
      for (Patience patience(timeout); !test();) {
        if (patience.waited() >= timeout) return false;
        // Only a call makes progress, so naps stay short.
        if (!patience.spin()) std::this_thread::sleep_for(Seconds(5e-5));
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
    bool is_receive_;
    Handle request_{};
    int is_done_ = 0;
    int error_ = 0;
  };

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
  Handle byte_;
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
  const auto [world, byte, errors_return] = mpi::kOpenMpiSymbols;
  return new Mpi<void*>(library, {symbol(world), symbol(byte), symbol(errors_return)});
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

}  // namespace restride
