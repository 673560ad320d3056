#pragma once

// Whether strided boxes share a byte.

#include <cstdint>

#include "restride/core/layout.h"

namespace restride::plan {

/// The general question is NP-hard, so the search gives up (kUnknown) after a million steps. Views
/// made by slicing and permuting take a handful.
enum class Overlap : uint8_t { kNo, kYes, kUnknown };

/// Whether two indices name the same element.
Overlap self_overlap(const Layout& layout);

/// The bytes of a tensor whose first element is at `address`.
struct Footprint {
  int64_t address;
  const Layout* layout;
  int64_t itemsize;
};

/// Whether the two share a byte. Interleaved views, such as even and odd columns, do not.
Overlap overlap(const Footprint& a, const Footprint& b);

}  // namespace restride::plan
