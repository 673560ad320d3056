#pragma once

// A task's warps on the host.

#include "core/numbers/number_cast.h"
#include "lockstep_threads.h"
#include "tasks/all.h"

namespace restride::tasks {

class EmulatedWarp {
 public:
  using Half = Float16;
  using BFloat = BFloat16;
  static constexpr int kSize = 32;
  static constexpr bool kHasFastSubnormals = true;

  int lane = 0;

  using Lanes = test::LockstepThreads<kSize>;

  static uint32_t shuffle(uint32_t word, int from) { return Lanes::exchange(word, from); }
  static void sync() { Lanes::sync(); }
  static int64_t add(int64_t* address, int64_t amount) { return (*address += amount) - amount; }
  static void fence() {}
};

template <class Work>
void run_warps(const uint8_t* argument, uint32_t block) {
  const auto& launched = *reinterpret_cast<const Launched<Work>*>(argument);
  for (int warp = kWarpsPerBlock - 1; warp >= 0; --warp) {
    EmulatedWarp::Lanes::run([&](int lane) {
      launched.run_as(launched.form(), EmulatedWarp{lane}, int64_t{block} * kWarpsPerBlock + warp);
    });
  }
}

}  // namespace restride::tasks
