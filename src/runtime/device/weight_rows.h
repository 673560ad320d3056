#pragma once

// Loops over rows of quantized weights in host memory. They stand in for formulas, which would
// take twice as long on packed codes and short groups, and give the same bits.

#include <cstdint>

#include "restride/core/dtype.h"

namespace restride::runtime {

/// A row of a quantized weight. Each value is (code - zero) × scale, in float32.
struct WeightRow {
  /// The last two have a byte for each code, of which another row has the other half.
  enum class Codes : uint8_t { kE4M3, kInt8, kUInt8, kNibbles, kE2M1, kLowNibbles, kHighNibbles };
  /// The width is a multiple of this, and the end of each group of half of it.
  static constexpr int64_t kStep = 32;
  /// Of the blocks that are encoded.
  static constexpr int kBlockShift = 7;

  Codes kind = Codes::kE4M3;
  /// Of `out`: float32, float16 or bfloat16.
  DType dtype = DType::kFloat32;
  int64_t width = 0;
  int64_t group_size = 0;
  /// How much of the first group lies before the row.
  int64_t skipped = 0;
  float implied_zero = 0;
  const uint8_t* codes = nullptr;
  /// One for each group. The zeros may be null.
  const float* scales = nullptr;
  const float* zeros = nullptr;
  uint8_t* out = nullptr;
};

/// Widths and dtypes are as a WeightRow's.
struct WeightKernels {
  void (*decode)(const WeightRow& row) = nullptr;
  /// Raises each of `most` to the magnitude of the row's element.
  void (*fold_magnitudes)(uint8_t* most, const uint8_t* row, int64_t width, DType) = nullptr;
  /// As e4m3, each block times its factor. The products are finite and at most 448.
  void (*encode)(uint8_t* codes, const uint8_t* row, const float* factors, int64_t width,
                 DType) = nullptr;
};

}  // namespace restride::runtime
