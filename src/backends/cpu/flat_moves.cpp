#include "backends/cpu/flat_moves.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "core/small_buffer.h"

namespace restride::cpu {

bool FlatMoves::suit(const Plan& plan) {
  const auto is_array = [](const Operand& o) { return o.strides_bytes == Dims{itemsize(o.dtype)}; };
  return std::ranges::all_of(plan.moves(), [&](const Move& move) {
    return (move.is_plain_copy() || move.expr.kind == Expr::Kind::kReduce) && is_array(move.dst) &&
           std::ranges::all_of(move.sources, is_array);
  });
}

FlatMoves::FlatMoves(const Plan& plan, const Kernels& kernels, bool streams)
    : kernels_(&kernels), streams_(streams) {
  items_.reserve(plan.moves().size());
  for (const Move& move : plan.moves()) {
    Item& item = items_.emplace_back(
        Item{&move, {move.shape[0] * itemsize(move.dst.dtype), 1, {}, {Offsets()}}, {}});
    if (!move.is_plain_copy()) {
      item.evaluator.emplace(move.expr, move.sources[0].dtype, move.dst.dtype, kernels,
                             /*fetches_ahead=*/true);
    }
  }
}

void FlatMoves::run(std::span<std::byte* const> addresses) const {
  const auto address_of = [&](const Operand& o) { return addresses[o.buffer] + o.offset_bytes; };
  Pump idle;
  for (const Item& item : items_) {
    const Move& move = *item.move;
    if (item.evaluator) {
      SmallBuffer<const std::byte*> sources(move.sources.size());
      std::ranges::transform(move.sources, sources.data(), address_of);
      item.evaluator->run(address_of(move.dst), sources.span(), move.shape[0], idle);
    } else if (streams_) {
      kernels_->stream_runs(address_of(move.dst), address_of(move.sources[0]), item.run, idle);
    } else {
      std::memmove(address_of(move.dst), address_of(move.sources[0]), item.run.bytes);
    }
  }
  if (streams_) kernels_->fence();
}

std::string FlatMoves::describe() const {
  return fmt::format("{} flat moves{}", items_.size(), streams_ ? ", streamed" : "");
}

}  // namespace restride::cpu
