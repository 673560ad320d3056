#include "comm/collective.h"

#include <fmt/ranges.h>

#include <array>
#include <numeric>

#include "core/check.h"
#include "core/dtype_traits.h"
#include "core/shape.h"
#include "plan/overlap.h"
#include "runtime/hazards.h"

namespace restride {
namespace {

using Kind = Collective::Kind;
using Form = Collective::Form;

bool reduces(Kind kind) {
  return kind == Kind::kAllReduce || kind == Kind::kReduce || kind == Kind::kReduceScatter;
}
bool has_root(Kind kind) {
  return kind == Kind::kReduce || kind == Kind::kGather || kind == Kind::kBroadcast ||
         kind == Kind::kScatter;
}

Parcel parcel_of(size_t buffer, DType dtype, const Layout& layout) {
  return {layout.shape(), Operand::of(static_cast<int>(buffer), dtype, layout)};
}

int64_t total_of(std::string_view op, std::span<const int64_t> sizes, int ranks) {
  RESTRIDE_CHECK(std::ssize(sizes) == ranks, "{}: got {} sizes for {} ranks; give one per rank", op,
                 sizes.size(), ranks);
  int64_t total = 0;
  for (const int64_t size : sizes) {
    RESTRIDE_CHECK(0 <= size && size <= kMaxElements - total,
                   "{}: got size {}; sizes are not negative and add up to less than 2^58", op,
                   size);
    total += size;
  }
  return total;
}

class CollectivePlanner {
 public:
  CollectivePlanner(const Collective& call, std::span<const int> hosts, int rank)
      : call_(call),
        op_(call.name()),
        hosts_(hosts),
        team_(Team::whole(static_cast<int>(hosts.size()), rank)),
        dtype_(call.sample().dtype()),
        gets_result_(call.kind == Kind::kBroadcast
                         ? !call.outputs.empty()
                         : (call.kind != Kind::kReduce && call.kind != Kind::kGather) ||
                               rank == call.root) {}

  CollectivePlan plan() {
    check_arguments();
    const int root = static_cast<int>(call_.root);
    const std::span<const int> readers =
        call_.kind == Kind::kAllGather ? std::span<const int>(team_.ranks) : std::span(&root, 1);
    switch (call_.kind) {
      case Kind::kAllReduce: {
        const Parcel out = output(input().shape);
        plan_.exchange =
            plan_all_reduce(hosts_, team_.own, input(), out, call_.op, is_in_place(input(), out));
        break;
      }
      case Kind::kReduce: {
        const std::optional<Parcel> out =
            gets_result_ ? std::optional(output(input().shape)) : std::nullopt;
        if (out) is_in_place(input(), *out);
        plan_.exchange = {reduce_phase(team_, readers, input(), out ? &*out : nullptr, expr())};
        break;
      }
      case Kind::kBroadcast:
        plan_.exchange = {broadcast(root)};
        break;
      case Kind::kAllGather:
      case Kind::kGather:
        plan_.exchange = {gather(readers)};
        break;
      case Kind::kReduceScatter: {
        const std::vector<Parcel> pieces = input_pieces();
        const Parcel out = output(pieces[team_.own].shape);
        is_in_place(pieces[team_.own], out);
        plan_.exchange = {reduce_scatter_phase(team_, pieces, out, expr())};
        break;
      }
      case Kind::kScatter:
        plan_.exchange = {scatter(root)};
        break;
      default:
        plan_.exchange = {all_to_all()};
    }
    return std::move(plan_);
  }

 private:
  void check_arguments() {
    if (has_root(call_.kind)) check_rank(op_, "root", call_.root, team_.size());
    if (reduces(call_.kind)) check_reduction(op_, call_.op, dtype_);
    for (const std::span<const Tensor> tensors : {call_.inputs, call_.outputs}) {
      for (const Tensor& tensor : tensors) {
        RESTRIDE_CHECK(tensor.dtype() == dtype_, "{}: got {} and {}; all tensors need one dtype",
                       op_, to_string(dtype_), to_string(tensor.dtype()));
      }
    }
    if (call_.form == Form::kLists || call_.outputs.empty()) return;
    const Tensor* const out = call_.outputs.data();
    find_hazards(op_, Plan(), {{&out, 1}});
    plan_.needs_copy_of_input = !call_.inputs.empty() && may_overlap(call_.inputs[0], *out);
  }

