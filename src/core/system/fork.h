#pragma once

// For objects whose threads or devices do not exist in a forked child.

#include <cstdint>

namespace restride {

/// Tells whether this is a forked child of the process that made the object.
class ForkDetector {
 public:
  bool has_forked() const { return generation() != born_in_; }

 private:
  static uint64_t generation();

  uint64_t born_in_ = generation();
};

}  // namespace restride
