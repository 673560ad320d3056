#pragma once

#include <source_location>

namespace restride {

/// The last parameter of every function that enqueues work. Left to its default, it is the
/// caller's line, which race reports and traces show.
using Where = std::source_location;

}  // namespace restride
