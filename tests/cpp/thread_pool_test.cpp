#include "runtime/device/thread_pool.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <latch>
#include <thread>

#include "support.h"

namespace restride::test {
namespace {

bool covers_once(int64_t total) {
  std::vector<int> visits(total);
  parallel_for(total, 1, [&](RangeSource& ranges) {
    for (Interval range; !(range = ranges.next()).empty();) {
      for (int64_t i = range.begin; i < range.end; ++i) ++visits[i];
    }
  });
  return std::ranges::count(visits, 1) == total;
}

/// Returns only if `threads` threads are inside at once.
void meet(int64_t threads) {
  std::latch everyone(threads);
  std::vector<char> arrived(threads);
  run_on_pool(threads, [&](int64_t worker) {
    if (std::exchange(arrived[worker], 1) == 0) everyone.arrive_and_wait();
  });
}

TEST(ThreadPool, CoversEveryIndexOnce) {
  for (const int64_t threads : {1, 2, 3, 7}) {
    set_num_threads(threads);
    for (int64_t total = 0; total < 300; ++total) ASSERT_TRUE(covers_once(total));
  }
}

TEST(ThreadPool, ServesConcurrentAndNestedCallers) {
  set_num_threads(4);
  std::atomic<int> failures = 0;
  {
    std::vector<std::jthread> callers(3);
    for (std::jthread& caller : callers) {
      caller = std::jthread([&] {
        for (int i = 0; i < 200; ++i)
          parallel_for(8, 1, [&](RangeSource&) { failures += covers_once(50) ? 0 : 1; });
      });
    }
  }
  EXPECT_EQ(failures, 0);
}

TEST(ThreadPool, PassesAWorkersExceptionOnAndStaysUsable) {
  std::atomic<bool> thrown = false;
  const auto fail_in_worker = [&](int64_t worker) {
    if (worker == 0) return thrown.wait(false);
    thrown = true;
    thrown.notify_all();
    throw ValueError("from a worker");
  };
  EXPECT_EQ(message_of([&] { run_on_pool(2, fail_in_worker); }), "from a worker");
  meet(3);
}

TEST(ThreadPool, AForkedChildGetsWorkersOfItsOwn) {
  meet(3);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    meet(3);
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace restride::test
