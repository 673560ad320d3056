// MPI as a Transport. It is loaded on first use, so both of its binary interfaces are declared
// here: Open MPI's handles are the addresses of symbols, and those of MPICH and its kin are
// numbers.

#include <array>
#include <cstdlib>
#include <thread>

#include "comm/connect.h"
#include "core/process_wide.h"
#include "core/shared_library.h"

namespace restride {
namespace {

using Launcher = LaunchedJob::Launcher;

constexpr int kThreadSerialized = 2;
constexpr int kThreadMultiple = 3;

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
  return library.address_of("ompi_mpi_comm_world") != nullptr ? "Open MPI" : "MPICH";
}

template <class Handle>
class Mpi final : public Transport {
 public:
  struct Constants {
    Handle world;
    Handle byte;
    Handle errors_return;
  };

  Mpi(const SharedLibrary& library, Constants constants)
      : name_(name_of(library)), byte_(constants.byte) {
    library.find(isend_, "MPI_Isend");
    library.find(irecv_, "MPI_Irecv");
    library.find(test_, "MPI_Test");
    library.find(cancel_, "MPI_Cancel");
    library.find(free_, "MPI_Request_free");
    library.find(finalized_, "MPI_Finalized");
    library.find(finalize_, "MPI_Finalize");
    const auto call = [&]<class... Args>(const char* symbol, Args... args) {
      int (*function)(Args...) = nullptr;
      library.find(function, symbol);
      if (function(args...) != 0) fail<Error>("init: {} failed in {}", symbol, name_);
    };
    if (has_ended()) fail<Error>("init: the program has finalized MPI");
    int is_started = 0;
    int level = 0;
    call("MPI_Initialized", &is_started);
    if (is_started == 0) {
      call("MPI_Init_thread", static_cast<int*>(nullptr), static_cast<char***>(nullptr),
           kThreadMultiple, &level);
      on_exit(finish, this);
    }
    call("MPI_Query_thread", &level);
    if (level < kThreadSerialized) {
      fail<Error>("init: MPI was started with thread level {}; it needs MPI_THREAD_SERIALIZED",
                  level);
    }
    call("MPI_Comm_dup", constants.world, &communicator_);
    call("MPI_Comm_set_errhandler", communicator_, constants.errors_return);
    call("MPI_Comm_rank", communicator_, &rank_);
    call("MPI_Comm_size", communicator_, &size_);
  }

  std::string name() const override { return name_; }
  int64_t rank() const override { return rank_; }
  int64_t size() const override { return size_; }

  std::unique_ptr<Request> send(const Tensor& buffer, int64_t peer, int64_t tag) override {
    return std::make_unique<Pending>(*this, isend_, buffer, peer, tag);
  }
  std::unique_ptr<Request> recv(const Tensor& buffer, int64_t peer, int64_t tag) override {
    return std::make_unique<Pending>(*this, irecv_, buffer, peer, tag);
  }

 private:
  using Post = int (*)(void*, int, Handle, int, int, Handle, Handle*);

  class Pending final : public Request {
   public:
    Pending(Mpi& mpi, Post post, const Tensor& buffer, int64_t peer, int64_t tag)
        : mpi_(mpi), buffer_(buffer), is_receive_(post == mpi.irecv_) {
      const std::unique_lock lock = mpi.enter();
      error_ = post(buffer.data_ptr(), static_cast<int>(buffer.numel()), mpi.byte_,
                    static_cast<int>(peer), static_cast<int>(tag), mpi.communicator_, &request_);
    }

    ~Pending() override {
      if (is_done_ != 0 || error_ != 0 || mpi_.fork_.has_forked()) return;
      const std::scoped_lock lock(mpi_.mutex_);
      if (mpi_.has_ended()) return;
      if (is_receive_) mpi_.cancel_(&request_);
      mpi_.free_(&request_);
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
      std::array<int64_t, 8> status{};
      const std::unique_lock lock = mpi_.enter();
      if (error_ == 0 && is_done_ == 0) error_ = mpi_.test_(&request_, &is_done_, status.data());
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
    finalized_(&answer);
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
    if (!self.has_ended()) self.finalize_();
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
  Post isend_ = nullptr;
  Post irecv_ = nullptr;
  int (*test_)(Handle*, int*, void*) = nullptr;
  int (*cancel_)(Handle*) = nullptr;
  int (*free_)(Handle*) = nullptr;
  int (*finalized_)(int*) = nullptr;
  int (*finalize_)() = nullptr;
};

/// It is never destroyed, because the exit handler uses it.
Transport* start_mpi(Launcher launcher) {
  const SharedLibrary library = open_mpi(launcher);
  // A program that links MPI may hold the only copies of these that the library uses.
  const auto symbol = [](const char* name) { return dlsym(RTLD_DEFAULT, name); };
  if (name_of(library) == "MPICH")
    return new Mpi<int>(library, {0x44000000, 0x4c00010d, 0x54000001});
  return new Mpi<void*>(library, {symbol("ompi_mpi_comm_world"), symbol("ompi_mpi_byte"),
                                  symbol("ompi_mpi_errors_return")});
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
