#pragma once

// The body of every formula with reductions. A team is one work-item, whose registers have a piece
// of its row.

#include "backends/gpu/kernels/reductions.h"
#include "backends/sycl/module/registers.h"

namespace restride::gpu {

template <bool kHasFp64, class Register>
struct InterpretedTeam {
  static constexpr bool kIsTiled = false;
  static constexpr bool kIsColumnar = false;
  static constexpr bool kIsFlat = false;
  static constexpr int kLanes = 1;
  static constexpr int kUnroll = 1;

  template <class Io>
  RESTRIDE_OUT_OF_LINE static void run(const Io& io) {
    if (!io.exists()) return;
    const auto* const micro_ops = reinterpret_cast<const MicroOp*>(io.constants());
    const uint32_t lanes = values_in<Register>(micro_ops);
    std::array<Register, kNumRegisters> registers;  // NOLINT(*-member-init)
    uint32_t first = 0;
    for (const MicroOp* step = micro_ops + 1; step->kind != MicroOp::Kind::kEnd; ++step) {
      const uint32_t count = smaller(io.terms() - first, lanes);
      if (step->kind == MicroOp::Kind::kLoad || step->kind == MicroOp::Kind::kStore) {
        for_size(*step, [&]<int kSize>() { move<kSize>(io, *step, first, count, registers); });
      } else if (step->kind == MicroOp::Kind::kNextTerms) {
        first = first + lanes < io.terms() ? first + lanes : 0;
        if (first != 0) step = micro_ops + step->index - 1;
      } else {
        compute_step(*step, count, lanes, registers);
      }
    }
  }

 private:
  /// An output that is the same for all terms gets that value for each.
  template <int kSize, class Io>
  static void move(const Io& io, const MicroOp& step, uint32_t first, uint32_t count,
                   std::array<Register, kNumRegisters>& registers) {
    Cursor cursor = io.origin(step.index);
    io.move_to_team(cursor);
    for (uint32_t i = 0; i < count; ++i) {
      uint8_t* const at = global(io.address(cursor, first + i));
      if (step.kind == MicroOp::Kind::kLoad) {
        Packed<kSize> element{};
        __builtin_memcpy(&element, at, kSize);
        registers[step.result].set_packed(i, element);
      } else {
        const Packed<kSize> element = registers[step.operands[0]].template packed<kSize>(i);
        __builtin_memcpy(at, &element, kSize);
      }
    }
  }

  static void compute_step(const MicroOp& step, uint32_t count, uint32_t lanes,
                           std::array<Register, kNumRegisters>& registers) {
    if (step.kind > MicroOp::Kind::kEnd) return evaluate<kHasFp64>(step, registers);
    MicroOp op = step;
    op.kind = MicroOp::Kind::kPointwise;
    Register& total = registers[step.result];
    const uint32_t pitch = step.size_bytes <= 4 ? 1 : 4;
    if (step.kind == MicroOp::Kind::kAccumulate) {
      const Register before = total;
      evaluate<kHasFp64>(op, registers);
      for (uint32_t w = count * pitch; w < lanes * pitch; ++w) total.words[w] = before.words[w];
      return;
    }
    for (uint32_t apart = pitch; apart < lanes * pitch; apart *= 2) {
      for (uint32_t w = 0; w < lanes * pitch; ++w)
        registers[step.operands[1]].words[w] = total.words[w ^ apart];
      evaluate<kHasFp64>(op, registers);
    }
  }
};

}  // namespace restride::gpu
