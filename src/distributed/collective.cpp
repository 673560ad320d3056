#include "distributed/collective.h"

#include <fmt/ranges.h>

#include <array>
#include <numeric>

#include "core/check.h"
#include "core/numbers/dtype_traits.h"
#include "core/shape.h"
#include "distributed/transport/peers.h"
#include "plan/move/overlap.h"
#include "plan/schedule/collectives.h"
#include "runtime/exec/hazards.h"

namespace restride::distributed {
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
  CollectivePlanner(const Collective& call, const Peers& peers, bool is_on_device)
      : call_(call),
        op_(call.name()),
        peers_(peers),
        is_on_device_(is_on_device),
        rank_(peers.rank()),
        size_(peers.size()),
        ranks_(plan::all_ranks(size_)),
        dtype_(call.sample().dtype()),
        gets_result_(call.kind == Kind::kBroadcast
                         ? !call.outputs.empty()
                         : (call.kind != Kind::kReduce && call.kind != Kind::kGather) ||
                               rank_ == call.root) {}

  CollectivePlan plan(bool may_be_native) {
    check_arguments();
    plan_.exchange = plan_exchange();
    // A device's transport would write a piece that it is still sending.
    overlaps_ |= is_on_device_ && call_.kind == Kind::kAllToAll && plan_.exchange[0].is_in_place;
    if (may_be_native && is_native()) plan_.exchange = {native_phase()};
    if (overlaps_) plan_.endangered = {false, true};
    return std::move(plan_);
  }

 private:
  void check_arguments() {
    if (has_root(call_.kind)) check_rank(op_, "root", call_.root, size_);
    if (reduces(call_.kind)) check_reduction(op_, call_.op, dtype_);
    for (const std::span<const Tensor> tensors : {call_.inputs, call_.outputs}) {
      for (const Tensor& tensor : tensors) {
        RESTRIDE_CHECK(tensor.dtype() == dtype_, "{}: got {} and {}; all tensors need one dtype",
                       op_, to_string(dtype_), to_string(tensor.dtype()));
      }
    }
    if (call_.form == Form::kLists || call_.outputs.empty()) return;
    const Tensor* const out = call_.outputs.data();
    runtime::find_hazards(op_, plan::Plan(), {{&out, 1}});
    overlaps_ = !call_.inputs.empty() && runtime::may_overlap(call_.inputs[0], *out);
  }

  plan::Exchange plan_exchange() {
    const int root = static_cast<int>(call_.root);
    const std::span<const int> readers = call_.kind == Kind::kReduce || call_.kind == Kind::kGather
                                             ? std::span(&root, 1)
                                             : std::span<const int>(ranks_);
    switch (call_.kind) {
      case Kind::kAllReduce: {
        const plan::Part out = output(input().shape);
        return plan::plan_all_reduce({peers_.layout().hosts, rank_, input(), out, expr(),
                                      is_in_place(input(), out), is_native_between_hosts(),
                                      is_on_device_});
      }
      case Kind::kReduce: {
        std::vector<plan::Part> outputs;
        if (gets_result_) is_in_place(input(), outputs.emplace_back(output(input().shape)));
        return phase({ranks_, readers, expr()}, {rank_, {input()}, outputs});
      }
      case Kind::kBroadcast:
        return phase({ranks_, readers}, broadcast(root));
      case Kind::kAllGather:
      case Kind::kGather:
        return phase({ranks_, readers}, gather());
      case Kind::kReduceScatter: {
        const std::vector<plan::Part> pieces = input_pieces();
        const plan::Part out = output(pieces[rank_].shape);
        is_in_place(pieces[rank_], out);
        return phase({ranks_, {}, expr()}, {rank_, pieces, {out}});
      }
      default:
        return phase({ranks_}, call_.kind == Kind::kScatter ? scatter(root) : all_to_all());
    }
  }

  static plan::Exchange phase(const plan::Pattern& pattern, const plan::RankParts& own) {
    return {plan::plan_phase(pattern, {&own, 1})};
  }

  bool is_native_between_hosts() const {
    const DType dtype = real_dtype(dtype_);
    return !is_on_device_ && peers_.spans_hosts() && peers_.layout().transport->has_sums() &&
           expr().op == ReduceOp::kSum && itemsize(dtype) >= 4 && !is_unsigned_integer(dtype) &&
           input().size_bytes() >= peers_.layout().tuning.native_sum_bytes;
  }

