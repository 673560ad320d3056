#pragma once

// The source line of a call, for race reports and traces.

#include <source_location>

namespace restride {

/// The last parameter of every function that enqueues work. Left to its default, it is the
/// caller's line, which race reports and traces show.
using Where = std::source_location;

}  // namespace restride
