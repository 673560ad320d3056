#pragma once

// A run of float32 arithmetic on an accumulator that stays in vector registers. Reading half floats
// directly, and writing only the end result, saves a formula most of its trips through the cache.

#include <cstddef>
#include <cstdint>
#include <span>

#include "backends/cpu/kernels/prefetch_pipeline.h"

namespace restride::cpu {

struct Link {
  enum class Op : uint8_t {
    kLoad,
    kAdd,
    kSub,
    kSubFrom,  // operand - accumulator
    kMul,
    kDiv,
    kDivInto,  // operand / accumulator
    kLoadProduct,
    kAddProduct,
    kSubProduct,
    kStore,
  };
  enum class Form : uint8_t {
    kFloat32,
    kFloat16,
    kBFloat16,
    /// Even elements go to one vector and odd ones to the next, which takes no shuffle. Only for a
    /// chain that has no other form of array, and no NaN among its numbers.
    kPairedBFloat16,
    kNumber,
    /// An array with one float32 for each row.
    kEachRow,
    kSaved,
  };

  static constexpr int kNumForms = 7;

  static constexpr int code_of(Op op, Form form) {
    return kNumForms * static_cast<int>(op) + static_cast<int>(form);
  }

  Op op = Op::kLoad;
  Form form = Form::kFloat32;
  /// An array or a slot for a saved value; and a product's second array, of the same form.
  int first = 0;
  int second = 0;
  float number = 0;
};

inline constexpr int kSavedSlots = 4;
inline constexpr int64_t kLeastChainColumns = 16;

struct Rows {
  std::byte* data;
  int64_t pitch_bytes;
};

struct Chain {
  /// Only the last stores to an array: the first, which may be exactly one of the others.
  std::span<const Link> links;
  const Rows* arrays;
  int64_t result_element_bytes;
};

/// Gives the bits of the single ops, and advances the pipeline by 1 for each element.
using ChainFn = void (*)(const Chain& chain, int64_t rows, int64_t columns,
                         PrefetchPipeline& pipeline);

}  // namespace restride::cpu