  Expr expr() const { return Expr::over(team_.size(), call_.op); }
  size_t first_input() const {
    return std::max<size_t>(call_.outputs.size(), gets_result_ ? 1 : 0);
  }
  Parcel input() const { return parcel_of(first_input(), dtype_, call_.inputs[0].layout()); }
  Parcel nothing() const { return parcel_of(0, dtype_, Layout::contiguous({0})); }

  Parcel output(const Dims& shape) {
    if (!call_.outputs.empty()) {
      check_out_shape(op_, call_.outputs[0].shape(), shape);
      return parcel_of(0, dtype_, call_.outputs[0].layout());
    }
    checked_numel(op_, shape);
    plan_.new_result = shape;
    return parcel_of(0, dtype_, Layout::contiguous(shape));
  }

  std::vector<Parcel> listed(std::span<const Tensor> tensors, size_t first_buffer) const {
    RESTRIDE_CHECK(std::ssize(tensors) == team_.size(),
                   "{}: got a list of {} tensors for {} ranks; give one per rank", op_,
                   tensors.size(), team_.size());
    std::vector<Parcel> pieces;
    for (const Tensor& tensor : tensors) {
      pieces.push_back(parcel_of(first_buffer + pieces.size(), dtype_, tensor.layout()));
    }
    return pieces;
  }

  std::vector<Parcel> input_pieces() const {
    if (call_.form == Form::kLists) return listed(call_.inputs, first_input());
    std::vector<Parcel> pieces = split_input(call_, team_.size());
    for (Parcel& piece : pieces) piece.at.buffer = static_cast<int>(first_input());
    return pieces;
  }

  /// `own` is the piece that this rank gives itself.
  std::vector<Parcel> output_pieces(const Parcel& own) {
    if (call_.form == Form::kLists) {
      std::vector<Parcel> pieces = listed(call_.outputs, 0);
      check_out_shape(op_, pieces[team_.own].shape, own.shape);
      return pieces;
    }
    const int dim = wrap_dim(op_, call_.concat_dim, own.shape.size());
    std::vector<int64_t> sizes(call_.concat_sizes.begin(), call_.concat_sizes.end());
    if (sizes.empty()) sizes.assign(team_.size(), own.shape[dim]);
    Dims shape = own.shape;
    shape[dim] = total_of(op_, sizes, team_.size());
    RESTRIDE_CHECK(sizes[team_.own] == own.shape[dim],
                   "{}: the sizes give rank {} an extent of {}, but its piece has shape {}", op_,
                   team_.own, sizes[team_.own], to_string(own.shape));
    return gets_result_ ? cut_parcel(output(shape), dim, team_.size(), sizes)
                        : std::vector<Parcel>();
  }

  bool is_same_memory(const Parcel& in, const Parcel& out) const {
    if (!plan_.needs_copy_of_input || in.shape != out.shape) return false;
    const auto address = [](const Tensor& tensor, const Parcel& parcel) {
      return reinterpret_cast<intptr_t>(tensor.data_ptr()) + parcel.at.offset_bytes;
    };
    for (int d = 0; d < in.shape.size(); ++d) {
      if (in.shape[d] > 1 && in.at.strides_bytes[d] != out.at.strides_bytes[d]) return false;
    }
    return address(call_.inputs[0], in) == address(call_.outputs[0], out) &&
           self_overlap(call_.inputs[0].layout()) == Overlap::kNo;
  }

  /// One of the two is a whole tensor. If they are the same memory, the input needs no copy.
  bool is_in_place(const Parcel& in, const Parcel& out) {
    if (!is_same_memory(in, out)) return false;
    plan_.needs_copy_of_input = false;
    return true;
  }

  Phase broadcast(int root) {
    const bool is_root = root == team_.own;
    if (!is_root) plan_.needs_copy_of_input = false;
    std::vector<Parcel> outputs(gets_result_ ? team_.size() : 0, nothing());
    if (gets_result_) outputs[root] = output(input().shape);
    return gather_phase(team_, team_.ranks, is_root ? input() : nothing(), outputs,
                        is_root && gets_result_ && is_in_place(input(), outputs[root]));
  }

  Phase gather(std::span<const int> readers) {
    const bool knows_pieces = gets_result_ || call_.form != Form::kLists;
    const std::vector<Parcel> outputs =
        knows_pieces ? output_pieces(input()) : std::vector<Parcel>();
    return gather_phase(team_, readers, input(), outputs,
                        gets_result_ && is_in_place(input(), outputs[team_.own]));
  }

