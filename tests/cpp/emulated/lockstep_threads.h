#pragma once

// A warp's or a block's threads on the host. Each is a coroutine that runs until it needs the
// others, and threads that disagree about when that is trap, as they would hang a GPU.

#include <ucontext.h>

#include <array>
#include <cstdint>

namespace restride::test {

template <int kCount>
class LockstepThreads {
 public:
  static int current() { return state().current; }
  static void sync() { swapcontext(&state().threads[current()], &state().scheduler); }

  static uint32_t exchange(uint32_t word, int from) {
    std::array<uint32_t, kCount>& words = state().words[state().round % 2];
    words[current()] = word;
    sync();
    return words[from];
  }

  /// Calls `body(thread)` for each.
  template <class Body>
  static void run(const Body& body) {
    State& all = state();
    all.body = &body;
    all.finished = 0;
    for (int i = 0; i < kCount; ++i) prepare(i, start<Body>);
    for (all.round = 0; all.finished == 0; ++all.round) {
      for (all.current = kCount - 1; all.current >= 0; --all.current) {
        swapcontext(&all.scheduler, &all.threads[all.current]);
      }
    }
    if (all.finished != kCount) __builtin_trap();
  }

 private:
  struct State {
    ucontext_t scheduler;
    std::array<ucontext_t, kCount> threads;
    std::array<std::array<char, 1 << 16>, kCount> stacks;
    std::array<std::array<uint32_t, kCount>, 2> words;
    const void* body;
    int round;
    int current;
    int finished;
  };

  static State& state() {
    static State all;
    return all;
  }

  static void prepare(int number, void (*function)()) {
    ucontext_t& context = state().threads[number];
    getcontext(&context);
    context.uc_stack = {state().stacks[number].data(), 0, state().stacks[number].size()};
    context.uc_link = &state().scheduler;
    makecontext(&context, function, 0);
  }

  template <class Body>
  static void start() {
    (*static_cast<const Body*>(state().body))(current());
    ++state().finished;
  }
};

}  // namespace restride::test