  /// Whether the device transport's own collective gives what ours would, but for the order of a
  /// reduction. The answer is the same on all ranks.
  bool is_native() const {
    const Tensor& x = call_.sample();
    if (call_.form != Form::kWhole || !call_.split_sizes.empty() || !call_.concat_sizes.empty() ||
        x.numel() == 0 || x.ndim() == kMaxDims) {
      return false;
    }
    if (call_.kind == Kind::kAllGather || call_.kind == Kind::kBroadcast) return true;
    if (!reduces(call_.kind) ||
        (call_.kind == Kind::kReduceScatter &&
         x.shape()[wrap_dim(op_, call_.split_dim, x.ndim())] % size_ != 0)) {
      return false;
    }
    const DType dtype = real_dtype(dtype_);
    const plan::Expr expr = this->expr();
    if (is_integer(dtype)) return itemsize(dtype) != 2 && !is_bitwise(expr.op);
    // NCCL drops NaNs from a minimum or a maximum.
    if (!is_floating(dtype) || (expr.op != ReduceOp::kSum && expr.op != ReduceOp::kProduct)) {
      return false;
    }
    // It rounds half floats after each operation, which is once only if there is just one.
    return !is_minifloat(dtype) ||
           (!is_float8(dtype) && size_ <= 2 && expr.divisor == 1 && expr.factor == 1);
  }

  plan::Phase native_phase() {
    const auto by_rank = [&](const plan::Part& whole, int64_t dim) {
      return plan::by_piece(whole, wrap_dim(op_, dim, whole.shape.size()), size_);
    };
    plan::Phase::Native native{call_.kind,
                               input(),
                               {},
                               reduces(call_.kind) ? expr() : plan::Expr(),
                               static_cast<int>(call_.root)};
    if (gets_result_)
      native.output = output(plan_.new_result ? *plan_.new_result : call_.outputs[0].shape());
    if (call_.kind == Kind::kBroadcast && call_.root != rank_) native.input.reset();
    if (call_.kind == Kind::kReduceScatter) native.input = by_rank(input(), call_.split_dim);
    if (call_.kind == Kind::kAllGather) native.output = by_rank(*native.output, call_.concat_dim);
    return {.peers = ranks_, .native = native};
  }

  plan::Expr expr() const { return plan::Expr::over(size_, call_.op); }
  size_t first_input() const {
    return std::max<size_t>(call_.outputs.size(), gets_result_ ? 1 : 0);
  }
  plan::Part input() const {
    return plan::Part::whole(first_input(), dtype_, call_.inputs[0].layout());
  }
  plan::Part nothing() const { return plan::Part::whole(0, dtype_, Layout::contiguous({0})); }

  plan::Part output(const Dims& shape) {
    if (!call_.outputs.empty()) {
      check_out_shape(op_, call_.outputs[0].shape(), shape);
      return plan::Part::whole(0, dtype_, call_.outputs[0].layout());
    }
    checked_numel(op_, shape);
    plan_.new_result = shape;
    return plan::Part::whole(0, dtype_, Layout::contiguous(shape));
  }

  std::vector<plan::Part> listed(std::span<const Tensor> tensors, size_t first_buffer) const {
    RESTRIDE_CHECK(std::ssize(tensors) == size_,
                   "{}: got a list of {} tensors for {} ranks; give one per rank", op_,
                   tensors.size(), size_);
    std::vector<plan::Part> pieces;
    for (const Tensor& tensor : tensors) {
      pieces.push_back(plan::Part::whole(first_buffer + pieces.size(), dtype_, tensor.layout()));
    }
    return pieces;
  }

  std::vector<plan::Part> input_pieces() const {
    if (call_.form == Form::kLists) return listed(call_.inputs, first_input());
    std::vector<plan::Part> pieces = split_input(call_, size_);
    for (plan::Part& piece : pieces) piece.at.buffer = static_cast<int>(first_input());
    return pieces;
  }

  /// `own` is the piece that this rank gives itself.
  std::vector<plan::Part> output_pieces(const plan::Part& own) {
    if (call_.form == Form::kLists) {
      std::vector<plan::Part> pieces = listed(call_.outputs, 0);
      check_out_shape(op_, pieces[rank_].shape, own.shape);
      return pieces;
    }
    const int dim = wrap_dim(op_, call_.concat_dim, own.shape.size());
    std::vector<int64_t> sizes(call_.concat_sizes.begin(), call_.concat_sizes.end());
    if (sizes.empty()) sizes.assign(size_, own.shape[dim]);
    Dims shape = own.shape;
    shape[dim] = total_of(op_, sizes, size_);
    RESTRIDE_CHECK(sizes[rank_] == own.shape[dim],
                   "{}: the sizes give rank {} an extent of {}, but its piece has shape {}", op_,
                   rank_, sizes[rank_], to_string(own.shape));
    return gets_result_ ? plan::cut_part(output(shape), dim, size_, sizes)
                        : std::vector<plan::Part>();
  }

