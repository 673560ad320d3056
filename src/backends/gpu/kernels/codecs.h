#pragma once

// The place where a GPU's own float conversions replace the portable ones.

#include "core/numbers/number_cast.h"

namespace restride::gpu {

/// A platform specializes this where its own conversions round as the portable ones do.
template <class Format>
struct NativeCodec : Format {};

}  // namespace restride::gpu