  Phase scatter(int root) {
    std::vector<Parcel> inputs(team_.size(), nothing());
    std::vector<Parcel> outputs = inputs;
    if (root == team_.own) inputs = input_pieces();
    outputs[root] = output(root == team_.own ? inputs[root].shape : call_.outputs[0].shape());
    return exchange_phase(team_, inputs, outputs,
                          root == team_.own && is_in_place(inputs[root], outputs[root]));
  }

  Phase all_to_all() {
    const std::vector<Parcel> inputs = input_pieces();
    const std::vector<Parcel> outputs = output_pieces(inputs[team_.own]);
    const bool in_place = std::ranges::equal(
        inputs, outputs,
        [&](const Parcel& in, const Parcel& out) { return is_same_memory(in, out); });
    if (in_place) plan_.needs_copy_of_input = false;
    return exchange_phase(team_, inputs, outputs, in_place);
  }

  const Collective& call_;
  std::string_view op_;
  std::span<const int> hosts_;
  Team team_;
  DType dtype_;
  bool gets_result_;
  CollectivePlan plan_;
};

}  // namespace

std::string_view Collective::name() const {
  constexpr std::array<std::string_view, 9> kNames = {"barrier",        "all_reduce", "reduce",
                                                      "broadcast",      "all_gather", "gather",
                                                      "reduce_scatter", "scatter",    "all_to_all"};
  return kNames[static_cast<size_t>(kind)];
}

bool Collective::has_own_shapes() const {
  return form == Form::kLists || form == Form::kUneven || kind == Kind::kScatter;
}

std::string Collective::describe() const {
  std::string text(name());
  if (kind == Kind::kBarrier) return text;
  if (reduces(kind)) {
    text += op.factor() ? fmt::format(" (premul_sum({}))", *op.factor())
                        : fmt::format(" ({})", to_string(op.op()));
  }
  if (has_root(kind)) text += fmt::format(" with root {}", root);
  if (form == Form::kPreface) return text + (kind == Kind::kAllToAll ? " with sizes" : "");
  text += fmt::format(" of {}", to_string(sample().dtype()));
  if (form == Form::kLists) return text + " in lists";
  if (kind == Kind::kScatter) return text;

  Dims shape = sample().shape();
  const auto wrapped = [&](int64_t dim) { return dim < 0 ? dim + shape.size() : dim; };
  const bool gathers = kind == Kind::kAllGather || kind == Kind::kGather;
  const int64_t dim = wrapped(gathers ? concat_dim : split_dim);
  if (form == Form::kWhole) {
    const std::span<const int64_t> sizes = gathers ? concat_sizes : split_sizes;
    if (gathers && !sizes.empty() && 0 <= dim && dim < shape.size())
      shape[static_cast<int>(dim)] = -1;
    text += fmt::format(" {}", to_string(shape));
    if (!sizes.empty()) text += fmt::format(" in sizes [{}]", fmt::join(sizes, ", "));
  }
  if (kind == Kind::kAllToAll) {
    return text + fmt::format(" from dimension {} to {}", dim, wrapped(concat_dim));
  }
  return gathers || kind == Kind::kReduceScatter ? text + fmt::format(" along dimension {}", dim)
                                                 : text;
}

CollectivePlan plan_collective(const Collective& call, std::span<const int> hosts, int rank) {
  return call.kind == Kind::kBarrier ? CollectivePlan()
                                     : CollectivePlanner(call, hosts, rank).plan();
}

std::vector<Parcel> split_input(const Collective& call, int size) {
  RESTRIDE_CHECK(!call.inputs.empty(), "{}: the root has no tensor; it needs one", call.name());
  const Tensor& x = call.inputs[0];
  const int dim = wrap_dim(call.name(), call.split_dim, x.ndim());
  if (!call.split_sizes.empty()) {
    const int64_t total = total_of(call.name(), call.split_sizes, size);
    RESTRIDE_CHECK(total == x.shape()[dim],
                   "{}: the sizes add up to {}, but dimension {} of shape {} has {}", call.name(),
                   total, dim, to_string(x.shape()), x.shape()[dim]);
  }
  return cut_parcel(parcel_of(0, x.dtype(), x.layout()), dim, size, call.split_sizes);
}

void check_rank(std::string_view op, std::string_view what, int64_t rank, int64_t size) {
  if (rank < 0 || rank >= size)
    fail<IndexError>("{}: {} {} is outside [0, {})", op, what, rank, size);
}

}  // namespace restride
