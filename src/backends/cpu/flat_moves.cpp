#include "backends/cpu/flat_moves.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "core/small_buffer.h"

namespace restride::cpu {

bool FlatMoves::suit(const plan::Plan& plan) {
  const auto is_array = [](const plan::Operand& o) {
    return o.strides_bytes == Dims{itemsize(o.dtype)};
  };
  return std::ranges::all_of(plan.moves(), [&](const plan::Move& move) {
    return (move.is_plain_copy() || move.expr.kind == plan::Expr::Kind::kReduce) &&
           is_array(move.dst) && std::ranges::all_of(move.sources, is_array);
  });
}

FlatMoves::FlatMoves(const plan::Plan& plan, const Kernels& kernels, bool is_non_temporal)
    : kernels_(&kernels), is_non_temporal_(is_non_temporal) {
  items_.reserve(plan.moves().size());
  for (const plan::Move& move : plan.moves()) {
    Item& item = items_.emplace_back(
        Item{&move, {move.shape[0] * itemsize(move.dst.dtype), 1, {}, {Offsets()}}, {}});
    if (!move.is_plain_copy()) {
      item.evaluator.emplace(move.expr, move.sources[0].dtype, move.dst.dtype, kernels,
                             /*fetches_ahead=*/true);
    }
  }
}

void FlatMoves::run(std::span<std::byte* const> addresses) const {
  const auto address_of = [&](const plan::Operand& o) {
    return addresses[o.buffer] + o.offset_bytes;
  };
  PrefetchPipeline idle;
  for (const Item& item : items_) {
    const plan::Move& move = *item.move;
    if (item.evaluator) {
      SmallBuffer<const std::byte*> sources(move.sources.size());
      std::ranges::transform(move.sources, sources.data(), address_of);
      item.evaluator->run(address_of(move.dst), sources.span(), move.shape[0], idle);
    } else if (is_non_temporal_) {
      kernels_->copy_runs_nt(address_of(move.dst), address_of(move.sources[0]), item.run, idle);
    } else {
      std::memmove(address_of(move.dst), address_of(move.sources[0]), item.run.bytes);
    }
  }
  if (is_non_temporal_) kernels_->fence();
}

std::string FlatMoves::describe() const {
  return fmt::format("{} flat moves{}", items_.size(), is_non_temporal_ ? ", streamed" : "");
}

}  // namespace restride::cpu
