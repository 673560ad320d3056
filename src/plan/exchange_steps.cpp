#include "plan/exchange_steps.h"

#include <algorithm>
#include <unordered_map>

namespace restride {
namespace {

/// Visits row-major stretches of `shape` that are boxes of at most `most` elements: (2, 3, 4) by 9
/// is (1, 2, 4), (1, 1, 4), and those two again.
template <class Visit>
void for_each_slab(const Dims& shape, int64_t most, const Visit& visit) {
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

class StepBuilder {
 public:
  explicit StepBuilder(const StepOptions& options) : options_(options), steps_(1) {}

  void send(int peer, const Parcel& parcel) {
    const DType dtype = parcel.at.dtype;
    for_each_slab(parcel.shape, options_.cell_bytes / itemsize(dtype), [&](const Box& slab) {
      const Operand source = starting_at(parcel.at, slab.start);
      const auto [step, cell] = take(options_.cell_to(peer), slab.shape, dtype);
      const bool is_direct = options_.is_direct && is_row_major(slab.shape, source);
      if (!is_direct) step->pack.push_back({slab.shape, cell, {source}, Expr()});
      step->sends.push_back(stretch(peer, slab.shape, is_direct ? source : cell));
    });
  }

  void receive(const Move& move) {
    const DType dtype = move.dst.dtype;
    const bool is_copy =
        move.sources.size() == 1 && move.expr.divisor == 1 && move.expr.factor == 1;
    for_each_slab(move.shape, options_.cell_bytes / itemsize(dtype), [&](const Box& slab) {
      Move part{slab.shape, starting_at(move.dst, slab.start), {}, move.expr};
      const bool is_direct = options_.is_direct && is_copy && is_row_major(slab.shape, part.dst);
      ExchangeStep* arrival = nullptr;
      for (const Operand& source : move.sources) {
        if (!is_stream(source.buffer)) {
          part.sources.push_back(starting_at(source, slab.start));
          continue;
        }
        const int peer = sender_of(source.buffer);
        const auto [step, cell] = take(options_.cell_from(peer), slab.shape, dtype);
        step->receives.push_back(stretch(peer, slab.shape, is_direct ? part.dst : cell));
        if (is_direct) return;
        part.sources.push_back(cell);
        arrival = step;
      }
      // Local moves keep pace with the streams, so that neighbouring boxes are written together.
      if (arrival == nullptr) arrival = take(kLocal, slab.shape, dtype).first;
      arrival->unpack.push_back(std::move(part));
    });
  }

  std::vector<ExchangeStep> finish() { return std::move(steps_); }

 private:
  static constexpr int kLocal = -1;

  struct Cursor {
    size_t step = 0;
    int64_t offset_bytes = 0;
  };

  static Stretch stretch(int peer, const Dims& shape, const Operand& at) {
    return {peer, at.buffer, at.offset_bytes, product(shape) * itemsize(at.dtype)};
  }

  /// The next place in a stream. The step is valid until a later one is taken.
  std::pair<ExchangeStep*, Operand> take(int buffer, const Dims& shape, DType dtype) {
    const int64_t size_bytes = product(shape) * itemsize(dtype);
    Cursor& cursor = cursors_[buffer];
    if (cursor.offset_bytes + size_bytes > options_.cell_bytes) cursor = {cursor.step + 1, 0};
    if (cursor.step == steps_.size()) steps_.emplace_back();
    Operand cell = Operand::of(buffer, dtype, Layout::contiguous(shape));
    cell.offset_bytes = cursor.offset_bytes;
    cursor.offset_bytes += round_up(size_bytes, 64);
    return {&steps_[cursor.step], cell};
  }

  const StepOptions& options_;
  std::vector<ExchangeStep> steps_;
  std::unordered_map<int, Cursor> cursors_;
};

}  // namespace

std::vector<ExchangeStep> cut_into_steps(const Phase& phase, const StepOptions& options) {
  StepBuilder builder(options);
  for (const Phase::Send& send : phase.sends) builder.send(send.peer, send.parcel);
  for (const Move& move : phase.moves) builder.receive(move);
  return builder.finish();
}

}  // namespace restride
