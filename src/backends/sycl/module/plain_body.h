#pragma once

// The bodies that only copy or fill, which are too common to leave to the interpreter.

#include "backends/gpu/formulas/plain_forms.h"
#include "backends/gpu/kernels/kernel.h"

namespace restride::gpu {

/// The copy or fill that has this place in kPlainForms.
template <int kElementBytes, size_t kNumber>
struct PlainBody {
  static constexpr PlainForm kForm = kPlainForms[kNumber];
  static constexpr int kSize = kForm.is_bytewise ? 1 : kElementBytes;
  static constexpr bool kIsTiled = kForm.is_tiled;
  static constexpr bool kHasSources = kForm.input.has_value();
  static constexpr int kLanes = kForm.is_vector ? kVectorBytes / kSize : 1;
  static constexpr int kUnroll = kForm.input == Access::kStrided && kLanes > 4 ? 2 : 4;
  static constexpr int kRaggedBytes = kForm.output == Access::kShifted ? kSize : 0;

  template <class Io>
  static void run(Io& io) {
    if constexpr (kHasSources) {
      const Cursor from = io.locate(1);
      do {
        io.template store<kForm.output>(0, arrived(io.template fetch<kSize, *kForm.input>(from)));
      } while (io.advance());
    } else {
      Batch<kSize * kLanes, 1> vector{};
      RESTRIDE_UNROLL
      for (int i = 0; i < kLanes * kSize; ++i)
        vector[0].set(i, load_aligned<1>(io.constants() + i % kSize));
      do {
        io.template store<kForm.output>(0, vector);
      } while (io.advance());
    }
  }
};

}  // namespace restride::gpu
