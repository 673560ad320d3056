#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdio>

#include "distributed/bootstrap/connect.h"
#include "distributed/watchdog.h"
#include "restride/runtime/process.h"

namespace restride {
namespace {

/// Once a rank has failed, the others have this long to notice and to end.
constexpr Seconds kGrace{5};
/// The exit status of a rank that failed only because another did.
constexpr int kFollowed = 2;

/// A forked rank. It is killed if it is still running when this goes.
struct Child {
  Child() = default;
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (pid <= 0) return;
    kill(pid, SIGKILL);
    waitpid(pid, nullptr, 0);
  }

  pid_t pid = 0;
  Descriptor report;
};

[[noreturn]] void run_rank(FunctionRef<void()> work, const Descriptor& report) {
  int status = 1;
  std::string message = "an exception of unknown type";
  try {
    work();
    status = 0;
  } catch (const std::exception& error) {
    message = error.what();
    if (dynamic_cast<const PeerLostError*>(&error) != nullptr) status = kFollowed;
  } catch (...) {  // NOLINT(bugprone-empty-catch): it must not reach the parent's frames
  }
  // No more than a pipe takes without blocking.
  if (status != 0)
    std::ignore = write(report.get(), message.data(), std::min<size_t>(message.size(), PIPE_BUF));
  std::fflush(nullptr);
  _exit(status);
}

std::string cause_of(const Child& child, int status) {
  if (WIFSIGNALED(status)) return fmt::format("it was killed by signal {}", WTERMSIG(status));
  std::array<char, PIPE_BUF> text{};
  const ssize_t size = read(child.report.get(), text.data(), text.size());
  return size > 0 ? std::string(text.data(), size)
                  : fmt::format("its status is {}", WEXITSTATUS(status));
}

}  // namespace

void spawn(const std::function<void(const Group&)>& function, int64_t count, Seconds timeout) {
  distributed::check_spawn(count, timeout);
  const std::string name = distributed::random_name();
  const pid_t parent = getpid();
  const int64_t threads = std::max<int64_t>(get_num_threads() / count, 1);
  std::vector<Child> children(count);
  std::fflush(nullptr);
  for (int64_t rank = 0; rank < count; ++rank) {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) cannot("make a pipe to a rank");
    children[rank].report = Descriptor(ends[0]);
    const Descriptor report(ends[1]);
    children[rank].pid = fork();
    if (children[rank].pid < 0) cannot("start a rank");
    if (children[rank].pid > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);
    run_rank(
        [&] {
          set_num_threads(threads);
          const Group group = distributed::connect_by_name(name, {rank, count, timeout});
          function(group);
          distributed::finish_device_calls();
        },
        report);
  }

  std::string failure;
  bool is_first_cause = false;
  distributed::Backoff grace(kGrace);
  for (int64_t left = count; left > 0 && (failure.empty() || !grace.has_run_out());) {
    poll(nullptr, 0, 5);
    for (Child& child : children) {
      int status = 0;
      if (child.pid <= 0 || waitpid(child.pid, &status, WNOHANG) == 0) continue;
      child.pid = 0;
      --left;
      if (status == 0 || is_first_cause) continue;
      is_first_cause = !WIFEXITED(status) || WEXITSTATUS(status) != kFollowed;
      if (!is_first_cause && !failure.empty()) continue;
      failure =
          fmt::format("rank {} failed: {}", &child - children.data(), cause_of(child, status));
    }
  }
  if (!failure.empty()) fail<Error>("spawn: {}", failure);
}

void distributed::check_spawn(int64_t count, Seconds timeout) {
  RESTRIDE_CHECK(1 <= count && count <= distributed::kMaxRanksOnHost,
                 "spawn: {} ranks is outside [1, {}]", count, distributed::kMaxRanksOnHost);
  distributed::check_timeout("spawn", timeout);
}

}  // namespace restride
