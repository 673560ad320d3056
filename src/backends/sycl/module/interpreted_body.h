#pragma once

// The body that serves every formula, since SYCL kernels are compiled ahead of time.

#include "backends/gpu/kernels/kernel.h"
#include "backends/sycl/module/registers.h"

namespace restride::gpu {

/// Runs the micro-ops that a job has in place of constants.
template <bool kHasFp64, bool kTiled, int kLaneCount>
struct InterpretedBody {
  static constexpr bool kIsTiled = kTiled;
  /// It may have none.
  static constexpr bool kHasSources = false;
  static constexpr int kLanes = kLaneCount;
  static constexpr int kUnroll = kInterpretedUnroll;
  static constexpr int kRaggedBytes = kRaggedBytesInTable;
  using Register = RegisterOf<kInterpretedLanes * kInterpretedUnroll>;

  static uint32_t elements_in(uint32_t bytes, const uint8_t* constants) {
    return bytes >> sycl::ctz(uint32_t{reinterpret_cast<const MicroOp*>(constants)->size_bytes});
  }

  template <class Io>
  static void run(Io& io) {
    const auto* const micro_ops = reinterpret_cast<const MicroOp*>(io.constants());
    std::array<Register, kNumRegisters> registers;  // NOLINT(*-member-init)
    do {
      run_steps<kHasFp64>(
          micro_ops, io.num_operands(), registers,
          [&](const MicroOp& micro_op, uint32_t operand, Register& result) {
            const Cursor from = io.locate(operand);
            for_size<kWidestBytes>(
                micro_op, [&]<int kSize>() { load<kSize>(io, from, micro_op.access, result); });
          },
          [&](const MicroOp& micro_op, const Register& value) {
            for_size<kWidestBytes>(micro_op,
                                   [&]<int kSize>() { store<kSize>(io, micro_op, value); });
          });
    } while (io.advance());
  }

 private:
  static constexpr int kWidestBytes = kLanes == 1 ? 16 : 4;

  template <int kSize, class Io>
  static void load(Io& io, const Cursor& from, Access access, Register& result) {
    const auto fetch = [&]<Access kAccess>() {
      return arrived(io.template fetch<kSize, kAccess>(from));
    };
    Batch<kSize * kLanes, kUnroll> batch{};
    if (kLanes > 1 && access == Access::kAligned) {
      batch = fetch.template operator()<Access::kAligned>();
    } else if (kSize > 1 && access == Access::kUnaligned) {
      batch = fetch.template operator()<Access::kUnaligned>();
    } else {
      batch = fetch.template operator()<Access::kStrided>();
    }
    if constexpr (kLanes == 1) result = {};
    RESTRIDE_UNROLL
    for (int i = 0; i < kUnroll * kLanes; ++i) {
      result.set_packed(i, batch[i / kLanes].template element<kSize>(i % kLanes));
    }
  }

  template <int kSize, class Io>
  static void store(Io& io, const MicroOp& micro_op, const Register& value) {
    Batch<kSize * kLanes, kUnroll> batch{};
    RESTRIDE_UNROLL
    for (int i = 0; i < kUnroll * kLanes; ++i) {
      Packed<kSize> element = value.packed<kSize>(i);
      if constexpr (kSize < 4) element.words[0] &= (1U << 8 * kSize) - 1;
      batch[i / kLanes].set(i % kLanes, element);
    }
    if constexpr (kLanes > 1 || kIsTiled) {
      io.template store<Access::kShifted>(micro_op.index, batch);
    } else if (kSize > 1 && micro_op.access == Access::kUnaligned) {
      io.template store<Access::kUnaligned>(micro_op.index, batch);
    } else {
      io.template store<Access::kStrided>(micro_op.index, batch);
    }
  }
};

}  // namespace restride::gpu
