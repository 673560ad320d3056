#include "runtime/exec/safeguard.h"

namespace restride::runtime {

// Weak, so that the tests' executable can link a definition of its own.
[[gnu::weak]] bool upholds(Safeguard /*safeguard*/) { return true; }

}  // namespace restride::runtime
