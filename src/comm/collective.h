#pragma once

#include <optional>
#include <span>
#include <string>

#include "plan/exchange.h"
#include "restride/runtime/tensor.h"

namespace restride {

/// One rank's arguments to a collective, not yet validated.
struct Collective {
  enum class Kind : uint8_t {
    kBarrier,
    kAllReduce,
    kReduce,
    kBroadcast,
    kAllGather,
    kGather,
    kReduceScatter,
    kScatter,
    kAllToAll,
  };
  enum class Form : uint8_t {
    kWhole,    // a side with a piece for each rank is one tensor, cut along a dimension
    kUneven,   // the same, but ranks know only their own pieces' sizes
    kLists,    // such a side has a tensor for each rank
    kPreface,  // as kWhole, and tells the ranks their shapes for the real call
  };

  Kind kind = Kind::kBarrier;
  /// None for a rank that sends nothing in a scatter.
  std::span<const Tensor> inputs{};
  /// None for a new result, or for a rank that gets nothing.
  std::span<const Tensor> outputs{};
  Reduction op = ReduceOp::kSum;
  int64_t root = 0;
  int64_t split_dim = 0;
  int64_t concat_dim = 0;
  std::span<const int64_t> split_sizes{};
  std::span<const int64_t> concat_sizes{};
  Form form = Form::kWhole;

  std::string_view name() const;
  /// What all ranks must agree on. It never throws.
  std::string describe() const;
  /// Whether that leaves out the shapes of the pieces.
  bool has_own_shapes() const;
  /// Any of its tensors, which all have one dtype. Not for a barrier.
  const Tensor& sample() const { return inputs.empty() ? outputs.front() : inputs.front(); }
};

struct CollectivePlan {
  /// Its buffers are the outputs, or the new result, and then the inputs.
  Exchange exchange{};
  std::optional<Dims> new_result{};
  /// The input shares memory with the output in a way that the exchange does not allow.
  bool needs_copy_of_input = false;
};

/// Validates. `hosts` has an entry per rank. With lists, no input may overlap an output.
CollectivePlan plan_collective(const Collective& call, std::span<const int> hosts, int rank);

/// The input's pieces in a scatter or an all_to_all that is not of lists. Validates.
std::vector<Parcel> split_input(const Collective& call, int size);

void check_rank(std::string_view op, std::string_view what, int64_t rank, int64_t size);

}  // namespace restride
