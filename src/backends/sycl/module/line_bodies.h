#pragma once

// What is done with a block's lines: a copy or a fill, or else any steps.

#include "backends/sycl/module/lines.h"
#include "backends/sycl/module/registers.h"

namespace restride::gpu {

/// Copies kStripsAtOnce lines from `first` on, if they are neighbouring columns of the image.
template <int kSize, class Locator>
[[gnu::always_inline]] inline bool transposes(const Locator& to, const Locator& from, int first,
                                              int length) {
  const Strip column = to(first);
  std::array<uint64_t, kStripsAtOnce> rows{};
  RESTRIDE_NO_UNROLL
  for (int i = 0; i < kStripsAtOnce; ++i) {
    if (to(first + i).address != column.address + i * kSize) return false;
    rows[i] = from(first + i).address;
  }
  // The next rows, which are too short for the processor to foresee.
  for (const uint64_t row : rows)
    prefetch(row + kStripsAtOnce * (rows[1] - rows[0]), length * kSize);
  transpose_strips<kSize>(column, rows, length);
  return true;
}

/// `source` is a load or a constant.
template <class Lines>
void copy_lines(const Lines& lines, const MicroOp& source) {
  const bool fills = source.kind == MicroOp::Kind::kConstant;
  const Strip constant{reinterpret_cast<uint64_t>(&source.value), 0};
  const auto to = lines.locate(0);
  const auto from = lines.locate(fills ? 0 : 1);
  const int count = lines.count();
  for_size(source, [&]<int kSize>() {
    int line = 0;
    if constexpr (kSize <= 4 && std::is_same_v<Lines, TileLines>) {
      const bool crosses = !fills && from(0).stride == kSize && to(0).stride != kSize &&
                           lines.longest() >= kStripsAtOnce && count >= kStripsAtOnce;
      // The last group moves back until it is whole.
      while (crosses && line < count &&
             transposes<kSize>(to, from, smaller(line, count - kStripsAtOnce), lines.longest()))
        line += kStripsAtOnce;
    }
    for (; line < count; ++line)
      copy_strip<kSize>(to(line), fills ? constant : from(line), lines.length(line));
  });
}

/// A register takes a piece of one long line, or several short ones.
template <bool kHasFp64, class Lines>
void interpret_lines(const Lines& lines, const MicroOp* steps) {
  using Register = RegisterOf<256>;
  const int values = values_in<Register>(steps);
  const int width = smaller(lines.longest(), values);
  const int together = values / width;
  const int count = lines.count();
  std::array<Register, kNumRegisters> registers;  // NOLINT(*-member-init)
  for (int first = 0; first < count; first += together) {
    for (int column = 0; column < lines.longest(); column += width) {
      const auto for_strips = [&](const MicroOp& step, uint32_t operand, const auto& visit) {
        const auto strip_of = lines.locate(operand);
        for_size(step, [&]<int kSize>() {
          for (int line = first; line < smaller(first + together, count); ++line) {
            const Strip strip = strip_of(line);
            visit.template operator()<kSize>(Strip{strip.at(column), strip.stride},
                                             (line - first) * width * Register::kPitch<kSize>,
                                             smaller(width, lines.length(line) - column));
          }
        });
      };
      run_steps<kHasFp64>(
          steps, lines.arguments().num_operands, registers,
          [&](const MicroOp& step, uint32_t operand, Register& result) {
            for_strips(step, operand, [&]<int kSize>(Strip from, int word, int length) {
              load_strip<kSize>(&result.words[word], from, length);
            });
          },
          [&](const MicroOp& step, const Register& value) {
            for_strips(step, step.index, [&]<int kSize>(Strip to, int word, int length) {
              store_strip<kSize>(to, &value.words[word], length);
            });
          });
    }
  }
}

}  // namespace restride::gpu
