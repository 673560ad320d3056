#include "plan/schedule/rounds.h"

#include <algorithm>
#include <unordered_map>

namespace restride::plan {

void for_each_slab(const Dims& shape, int64_t most, FunctionRef<void(const Box& slab)> visit) {
  const int64_t count = product(shape);
  if (count == 0) return;
  Box slab = Box::whole(shape);
  if (count <= most) return visit(slab);
  int dim = 0;
  int64_t inner = count / shape[0];
  for (; inner > most; inner /= shape[++dim]) slab.shape[dim] = 1;
  const int64_t step = most / inner;
  Dims outer(std::span(shape.begin(), dim));
  Dims index = Dims::filled(dim, 0);
  do {
    std::ranges::copy(index, slab.start.begin());
    for (slab.start[dim] = 0; slab.start[dim] < shape[dim]; slab.start[dim] += step) {
      slab.shape[dim] = std::min(step, shape[dim] - slab.start[dim]);
      visit(slab);
    }
  } while (next_index(index, outer));
}

Operand starting_at(Operand operand, const Dims& start) {
  operand.offset_bytes += dot(start, operand.strides_bytes);
  return operand;
}

bool is_row_major(const Dims& shape, const Operand& operand) {
  int64_t stride = itemsize(operand.dtype);
  for (int d = shape.size() - 1; d >= 0; stride *= shape[d--]) {
    if (shape[d] > 1 && operand.strides_bytes[d] != stride) return false;
  }
  return true;
}

namespace {

class RoundBuilder {
 public:
  explicit RoundBuilder(const RoundOptions& options) : options_(options), rounds_(1) {}

  void send(int peer, const Part& part, DType dtype) {
    for_each_slab(part.shape, options_.cell_bytes / itemsize(dtype), [&](const Box& slab) {
      const Operand source = starting_at(part.at, slab.start);
      const auto [round, cell] = take(options_.cells.to(peer), slab.shape, dtype);
      const bool is_direct =
          options_.sends_directly && dtype == source.dtype && is_row_major(slab.shape, source);
      if (!is_direct) round->pack.push_back({slab.shape, cell, {source}, Expr()});
      round->transfer.sends.push_back(message(peer, slab.shape, is_direct ? source : cell));
    });
  }

  void receive(const Move& move) {
    const DType dtype = move.sources.empty() ? move.dst.dtype : move.sources[0].dtype;
    const bool is_copy = dtype == move.dst.dtype && move.sources.size() == 1 &&
                         move.expr.divisor == 1 && move.expr.factor == 1;
    for_each_slab(move.shape, options_.cell_bytes / itemsize(dtype), [&](const Box& slab) {
      Move part{slab.shape, starting_at(move.dst, slab.start), {}, move.expr};
      const bool is_direct =
          options_.receives_directly && is_copy && is_row_major(slab.shape, part.dst);
      Round* arrival = nullptr;
      for (const Operand& source : move.sources) {
        if (!is_remote(source.buffer)) {
          part.sources.push_back(starting_at(source, slab.start));
          continue;
        }
        const int peer = sender_of(source.buffer);
        const auto [round, cell] = take(options_.cells.from(peer), slab.shape, dtype);
        round->transfer.receives.push_back(message(peer, slab.shape, is_direct ? part.dst : cell));
        if (is_direct) return;
        part.sources.push_back(cell);
        arrival = round;
      }
      // Local moves keep pace with the messages, so that neighbouring boxes are written together.
      if (arrival == nullptr) arrival = take(kLocal, slab.shape, dtype).first;
      arrival->unpack.push_back(std::move(part));
    });
  }

  std::vector<Round> finish() { return std::move(rounds_); }

 private:
  static constexpr int kLocal = -1;

  struct Cursor {
    size_t round = 0;
    int64_t offset_bytes = 0;
  };

  static Message message(int peer, const Dims& shape, const Operand& at) {
    return {peer, {{at.buffer, at.offset_bytes}, product(shape) * itemsize(at.dtype)}};
  }

  /// The next place in a cell. The round is valid until a later one is taken.
  std::pair<Round*, Operand> take(int buffer, const Dims& shape, DType dtype) {
    const int64_t size_bytes = product(shape) * itemsize(dtype);
    Cursor& cursor = cursors_[buffer];
    if (cursor.offset_bytes + size_bytes > options_.cell_bytes) cursor = {cursor.round + 1, 0};
    if (cursor.round == rounds_.size()) rounds_.emplace_back();
    Operand cell = Operand::of(buffer, dtype, Layout::contiguous(shape));
    cell.offset_bytes = cursor.offset_bytes;
    cursor.offset_bytes += round_up(size_bytes, 64);
    return {&rounds_[cursor.round], cell};
  }

  const RoundOptions& options_;
  std::vector<Round> rounds_;
  std::unordered_map<int, Cursor> cursors_;
};

}  // namespace

std::vector<Round> cut_into_rounds(const Phase& phase, const RoundOptions& options) {
  RoundBuilder builder(options);
  for (const Phase::Send& send : phase.sends) builder.send(send.peer, send.part, send.dtype);
  for (const Move& move : phase.moves) builder.receive(move);
  return builder.finish();
}

}  // namespace restride::plan
