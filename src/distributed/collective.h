#pragma once

// From one rank's arguments to its share of a collective, as an exchange.

#include <optional>
#include <span>
#include <string>

#include "plan/schedule/exchange.h"
#include "restride/runtime/tensor.h"

namespace restride::distributed {

class Peers;

/// One rank's arguments to a collective, not yet validated.
struct Collective {
  using Kind = plan::CollectiveKind;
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
  /// Only the number of each tensor's elements counts, as in torch.distributed. It has outputs.
  bool is_flat = false;
  /// The ranks must first tell each other their pieces' shapes.
  bool needs_preface = false;
  /// Where the new result of a scatter goes; by default, on the kind of device that the root's is
  /// on.
  std::optional<Device> result_device{};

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
  plan::Exchange exchange{};
  std::optional<Dims> new_result{};
  /// By buffer, the inputs that must be staged. It may be empty.
  std::vector<bool> endangered{};
};

/// Validates. With lists, which inputs are endangered is left to the caller.
CollectivePlan plan_collective(const Collective& call, const Peers& peers, bool is_on_device,
                               bool may_be_native);

/// The input's pieces in a scatter or an all_to_all that is not of lists. Validates.
std::vector<plan::Part> split_input(const Collective& call, int size);

void check_rank(std::string_view op, std::string_view what, int64_t rank, int64_t size);

}  // namespace restride::distributed
