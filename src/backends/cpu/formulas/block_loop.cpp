#include "backends/cpu/formulas/block_loop.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/small_buffer.h"

namespace restride::cpu {
namespace {

/// Enough to hide the calls, and few enough that several registers fit beside the sources.
constexpr int64_t kBlockElements = 1024;
/// One loop needs no register. With more, a lane would add too many terms in a row.
constexpr int64_t kLoneBlockElements = 8192;

}  // namespace

BlockLoop::BlockLoop(const plan::Formula& formula, std::span<const Operand> sources,
                     std::span<const Sink> sinks, const Dims& shape, int column_dim,
                     const Kernels& kernels)
    : shape_(shape), column_dim_(column_dim) {
  for (int d = 0; d < shape.size(); ++d) {
    if (d != column_dim && shape[d] > 1 && (row_dim_ < 0 || shape[d] >= shape[row_dim_]))
      row_dim_ = d;
  }
  std::vector<size_t> staged;
  // True if it has one element for each row, and may keep that.
  const auto add = [&](const Operand& operand, bool may_repeat) {
    const Stream& stream =
        streams_.emplace_back(Stream{operand, row_dim_ < 0 ? 0 : operand.strides_bytes[row_dim_],
                                     operand.strides_bytes[column_dim]});
    if (may_repeat && stream.column_step == 0) return true;
    if (shape[column_dim] > 1 && stream.column_step != operand.element_bytes)
      staged.push_back(streams_.size() - 1);
    return false;
  };
  CallOptions options;
  for (const Sink& sink : sinks)
    options.results.push_back({sink.value, sink.op, add(sink.place, sink.op.has_value())});
  num_results_ = streams_.size();
  for (int i = 0; i < std::ssize(sources); ++i) {
    if (add(sources[i], shape[column_dim] > 1)) options.one_per_row.push_back(i);
  }
  calls_ = plan_calls(formula, kernels, std::move(options));

  const int64_t most = calls_.is_one_loop() && staged.empty() ? kLoneBlockElements : kBlockElements;
  block_.columns = std::min(shape[column_dim], most);
  if (row_dim_ >= 0) block_.rows = std::min(shape[row_dim_], most / block_.columns);
  const int64_t elements = block_.rows * block_.columns;
  for (const size_t i : staged) {
    streams_[i].staged_at = registers_at_;
    registers_at_ += round_up(elements * streams_[i].operand.element_bytes, kLineBytes);
  }
  scratch_bytes_ = registers_at_ + calls_.reserve(elements);
}

void BlockLoop::run(std::byte* const* addresses, int64_t count, std::byte* scratch,
                    PrefetchPipeline& pipeline) const {
  Dims outer = shape_;
  outer[0] = std::min(outer[0], count);
  const int64_t columns = std::exchange(outer[column_dim_], 1);
  const int64_t rows = row_dim_ < 0 ? 1 : std::exchange(outer[row_dim_], 1);
  const size_t size = streams_.size();
  SmallBuffer<Rows, 96> buffer(3 * size);
  Rows* const origins = buffer.data();
  Rows* const places = origins + size;
  Dims index = Dims::filled(outer.size(), 0);
  do {
    for (size_t i = 0; i < size; ++i) {
      const Operand& operand = streams_[i].operand;
      origins[i].data = addresses[operand.number] + dot(index, operand.strides_bytes);
    }
    for (int64_t row = 0; row < rows; row += block_.rows) {
      for (int64_t column = 0; column < columns; column += block_.columns) {
        for (size_t i = 0; i < size; ++i) {
          const Stream& stream = streams_[i];
          places[i] = {origins[i].data + row * stream.row_step + column * stream.column_step,
                       stream.row_step};
        }
        run_block({std::min(block_.rows, rows - row), std::min(block_.columns, columns - column)},
                  places, places + size, scratch, pipeline);
      }
    }
  } while (next_index(index, outer));
}

void BlockLoop::run_block(KernelCalls::Block block, const Rows* places, Rows* arrays,
                          std::byte* scratch, PrefetchPipeline& pipeline) const {
  const auto copy = [&](Rows to, Rows from, Offsets step, int64_t element_bytes) {
    Offsets pitch{from.pitch_bytes, to.pitch_bytes};
    auto [rows, columns] = block;
    if (rows >= 8 && (pitch.src == element_bytes || pitch.dst == element_bytes)) {  // transposed
      std::swap(step, pitch);
      std::swap(rows, columns);
    }
    for (int64_t row = 0; row < rows; ++row)
      copy_elements(to.data + row * pitch.dst, from.data + row * pitch.src, step, columns,
                    element_bytes);
  };
  for (size_t i = 0; i < streams_.size(); ++i) {
    const Stream& stream = streams_[i];
    const int64_t size = stream.operand.element_bytes;
    arrays[i] =
        stream.staged_at ? Rows{scratch + *stream.staged_at, block.columns * size} : places[i];
    if (stream.staged_at && i >= num_results_)
      copy(arrays[i], places[i], {stream.column_step, size}, size);
  }
  calls_.run(block, arrays, scratch + registers_at_, pipeline);
  for (size_t i = 0; i < num_results_; ++i) {
    const Stream& stream = streams_[i];
    const int64_t size = stream.operand.element_bytes;
    if (stream.staged_at) copy(places[i], arrays[i], {size, stream.column_step}, size);
  }
}

int64_t BlockLoop::work() const { return product(shape_) * std::ssize(calls_.calls); }

int64_t BlockLoop::size_bytes() const {
  return static_cast<int64_t>(sizeof(BlockLoop) + streams_.size() * sizeof(Stream)) +
         calls_.size_bytes();
}

}  // namespace restride::cpu
