#pragma once

// Chooses between cached and non-temporal stores into shared memory, by timing both.

#include <chrono>
#include <cstdint>

namespace restride::distributed {

/// Decides whether a rank packs its slot through the cache or past it. Through it is faster while
/// the readers share that cache. Where they do not, as on another die of an EPYC, each store must
/// first take its line back from them, which takes ten times as long as bypassing it. Ranks move
/// between cores, so it times one round of each kind now and then.
class StoreChoice {
 public:
  /// Calls `pack(is_non_temporal)`.
  template <class Pack>
  void run(int64_t size_bytes, const Pack& pack) {
    const uint32_t turn = count_++ % kPeriod;
    if (turn < kFirstTrial || turn > kFirstTrial + 1) return pack(is_non_temporal_);
    const auto start = std::chrono::steady_clock::now();
    pack(turn > kFirstTrial);
    const auto per_byte = Seconds(std::chrono::steady_clock::now() - start) / size_bytes;
    if (turn == kFirstTrial) {
      cached_ = per_byte;
    } else {
      is_non_temporal_ = cached_ > kWorthBypassing * per_byte;
    }
  }

 private:
  using Seconds = std::chrono::duration<double>;

  static constexpr uint32_t kPeriod = 32;
  /// The rounds before it fault their pages in.
  static constexpr uint32_t kFirstTrial = 2;
  /// Bypassing it also makes the readers slower.
  static constexpr double kWorthBypassing = 4;

  uint32_t count_ = 0;
  bool is_non_temporal_ = false;
  Seconds cached_{};
};

}  // namespace restride::distributed
