#include "runtime/device/thread_pool.h"

#include <dlfcn.h>
#include <hwy/cache_control.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <csignal>
#include <exception>
#include <thread>
#include <utility>
#include <vector>

#include "core/arithmetic.h"
#include "core/system/process_wide.h"
#include "restride/runtime/process.h"

namespace restride::runtime {
namespace {

/// A word that threads can wait on. std::atomic::wait keeps a process-wide table that a forked
/// child would inherit mid-update.
class Signal {
 public:
  std::atomic<uint32_t> word{0};

  void wait_while(uint32_t value) {
    // Spinning bridges back-to-back calls, which waking a sleeper would delay by about as long.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
    while (word.load() == value) {
      if (std::chrono::steady_clock::now() < deadline) {
        hwy::Pause();
        continue;
      }
      ++sleepers_;
      syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, nullptr, nullptr, 0);
      --sleepers_;
    }
  }

  void wake_all() {
    if (sleepers_.load() > 0) {
      syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
    }
  }

 private:
  std::atomic<int> sleepers_{0};
};

/// What a compiler calls for `#pragma omp parallel`.
using OpenMpParallel = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);

thread_local bool wants_openmp = false;

class ThreadPool {
 public:
  ThreadPool() { inside_.word = kClosed; }

  void run(int64_t threads, FunctionRef<void(int64_t)> work) {
    if (busy_.exchange(true, std::memory_order_acquire)) {
      work(0);
      return;
    }
    work_ = &work;
    threads_ = threads;
    if (!wants_openmp || !run_on_openmp()) run_on_workers();
    const std::exception_ptr error = std::exchange(error_, nullptr);
    failed_ = false;
    busy_.store(false, std::memory_order_release);
    if (error) std::rethrow_exception(error);
  }

 private:
  static constexpr uint32_t kClosed = 1U << 31;

  void run_on_workers() {
    grow(threads_ - 1);
    inside_.word = 0;  // opens the round, and publishes `work_` and `threads_`
    ++round_.word;
    round_.wake_all();

    call(0);
    inside_.word |= kClosed;
    for (uint32_t seen = 0; (seen = inside_.word) != kClosed;) inside_.wait_while(seen);
  }

  bool run_on_openmp() {
    static const auto kParallel =
        reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
    static const auto kNumber =
        reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_thread_num"));
    if (kParallel == nullptr || kNumber == nullptr) return false;
    const auto serve_once = [](void* data) {
      auto& pool = *static_cast<ThreadPool*>(data);
      if (kNumber() < pool.threads_) pool.call(kNumber());
    };
    kParallel(serve_once, this, 0, 0);  // the whole team, because a smaller one would end threads
    return true;
  }

  void call(int64_t worker) {
    try {
      (*work_)(worker);
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  bool enter() {
    uint32_t seen = inside_.word;
    while ((seen & kClosed) == 0) {
      if (inside_.word.compare_exchange_weak(seen, seen + 1)) return true;
    }
    return false;
  }

  /// A slow worker can enter one round twice. It then finds no work left, which is harmless.
  [[noreturn]] void serve(int64_t worker, uint32_t round) {
    pthread_setname_np(pthread_self(), "restride");
    while (true) {
      round_.wait_while(round);
      round = round_.word;
      if (!enter()) continue;
      if (worker < threads_) call(worker);
      if (--inside_.word == kClosed) inside_.wake_all();
    }
  }

  void grow(int64_t workers) {
    if (workers_ >= workers) return;
    try {
      for (; workers_ < workers; ++workers_) {
        start_thread(
            [this, worker = workers_ + 1, round = round_.word.load()] { serve(worker, round); });
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): fewer threads still finish
    }
  }

  std::atomic<bool> busy_{false};
  int64_t workers_ = 0;
  const FunctionRef<void(int64_t)>* work_ = nullptr;
  int64_t threads_ = 0;
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
  alignas(64) Signal round_;
  alignas(64) Signal inside_;  // the workers in this round, and kClosed once no more may enter
};

ThreadPool& pool() {
  return process_wide([] { return ThreadPool(); });
}

/// A forked child has none of the workers: it starts over, in place.
[[gnu::constructor]] void restart_pool_in_children() {
  pthread_atfork(nullptr, nullptr, [] { new (&pool()) ThreadPool; });
}

}  // namespace

void start_thread(std::function<void()> work) {
  sigset_t blocked;
  sigset_t previous;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_BLOCK, &blocked, &previous);
  const auto restore = [](const sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(restore)> restored(&previous, restore);
  std::thread(std::move(work)).detach();
}

OpenMpScope::OpenMpScope() : was_open_(std::exchange(wants_openmp, true)) {}
OpenMpScope::~OpenMpScope() { wants_openmp = was_open_; }

void run_on_pool(int64_t threads, FunctionRef<void(int64_t)> work) {
  if (threads <= 1) {
    work(0);
  } else {
    pool().run(threads, work);
  }
}

Interval RangeSource::next() {
  for (; exhausted_ < shares_.size(); ++exhausted_) {
    Share& share = shares_[(own_ + exhausted_) % shares_.size()];
    const int64_t begin = share.next.fetch_add(step_, std::memory_order_relaxed);
    if (begin < share.end) return {begin, std::min(begin + step_, share.end)};
  }
  return {};
}

void parallel_for(int64_t total, int64_t grain, FunctionRef<void(RangeSource&)> work) {
  const int64_t threads = total < 2 * grain ? 1 : std::min(get_num_threads(), total / grain);
  if (threads == 1) {
    RangeSource::Share all{0, total};
    RangeSource ranges({&all, 1}, 0, total);
    work(ranges);
    return;
  }
  std::vector<RangeSource::Share> shares(threads);
  for (int64_t i = 0; i < threads; ++i) {
    const Interval share = chunk(total, threads, i);
    shares[i].next = share.begin;
    shares[i].end = share.end;
  }
  const int64_t step = std::max(grain, total / threads / 32);
  run_on_pool(threads, [&](int64_t worker) {
    RangeSource ranges(shares, worker, step);
    work(ranges);
  });
}

}  // namespace restride::runtime
