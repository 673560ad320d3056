#pragma once

// A task's warps on the host. Each lane is a coroutine that runs until it needs the others, and
// lanes that disagree about when that is trap, as they would hang a GPU.

#include <ucontext.h>

#include <functional>

#include "core/numbers/number_cast.h"
#include "tasks/all.h"

namespace restride::tasks {

class EmulatedWarp {
 public:
  using Half = Float16;
  using BFloat = BFloat16;
  static constexpr int kSize = 32;
  static constexpr bool kHasFastSubnormals = true;

  int lane = 0;

  uint32_t shuffle(uint32_t word, int from) const {
    std::array<uint32_t, kSize>& words = state().words[state().round % 2];
    words[lane] = word;
    sync();
    return words[from];
  }
  void sync() const { swapcontext(&state().lanes[lane], &state().scheduler); }
  static int64_t add(int64_t* address, int64_t amount) { return (*address += amount) - amount; }
  static void fence() {}

  static void run(const std::function<void(EmulatedWarp)>& body) {
    State& all = state();
    all.body = &body;
    all.finished = 0;
    for (int i = 0; i < kSize; ++i) prepare(i);
    for (all.round = 0; all.finished == 0; ++all.round) {
      for (all.current = kSize - 1; all.current >= 0; --all.current) {
        swapcontext(&all.scheduler, &all.lanes[all.current]);
      }
    }
    if (all.finished != kSize) __builtin_trap();
  }

 private:
  struct State {
    ucontext_t scheduler;
    std::array<ucontext_t, kSize> lanes;
    std::array<std::array<char, 1 << 16>, kSize> stacks;
    std::array<std::array<uint32_t, kSize>, 2> words;
    const std::function<void(EmulatedWarp)>* body;
    int round;
    int current;
    int finished;
  };

  static State& state() {
    static State all;
    return all;
  }

  static void prepare(int number) {
    ucontext_t& context = state().lanes[number];
    getcontext(&context);
    context.uc_stack = {state().stacks[number].data(), 0, state().stacks[number].size()};
    context.uc_link = &state().scheduler;
    makecontext(&context, start, 0);
  }

  static void start() {
    (*state().body)({state().current});
    ++state().finished;
  }
};

template <class Work>
void run_warps(const uint8_t* argument, uint32_t block) {
  const auto& launched = *reinterpret_cast<const Launched<Work>*>(argument);
  for (int warp = kWarpsPerBlock - 1; warp >= 0; --warp) {
    EmulatedWarp::run([&](EmulatedWarp lanes) {
      launched.run_as(launched.form(), lanes, int64_t{block} * kWarpsPerBlock + warp);
    });
  }
}

}  // namespace restride::tasks
