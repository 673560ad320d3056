#pragma once

// The place where a GPU's own float conversions and functions replace the portable ones.

#include "core/numbers/number_cast.h"
#include "core/numbers/scalar_ops.h"

namespace restride::gpu {

/// A platform specializes this where its own conversions round as the portable ones do.
template <class Format>
struct NativeCodec : Format {};

/// A transcendental op of float32. A platform specializes this where it has a quicker way.
template <Pointwise kOp>
float native_function(float x) {
  return scalar::by_libm<kOp>(x);
}

}  // namespace restride::gpu
