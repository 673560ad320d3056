#pragma once

// Fusion: a function of views, pads, pointwise ops and reductions, run without its intermediate
// tensors.

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "restride/ops/traced.h"

namespace restride {

struct Explanation {
  /// Over memory, and the launches that they take.
  int64_t passes = 0;
  int64_t launches = 0;
  int64_t moves = 0;
  /// Read and written. What a pass reads several times counts once.
  int64_t bytes = 0;
  /// The elements that shapes alone show to be consecutive in all inputs and results.
  int64_t inner_extent = 0;
  /// For each move, the elements per aligned 16-byte access of its destination, then of each
  /// source.
  std::vector<std::vector<int64_t>> widths;
  /// All that, with the reason for each width and each extra pass.
  std::string text;
};

using TracedFunction = std::function<std::vector<Traced>(const std::vector<Traced>& inputs)>;

struct FusedOptions {
  /// Empty, or one for each result, with its shape. They may overlap the inputs.
  std::vector<Tensor> out{};
};

/// A function that runs as one pass over memory, on its inputs' device. It is traced once for each
/// combination of layouts and dtypes, of which the latest 256 are kept. Thread-safe.
class RESTRIDE_API Fused {
 public:
  explicit Fused(TracedFunction function);

  /// A result is new and row-major, unless it is a view of an input, shares elements with another
  /// result, or comes from `with_strides`. Floats below 32 bits are computed in float32 and rounded
  /// once.
  std::vector<Tensor> operator()(const std::vector<Tensor>& inputs,
                                 const FusedOptions& options = {},
                                 Where where = Where::current()) const;
  /// Runs nothing.
  Explanation explain(const std::vector<Tensor>& inputs, const FusedOptions& options = {}) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

inline Fused fuse(TracedFunction function) { return Fused(std::move(function)); }

}  // namespace restride
