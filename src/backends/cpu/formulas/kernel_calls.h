#pragma once

// Turns a formula into a list of kernel calls and the scratch arrays between them.

#include <optional>
#include <vector>

#include "backends/cpu/formulas/generated_loop.h"
#include "backends/cpu/kernels/kernels.h"
#include "plan/move/formula.h"

namespace restride::cpu {

/// A formula as calls of kernels over one block of elements.
struct KernelCalls {
  struct Array {
    enum class Kind : uint8_t {
      kOperand,    // the results, and then the sources
      kOnePerRow,  // a source or a total with one element for each row
      kRegister,
      kConstant,
    };

    Kind kind = Kind::kOperand;
    int index = 0;
    int64_t element_bytes = 0;
    bool is_written = false;
  };
  /// It has one of these functions, or none to copy rows or to fill them.
  struct Call {
    LoopFn loop = nullptr;
    ReduceRowsFn reduce = nullptr;
    MapFn map = nullptr;
    CastFn cast = nullptr;
    /// The output, then the inputs; for a loop, as its code numbers them.
    std::vector<Array> arrays{};
  };
  struct Constant {
    ElementBytes value;
    int64_t element_bytes;
    /// A generated loop reads only one element.
    bool is_repeated = false;
    std::vector<std::byte> block{};
  };
  struct Block {
    int64_t rows;
    int64_t columns;
  };

  /// Then a block may have any size.
  bool is_one_loop() const { return calls.size() == 1 && calls[0].loop != nullptr; }
  /// Makes room for blocks of this many elements. Gives the bytes that the registers take.
  int64_t reserve(int64_t elements);
  /// Advances the pipeline by 1 for each element and call.
  void run(Block block, const Rows* operands, std::byte* registers,
           PrefetchPipeline& pipeline) const;
  int64_t size_bytes() const;

  /// A result is written only after all that it is computed from has been read, so it may be
  /// exactly a source that no other result needs.
  std::vector<Call> calls;
  std::vector<Constant> constants;
  std::vector<GeneratedLoop> loops;
  int num_registers = 0;
  size_t most_arrays = 2;  // of a call
  int64_t widest_element_bytes = 1;
  int64_t register_bytes = 0;
};

struct CallOptions {
  struct Result {
    int value = 0;
    /// If set, the value is combined with the totals that the result holds.
    std::optional<Pointwise> op{};
    bool has_one_per_row = false;
  };

  /// If empty, the last value.
  std::vector<Result> results{};
  /// The sources that have one element for each row.
  std::vector<int> one_per_row{};
};

KernelCalls plan_calls(const plan::Formula& formula, const Kernels& kernels,
                       CallOptions options = {});

/// One at a time, `step` apart.
void copy_elements(std::byte* to, const std::byte* from, Offsets step, int64_t count,
                   int64_t element_bytes);

}  // namespace restride::cpu
