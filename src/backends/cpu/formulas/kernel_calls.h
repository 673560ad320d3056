#pragma once

// Turns a formula into a list of kernel calls and the scratch arrays between them.

#include <vector>

#include "backends/cpu/kernels/kernels.h"
#include "plan/move/formula.h"

namespace restride::cpu {

/// A formula as calls of kernels over one block of elements.
struct KernelCalls {
  struct Array {
    enum class Kind : uint8_t { kResult, kSource, kRegister, kConstant };

    Kind kind = Kind::kResult;
    int index = 0;
    int64_t element_bytes = 0;
  };
  /// It has one of a chain, a map and a cast, or none for a plain copy.
  struct Call {
    std::vector<Link> chain{};
    MapFn map = nullptr;
    CastFn cast = nullptr;
    /// The output, then the inputs.
    std::vector<Array> arrays{};
  };
  struct Constant {
    ElementBytes value;
    int64_t element_bytes;
  };

  /// Only the last call writes the result, which may therefore be exactly one of the sources.
  std::vector<Call> calls;
  std::vector<Constant> constants;
  int num_registers = 0;
  size_t most_arrays = 2;  // of a call
  int64_t widest_element_bytes = 1;
};

KernelCalls plan_calls(const plan::Formula& formula, const Kernels& kernels, bool uses_chains);

}  // namespace restride::cpu
