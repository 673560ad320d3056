#pragma once

// The CPU's inner loops, compiled once per SIMD target. They work on one tile, follow tables made
// at planning time, and accept any alignment.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backends/cpu/kernels/prefetch_pipeline.h"
#include "core/numbers/pointwise_traits.h"
#include "restride/core/dtype.h"
#include "restride/core/reduce_op.h"
#include "runtime/device/weight_rows.h"

namespace restride::tasks {
struct Dequantize;
struct LookupArguments;
struct Quantize;
}  // namespace restride::tasks

namespace restride::cpu {

struct Solo;

/// Shuffles and transposes work within blocks of this size, whatever the vector's.
inline constexpr int64_t kBlockBytes = 16;
inline constexpr int64_t kHalfBlockBytes = 8;

/// Byte offsets, or steps, in a source and a destination.
struct Offsets {
  int64_t src = 0;
  int64_t dst = 0;

  friend bool operator==(const Offsets&, const Offsets&) = default;
};

/// From each origin, `count` runs of `bytes`, a `step` apart.
struct Runs {
  int64_t bytes = 0;
  int64_t count = 1;
  Offsets step;
  std::vector<Offsets> origins;
};

/// Loads `window_bytes` at each window of each row, and stores each column of the windows as
/// consecutive units. There are rows enough for one store.
struct Transpose {
  int64_t unit_bytes = 0;        // 1, 2, 4 or 8
  int64_t window_bytes = 0;      // 16 up to the vector size
  int64_t store_bytes = 0;       // 8 (for units of 1 or 2), 16, or a window
  std::vector<int64_t> rows;     // source offsets
  std::vector<int64_t> windows;  // source offsets, added to a row's
  std::vector<int32_t> columns;  // a destination offset for each unit of each window
};

/// Builds 16-byte blocks, each the OR of a few 16-byte loads with their bytes rearranged.
struct Shuffle {
  using Mask = std::array<uint8_t, kBlockBytes>;
  static constexpr uint8_t kNoByte = 0x80;
  struct Term {
    int64_t offset;
    Mask picks;  // for each byte of the block, a byte of the load or kNoByte

    friend auto operator<=>(const Term&, const Term&) = default;
  };
  struct Series {
    Offsets origin;
    int64_t count = 0;
  };

  std::vector<Term> terms;  // 1 to 16
  Mask keep{};              // 0xFF where the block's present bytes stay
  Offsets step{};
  std::vector<Series> series{};
};

/// Element-wise loops over dense arrays. The output may be exactly one of the inputs.
using CastFn = void (*)(std::byte* out, const std::byte* in, int64_t count);
using CombineFn = void (*)(std::byte* out, const std::byte* a, const std::byte* b, int64_t count);
using SumFn = void (*)(std::byte* out, std::span<const std::byte* const> in, int64_t offset_bytes,
                       int64_t count);
using DivideFn = void (*)(std::byte* out, const std::byte* in, int64_t divisor, int64_t count);
using MultiplyFn = void (*)(std::byte* out, const std::byte* in, double factor, int64_t count);
using MapFn = void (*)(std::byte* out, const std::byte* const* in, int64_t count);

struct Rows {
  std::byte* data;
  int64_t pitch_bytes;
};

/// Combines each row of `terms` into the one total, or the row of totals, at its place in `totals`.
using ReduceRowsFn = void (*)(Rows totals, Rows terms, int64_t rows, int64_t columns);

template <class Table>
using MoveFn = void (*)(std::byte* dst, const std::byte* src, const Table& table,
                        PrefetchPipeline&);

struct Kernels {
  std::string name;
  /// Below 16 there is no transpose or shuffle.
  int64_t vector_bytes = 0;
  MoveFn<Runs> copy_runs = nullptr;
  /// Writes whole cache lines past the cache. Call `fence` before another thread may read them.
  MoveFn<Runs> copy_runs_nt = nullptr;
  /// Whole lines of `dst`. Their sources are `src_step` apart.
  void (*store_whole_lines_nt)(std::byte* dst, const std::byte* src, int64_t src_step,
                               int64_t lines) = nullptr;
  void (*stroke)(PrefetchPipeline&) = nullptr;
  void (*fence)() = nullptr;
  MoveFn<Transpose> transpose = nullptr;
  MoveFn<Shuffle> shuffle = nullptr;

  /// Null unless one loop does it: between integers, float32 and float64; from those or complex to
  /// bool; between a minifloat and float32; between complex and its parts' or the other's dtype.
  CastFn (*find_cast)(DType from, DType to) = nullptr;
  /// float64 to float32, on the way to a minifloat.
  CastFn round_to_odd = nullptr;
  /// `b` has `dtype`, which is real. So have `a` and the result, but float32 for bfloat16. Null for
  /// the other minifloats, which cost less to widen first.
  CombineFn (*find_combine)(DType dtype, ReduceOp op) = nullptr;
  /// Adds any number of arrays in order, into float32, and fetches ahead in each. Null unless
  /// `dtype` is float32 or bfloat16.
  SumFn (*find_sum)(DType dtype) = nullptr;
  DivideFn (*find_divide)(DType dtype) = nullptr;
  MultiplyFn (*find_multiply)(DType dtype) = nullptr;
  /// For an Instruction's op and the dtype of its operands, which is not bool.
  MapFn (*find_map)(Pointwise op, DType dtype) = nullptr;
  /// For a kReduce instruction's op and dtype.
  ReduceRowsFn (*find_reduce_rows)(Pointwise op, DType dtype, bool gives_one_total) = nullptr;

  /// These stand in for an item of a task, and give the same bits. They are null on targets
  /// without conversions for float16 and a fused multiply-add.
  void (*lookup)(const Solo& team, const tasks::LookupArguments& task, int64_t item) = nullptr;
  void (*quantize)(const Solo& team, const tasks::Quantize& task, int64_t item) = nullptr;
  void (*dequantize)(const Solo& team, const tasks::Dequantize& task, int64_t item) = nullptr;
  /// Empty on those targets too.
  runtime::WeightKernels weights{};

  /// These wrap, and are for int64 if `is_wide`, and else for int32. A scan adds `carry` and all
  /// terms up to each, with it or not.
  void (*scan)(void* out, const void* in, int64_t count, int64_t carry, bool is_wide,
               bool is_inclusive) = nullptr;
  int64_t (*sum)(const void* in, int64_t count, bool is_wide) = nullptr;
  void (*count_up)(void* out, int64_t count, int64_t first, bool is_wide) = nullptr;
};

/// The kernels that this machine can run, best first.
const std::vector<Kernels>& supported_kernels();

/// By Highway's name for the target, in any case; the best if `name` is empty.
const Kernels& find_kernels(std::string_view name);

/// Each adds one source file's loops for a Highway target.
void add_copy_kernels(int64_t target, Kernels& kernels);
void add_permute_kernels(int64_t target, Kernels& kernels);
void add_cast_kernels(int64_t target, Kernels& kernels);
void add_reduce_kernels(int64_t target, Kernels& kernels);
void add_pointwise_kernels(int64_t target, Kernels& kernels);
void add_lookup_kernels(int64_t target, Kernels& kernels);
void add_quantize_kernels(int64_t target, Kernels& kernels);
void add_weight_kernels(int64_t target, Kernels& kernels);
void add_scan_kernels(int64_t target, Kernels& kernels);

}  // namespace restride::cpu
