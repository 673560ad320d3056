#pragma once

// Turns a formula into a list of kernel calls and the scratch arrays between them.

#include <vector>

#include "backends/cpu/kernels/kernels.h"
#include "plan/move/formula.h"

namespace restride::cpu {

/// A formula as calls of kernels over one block of elements.
struct KernelCalls {
  struct Array {
    enum class Kind : uint8_t {
      kOperand,    // the results, and then the sources
      kOnePerRow,  // a source with one element for each row
      kRegister,
      kConstant,
    };

    Kind kind = Kind::kOperand;
    int index = 0;
    int64_t element_bytes = 0;
  };
  /// It has one of a chain, a map and a cast, or none to copy rows or to fill them.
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
    std::vector<std::byte> block{};
  };
  struct Block {
    int64_t rows;
    int64_t columns;
  };

  /// Makes room for blocks of this many elements. Gives the bytes that the registers take.
  int64_t reserve(int64_t elements);
  /// Advances the pipeline by 1 for each element and call.
  void run(Block block, const Rows* operands, std::byte* registers,
           PrefetchPipeline& pipeline) const;
  int64_t size_bytes() const;

  const Kernels* kernels = nullptr;
  /// A result is written only after all that it is computed from has been read, so it may be
  /// exactly a source that no other result needs.
  std::vector<Call> calls;
  std::vector<Constant> constants;
  int num_registers = 0;
  size_t most_arrays = 2;  // of a call
  int64_t widest_element_bytes = 1;
  int64_t register_bytes = 0;
};

struct CallOptions {
  /// The values to store. If empty, the last.
  std::vector<int> results{};
  /// The sources that have one element for each row.
  std::vector<int> one_per_row{};
  /// They need kLeastChainColumns.
  bool uses_chains = false;
};

KernelCalls plan_calls(const plan::Formula& formula, const Kernels& kernels, CallOptions options);

/// One at a time, `step` apart.
void copy_elements(std::byte* to, const std::byte* from, Offsets step, int64_t count,
                   int64_t element_bytes);

}  // namespace restride::cpu
