#pragma once

#include <atomic>

#include "backends/cuda/compiling/compiler.h"

namespace restride::test {

/// Builds kernels for the host with the C++ compiler, trapping on a misaligned access. A "module"
/// is the size of its inline table, a space, and the path of a shared library.
class HostCompiler final : public cuda::Compiler {
 public:
  using RunBlock = void (*)(const uint8_t* table, uint32_t block, uint8_t* shared);

  static inline std::atomic<int> compilations{0};

  std::string name() const override { return "the host's compiler"; }
  std::string settings(int capability) const override { return std::to_string(capability); }
  std::string compile(const std::string& source, int capability) const override;
};

}  // namespace restride::test
