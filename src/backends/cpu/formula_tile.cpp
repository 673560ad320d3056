#include "backends/cpu/formula_tile.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/small_buffer.h"
#include "plan/vector_width.h"

namespace restride::cpu {
namespace {

using Array = FormulaSteps::Array;

/// Of a register: enough to hide the calls, few enough to keep the pump's strokes evenly spread.
constexpr int64_t kRegisterBytes = 2 * kKiB;
constexpr int64_t kShortestRow = 16;

/// A copy, a cast or a fill may lie beside a formula in one sweep.
Formula formula_of(const Sweep::Part& part, DType dtype) {
  if (part.expr.formula) return *part.expr.formula;
  FormulaBuilder builder;
  return builder.finish(part.sources.empty()
                            ? builder.constant(part.expr.value, dtype)
                            : builder.cast(builder.load(0, part.sources[0].dtype), dtype));
}

Operand dense(const Dims& shape, DType dtype) {
  return Operand::of(0, dtype, Layout::contiguous(shape));
}

Move canonical(Move move) {
  canonicalize(move);
  return move;
}

}  // namespace

FormulaTile::FormulaTile(const Sweep::Part& part, const Shape& result, const Kernels& kernels,
                         bool search)
    : kernels_(&kernels),
      steps_(plan_steps(formula_of(part, result.dtype), kernels)),
      scratch_end_(result.scratch_offset) {
  const Dims& shape = result.shape;
  const auto take_scratch = [&](DType dtype) {
    return std::exchange(scratch_end_,
                         scratch_end_ + round_up(product(shape) * itemsize(dtype), kLineBytes));
  };
  Move move{shape, {0, result.dtype, 0, result.strides_bytes}, part.sources, Expr()};
  const Move merged = canonical(move);
  const bool flattens = inner_access(merged.shape, merged.dst) != InnerAccess::kConsecutive ||
                        (merged.shape.size() > 1 && merged.shape.back() < kShortestRow);
  int64_t spare_bytes = 0;
  for (size_t i = 0; i < move.sources.size(); ++i) {
    Operand& source = move.sources[i];
    const Operand packed = dense(shape, source.dtype);
    const TileMove gathering(shape, source.strides_bytes, packed.strides_bytes,
                             itemsize(source.dtype));
    source.offset_bytes = 0;
    std::optional<Staged>& staged = gathers_.emplace_back();
    if (!flattens && inner_access(merged.shape, merged.sources[i]) == InnerAccess::kConsecutive)
      continue;
    source = packed;
    if (gathering.axes.empty()) continue;
    // What follows is still free, and serves as the gather's spare row.
    const int64_t offset = take_scratch(source.dtype);
    staged.emplace(
        Staged{Gather(gathering, {offset, scratch_end_, false}, kernels, search), offset});
    spare_bytes = std::max(spare_bytes, scratch_end_ - offset);
    work_bytes_ += staged->gather.work_bytes();
  }
  if (flattens) {
    move.dst = dense(shape, result.dtype);
    const TileMove spreading(shape, move.dst.strides_bytes, result.strides_bytes,
                             itemsize(result.dtype));
    if (!spreading.axes.empty()) {
      spread_ = plan_runs(spreading, /*follow_source=*/false);
      dense_offset_ = take_scratch(result.dtype);
      work_bytes_ += product(shape) * itemsize(result.dtype);
    }
  }
  plan_blocks(canonical(std::move(move)));
  registers_offset_ = scratch_end_;
  scratch_end_ += std::max(steps_.num_registers * register_bytes_, spare_bytes);
  work_bytes_ += product(shape) * std::ssize(steps_.steps);
}

void FormulaTile::plan_blocks(Move move) {
  std::vector<Operand> operands = std::move(move.sources);
  operands.insert(operands.begin(), move.dst);
  Dims shape = move.shape;
  const int last = shape.size() - 1;
  const int rows_dim =
      last == 0
          ? -1
          : static_cast<int>(std::max_element(shape.begin(), shape.end() - 1) - shape.begin());
  const int64_t most = kRegisterBytes / std::max<int64_t>(steps_.widest_element_bytes, 4);

  Dims block = Dims::filled(shape.size(), 1);
  block[last] = std::min(shape[last], most);
  if (rows_dim >= 0) block[rows_dim] = std::min(shape[rows_dim], most / block[last]);
  Dims grid = shape;
  for (int d = 0; d <= last; ++d) grid[d] = ceil_div(shape[d], block[d]);
  Dims index = Dims::filled(shape.size(), 0);
  do {
    Dims start = index;
    for (int d = 0; d <= last; ++d) start[d] *= block[d];
    const auto extent = [&](int d) { return d < 0 ? 1 : std::min(block[d], shape[d] - start[d]); };
    blocks_.push_back({extent(rows_dim), extent(last)});
    for (const Operand& operand : operands)
      block_offsets_.push_back(dot(start, operand.strides_bytes));
  } while (next_index(index, grid));

  for (const Operand& operand : operands)
    pitches_.push_back(rows_dim < 0 ? 0 : operand.strides_bytes[rows_dim]);
  register_bytes_ = round_up(product(block) * steps_.widest_element_bytes, kLineBytes);
  for (const auto& [value, element_bytes] : steps_.constants) {
    constants_.push_back(repeat_value(value, element_bytes, product(block)));
  }
}

void FormulaTile::run(std::byte* result, std::byte* scratch, std::span<const SourceCursor> sources,
                      Pump& pump) const {
  const size_t count = pitches_.size();
  SmallBuffer<std::byte*> bases(count);
  bases[0] = spread_ ? scratch + dense_offset_ : result;
  for (size_t i = 0; i < gathers_.size(); ++i) {
    const std::optional<Staged>& staged = gathers_[i];
    if (staged) staged->gather.run(scratch, sources[i].address, sources[i].readable_bytes, pump);
    bases[i + 1] = staged ? scratch + staged->offset : const_cast<std::byte*>(sources[i].address);
  }
  SmallBuffer<Rows> operands(count);
  const int64_t* offset = block_offsets_.data();
  for (const Block block : blocks_) {
    for (size_t i = 0; i < count; ++i) operands[i] = {bases[i] + *offset++, pitches_[i]};
    run_block(block, operands.data(), scratch + registers_offset_, pump);
  }
  if (spread_) kernels_->copy_runs(result, bases[0], *spread_, pump);
}

void FormulaTile::run_block(Block block, const Rows* operands, std::byte* registers,
                            Pump& pump) const {
  for (const FormulaSteps::Step& step : steps_.steps) {
    pump.advance(block.rows * block.columns);
    std::array<Rows, 5> arrays;  // NOLINT(*-member-init)
    bool is_dense = true;
    size_t count = 0;
    for (const auto [kind, index, element_bytes] : step.arrays) {
      Rows& rows = arrays[count++];
      const int64_t row_bytes = block.columns * element_bytes;
      if (kind == Array::Kind::kRegister) {
        rows = {registers + index * register_bytes_, row_bytes};
      } else if (kind == Array::Kind::kConstant) {
        rows = {const_cast<std::byte*>(constants_[index].data()), 0};
      } else {
        rows = operands[kind == Array::Kind::kResult ? 0 : index + 1];
        is_dense &= rows.pitch_bytes == row_bytes;
      }
    }
    const auto [rows, columns] = is_dense ? Block{1, block.rows * block.columns} : block;
    if (step.arithmetic != nullptr) {
      step.arithmetic(arrays.data(), rows, columns);
      continue;
    }
    for (int64_t row = 0; row < rows; ++row) {
      std::array<const std::byte*, 3> in{};
      for (size_t i = 1; i < count; ++i) in[i - 1] = arrays[i].data + row * arrays[i].pitch_bytes;
      std::byte* const out = arrays[0].data + row * arrays[0].pitch_bytes;
      if (step.map != nullptr) {
        step.map(out, in.data(), columns);
      } else if (step.cast != nullptr) {
        step.cast(out, in[0], columns);
      } else {
        std::memmove(out, in[0], columns * step.arrays[0].element_bytes);
      }
    }
  }
}

std::string FormulaTile::describe() const {
  std::string text;
  for (const std::optional<Staged>& staged : gathers_) {
    if (staged) text += staged->gather.describe() + ", ";
  }
  return text +
         fmt::format("{} steps on {}x{}", steps_.steps.size(), blocks_[0].rows, blocks_[0].columns);
}

int64_t FormulaTile::size_bytes() const {
  auto bytes = static_cast<int64_t>(
      sizeof(FormulaTile) + blocks_.size() * sizeof(Block) + 8 * block_offsets_.size() +
      steps_.steps.size() * (sizeof(FormulaSteps::Step) + 5 * sizeof(Array)));
  for (const std::vector<std::byte>& row : constants_) bytes += std::ssize(row);
  for (const std::optional<Staged>& staged : gathers_) {
    bytes += static_cast<int64_t>(sizeof(staged)) + (staged ? staged->gather.size_bytes() : 0);
  }
  return bytes + (spread_ ? cpu::size_bytes(*spread_) : 0);
}

}  // namespace restride::cpu