  bool is_same_memory(const plan::Part& in, const plan::Part& out) const {
    if (!overlaps_ || in.shape != out.shape) return false;
    const auto address = [](const Tensor& tensor, const plan::Part& part) {
      return reinterpret_cast<intptr_t>(tensor.data_ptr()) + part.at.offset_bytes;
    };
    for (int d = 0; d < in.shape.size(); ++d) {
      if (in.shape[d] > 1 && in.at.strides_bytes[d] != out.at.strides_bytes[d]) return false;
    }
    return address(call_.inputs[0], in) == address(call_.outputs[0], out) &&
           plan::self_overlap(call_.inputs[0].layout()) == plan::Overlap::kNo;
  }

  /// One of the two is a whole tensor. If they are the same memory, the input needs no staging.
  bool is_in_place(const plan::Part& in, const plan::Part& out) {
    if (!is_same_memory(in, out)) return false;
    overlaps_ = false;
    return true;
  }

  plan::RankParts broadcast(int root) {
    const bool is_root = root == rank_;
    if (!is_root) overlaps_ = false;
    std::vector<plan::Part> outputs(gets_result_ ? size_ : 0, nothing());
    if (gets_result_) outputs[root] = output(input().shape);
    return {rank_,
            {is_root ? input() : nothing()},
            outputs,
            is_root && gets_result_ && is_in_place(input(), outputs[root])};
  }

  plan::RankParts gather() {
    const bool knows_pieces = gets_result_ || call_.form != Form::kLists;
    const std::vector<plan::Part> outputs =
        knows_pieces ? output_pieces(input()) : std::vector<plan::Part>();
    return {rank_, {input()}, outputs, gets_result_ && is_in_place(input(), outputs[rank_])};
  }

  plan::RankParts scatter(int root) {
    std::vector<plan::Part> inputs(size_, nothing());
    std::vector<plan::Part> outputs = inputs;
    if (root == rank_) inputs = input_pieces();
    outputs[root] = output(root == rank_ ? inputs[root].shape : call_.outputs[0].shape());
    return {rank_, inputs, outputs, root == rank_ && is_in_place(inputs[root], outputs[root])};
  }

  plan::RankParts all_to_all() {
    const std::vector<plan::Part> inputs = input_pieces();
    const std::vector<plan::Part> outputs = output_pieces(inputs[rank_]);
    const bool in_place = std::ranges::equal(
        inputs, outputs,
        [&](const plan::Part& in, const plan::Part& out) { return is_same_memory(in, out); });
    if (in_place) overlaps_ = false;
    return {rank_, inputs, outputs, in_place};
  }

  const Collective& call_;
  std::string_view op_;
  const Peers& peers_;
  bool is_on_device_;
  int rank_;
  int size_;
  std::vector<int> ranks_;
  DType dtype_;
  bool gets_result_;
  /// The input shares memory with the output in a way that the exchange does not allow.
  bool overlaps_ = false;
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

CollectivePlan plan_collective(const Collective& call, const Peers& peers, bool is_on_device,
                               bool may_be_native) {
  return call.kind == Kind::kBarrier
             ? CollectivePlan()
             : CollectivePlanner(call, peers, is_on_device).plan(may_be_native);
}

std::vector<plan::Part> split_input(const Collective& call, int size) {
  RESTRIDE_CHECK(!call.inputs.empty(), "{}: the root has no tensor; it needs one", call.name());
  const Tensor& x = call.inputs[0];
  const int dim = wrap_dim(call.name(), call.split_dim, x.ndim());
  if (!call.split_sizes.empty()) {
    const int64_t total = total_of(call.name(), call.split_sizes, size);
    RESTRIDE_CHECK(total == x.shape()[dim],
                   "{}: the sizes add up to {}, but dimension {} of shape {} has {}", call.name(),
                   total, dim, to_string(x.shape()), x.shape()[dim]);
  }
  return plan::cut_part(plan::Part::whole(0, x.dtype(), x.layout()), dim, size, call.split_sizes);
}

void check_rank(std::string_view op, std::string_view what, int64_t rank, int64_t size) {
  if (rank < 0 || rank >= size)
    fail<IndexError>("{}: {} {} is outside [0, {})", op, what, rank, size);
}

}  // namespace restride::distributed
