#pragma once

// The bodies that copies and fills of one element size need, misaligned elements apart.

#include <array>
#include <optional>

#include "backends/gpu/kernels/table.h"

namespace restride::gpu {

struct PlainForm {
  /// It moves bytes, whatever the elements are.
  bool is_bytewise = false;
  bool is_tiled = false;
  /// It takes 16 bytes at a time, and else one element.
  bool is_vector = false;
  Access output{};
  /// A fill has none.
  std::optional<Access> input;
};

inline constexpr std::array<PlainForm, 13> kPlainForms = {{
    {true, false, true, Access::kAligned, Access::kAligned},
    {true, false, true, Access::kAligned, Access::kShifted},
    {true, false, true, Access::kShifted, Access::kShifted},
    {false, false, true, Access::kShifted, Access::kStrided},
    {false, false, true, Access::kShifted, std::nullopt},
    {false, false, false, Access::kStrided, Access::kStrided},
    {false, false, false, Access::kStrided, std::nullopt},
    {false, true, true, Access::kAligned, Access::kStrided},
    {false, true, true, Access::kAligned, std::nullopt},
    {false, true, false, Access::kAligned, Access::kStrided},
    {false, true, false, Access::kAligned, std::nullopt},
    {false, true, true, Access::kAligned, Access::kAligned},
    {false, true, true, Access::kAligned, Access::kShifted},
}};

/// The untiled ones come first.
inline constexpr size_t kNumRowForms = 7;

/// An element that fills a vector has no use for the last two.
constexpr size_t count_plain_forms(int64_t size_bytes) {
  return kPlainForms.size() - (size_bytes < kVectorBytes ? 0 : 2);
}

}  // namespace restride::gpu
