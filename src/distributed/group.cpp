#include "restride/distributed/group.h"

#include "core/check.h"
#include "core/shape.h"
#include "distributed/collect.h"
#include "distributed/communicator.h"
#include "distributed/messages.h"

namespace restride {
namespace {

using Kind = distributed::Collective::Kind;

std::span<const Tensor> one_or_none(const Tensor* tensor) {
  return {tensor, tensor != nullptr ? 1U : 0U};
}

template <class Result>
Result call(const std::shared_ptr<distributed::Communicator>& communicator,
            const distributed::Collective& collective) {
  if constexpr (std::is_same_v<Result, Work>) {
    return distributed::start(*communicator, collective);
  } else {
    return distributed::collect_now(*communicator, collective);
  }
}

}  // namespace

template <class Result>
Result Collectives<Result>::all_reduce(const Tensor& x, Reduction op,
                                       const OutOptions& options) const {
  return call<Result>(communicator_, {Kind::kAllReduce, {&x, 1}, one_or_none(options.out), op});
}

template <class Result>
Result Collectives<Result>::reduce(const Tensor& x, int64_t root, Reduction op,
                                   const OutOptions& options) const {
  const Tensor* const out = root == communicator_->peers().rank() ? options.out : nullptr;
  return call<Result>(communicator_, {Kind::kReduce, {&x, 1}, one_or_none(out), op, root});
}

template <class Result>
Result Collectives<Result>::reduce_scatter(const Tensor& x, int64_t dim, Reduction op,
                                           const PieceOptions& options) const {
  return call<Result>(communicator_, {.kind = Kind::kReduceScatter,
                                      .inputs = {&x, 1},
                                      .outputs = one_or_none(options.out),
                                      .op = op,
                                      .split_dim = dim,
                                      .split_sizes = options.sizes});
}

template <class Result>
Result Collectives<Result>::all_gather(const Tensor& x, int64_t dim,
                                       const PieceOptions& options) const {
  return call<Result>(communicator_, {.kind = Kind::kAllGather,
                                      .inputs = {&x, 1},
                                      .outputs = one_or_none(options.out),
                                      .concat_dim = dim,
                                      .concat_sizes = options.sizes});
}

template <class Result>
Result Collectives<Result>::gather(const Tensor& x, int64_t root, int64_t dim,
                                   const PieceOptions& options) const {
  const Tensor* const out = root == communicator_->peers().rank() ? options.out : nullptr;
  return call<Result>(communicator_, {.kind = Kind::kGather,
                                      .inputs = {&x, 1},
                                      .outputs = one_or_none(out),
                                      .root = root,
                                      .concat_dim = dim,
                                      .concat_sizes = options.sizes});
}

template <class Result>
Result Collectives<Result>::scatter(const std::optional<Tensor>& x, int64_t root, int64_t dim,
                                    const PieceOptions& options) const {
  const bool sends = x && root == communicator_->peers().rank();
  const std::optional<Device> device = x ? std::optional(x->device()) : std::nullopt;
  return call<Result>(communicator_, {.kind = Kind::kScatter,
                                      .inputs = one_or_none(sends ? &*x : nullptr),
                                      .outputs = one_or_none(options.out),
                                      .root = root,
                                      .split_dim = dim,
                                      .split_sizes = options.sizes,
                                      .needs_preface = true,
                                      .result_device = device});
}

template <class Result>
Result Collectives<Result>::all_to_all(const Tensor& x, int64_t split_dim, int64_t concat_dim,
                                       const PieceOptions& options) const {
  return call<Result>(communicator_, {.kind = Kind::kAllToAll,
                                      .inputs = {&x, 1},
                                      .outputs = one_or_none(options.out),
                                      .split_dim = split_dim,
                                      .concat_dim = concat_dim,
                                      .split_sizes = options.sizes,
                                      .needs_preface = !options.sizes.empty()});
}

template <class Result>
Result Collectives<Result>::broadcast(const Tensor& x, int64_t root,
                                      const OutOptions& options) const {
  const bool is_written = root != communicator_->peers().rank();
  const Tensor* const out = options.out == nullptr && is_written ? &x : options.out;
  return call<Result>(
      communicator_,
      {.kind = Kind::kBroadcast, .inputs = {&x, 1}, .outputs = one_or_none(out), .root = root});
}

template <class Result>
auto Collectives<Result>::barrier() const -> Nothing {
  return static_cast<Nothing>(call<Result>(communicator_, {}));
}

template <class Result>
auto Collectives<Result>::send(const Tensor& x, int64_t dst, int64_t tag) const -> Nothing {
  if constexpr (std::is_same_v<Result, Work>) {
    return distributed::start(*communicator_, distributed::MessageCall{true, x, dst, tag});
  } else {
    distributed::pass_now(*communicator_, {true, x, dst, tag});
  }
}

template <class Result>
Result Collectives<Result>::recv(const Tensor& out, std::optional<int64_t> src, int64_t tag) const {
  if constexpr (std::is_same_v<Result, Work>) {
    return distributed::start(*communicator_, distributed::MessageCall{false, out, src, tag});
  } else {
    distributed::pass_now(*communicator_, {false, out, src, tag});
    return out;
  }
}

template class Collectives<Tensor>;
template class Collectives<Work>;

int64_t Group::rank() const { return communicator()->peers().rank(); }
int64_t Group::size() const { return communicator()->peers().size(); }
std::string Group::transports() const { return communicator()->transports(); }

Tensor Group::empty(const Dims& shape, DType dtype) const {
  communicator()->peers().check_usable("empty");
  const int64_t size_bytes = checked_numel("empty", shape) * itemsize(dtype);
  try {
    return {communicator()->lockstep().heap().allocate(size_bytes), Layout::contiguous(shape),
            dtype};
  } catch (...) {
    rethrow_naming("empty");
  }
}

void Group::close() const { communicator()->close(); }

}  // namespace restride
