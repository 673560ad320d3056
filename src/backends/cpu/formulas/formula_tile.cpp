#include "backends/cpu/formulas/formula_tile.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/small_buffer.h"
#include "plan/fusion/hoisting.h"
#include "plan/move/vector_width.h"

namespace restride::cpu {
namespace {

/// Of a register: enough to hide the calls, few enough to keep the pipeline's strokes evenly
/// spread.
constexpr int64_t kRegisterBytes = 2 * kKiB;
constexpr size_t kUsualArrays = 80;
/// Shorter rows are joined into one dense array.
constexpr int64_t kLeastColumns = 16;

/// A copy, a cast or a fill may lie beside a formula in one sweep.
plan::Formula formula_of(const plan::Sweep::Part& part, DType dtype) {
  if (part.expr.formula) return *part.expr.formula;
  plan::FormulaBuilder builder;
  return builder.finish(part.sources.empty()
                            ? builder.constant(part.expr.value, dtype)
                            : builder.cast(builder.load(0, part.sources[0].dtype), dtype));
}

plan::Operand dense(const Dims& shape, DType dtype) {
  return plan::Operand::of(0, dtype, Layout::contiguous(shape));
}

plan::Move canonical(plan::Move move) {
  plan::canonicalize(move);
  return move;
}

}  // namespace

FormulaTile::FormulaTile(const plan::Sweep::Part& part, const Shape& result, const Kernels& kernels,
                         bool search)
    : FormulaTile(formula_of(part, result.dtype), part.sources, result, kernels, search) {}

FormulaTile::FormulaTile(plan::Formula formula, std::span<const plan::Operand> sources,
                         const Shape& result, const Kernels& kernels, bool search)
    : kernels_(&kernels),
      num_sources_(sources.size()),
      next_offset_(result.scratch_offset),
      scratch_end_(result.scratch_offset) {
  plan::Move move{result.shape,
                  {0, result.dtype, 0, result.strides_bytes},
                  plan_inputs(formula, sources, result.shape, search),
                  plan::Expr()};
  plan_staging(move, search);
  plan::canonicalize(move);
  calls_ = plan_calls(formula, kernels);
  plan_blocks(std::move(move));
  registers_offset_ = next_offset_;
  scratch_end_ = std::max(scratch_end_, registers_offset_ + registers_bytes_);
  work_bytes_ += product(result.shape) * std::ssize(calls_.calls);
}

int64_t FormulaTile::take_scratch(const Dims& shape, DType dtype) {
  const int64_t bytes = round_up(product(shape) * itemsize(dtype), kLineBytes);
  return std::exchange(next_offset_, next_offset_ + bytes);
}

/// Has each load name its input, and gives their strides.
std::vector<plan::Operand> FormulaTile::plan_inputs(plan::Formula& formula,
                                                    std::span<const plan::Operand> sources,
                                                    const Dims& shape, bool search) {
  std::vector<plan::Hoisted> hoisted;
  if (search) hoisted = plan::hoist(formula, shape, sources);
  std::vector<plan::Operand> operands;
  for (plan::Instruction& load : formula) {
    if (load.kind != plan::Instruction::Kind::kLoad) continue;
    const int source = std::exchange(load.args[0], static_cast<int>(inputs_.size()));
    Input& input = inputs_.emplace_back();
    if (source < std::ssize(sources)) {
      input.source = source;
      operands.push_back({0, load.dtype, 0, sources[source].strides_bytes});
      continue;
    }
    plan::Hoisted& value = hoisted[source - sources.size()];
    Dims& strides = operands.emplace_back(dense(value.shape, load.dtype)).strides_bytes;
    input.hoisted_offset = take_scratch(value.shape, load.dtype);
    input.hoisted_bytes = product(value.shape) * itemsize(load.dtype);
    input.hoisted = std::make_unique<FormulaTile>(
        std::move(value.formula), sources, Shape{value.shape, load.dtype, strides, next_offset_},
        *kernels_, search);
    scratch_end_ = std::max(scratch_end_, input.hoisted->scratch_end());
    work_bytes_ += input.hoisted->work_bytes();
    for (int d = 0; d < shape.size(); ++d) strides[d] *= value.shape[d] > 1 ? 1 : 0;
  }
  return operands;
}

/// Gives every operand consecutive rows, in scratch memory if it has none.
void FormulaTile::plan_staging(plan::Move& move, bool search) {
  const Dims& shape = move.shape;
  const plan::Move merged = canonical(move);
  const bool flattens =
      plan::inner_access(merged.shape, merged.dst) != plan::InnerAccess::kConsecutive ||
      (merged.shape.size() > 1 && merged.shape.back() < kLeastColumns);
  for (size_t i = 0; i < move.sources.size(); ++i) {
    if (!flattens &&
        plan::inner_access(merged.shape, merged.sources[i]) == plan::InnerAccess::kConsecutive)
      continue;
    plan::Operand& source = move.sources[i];
    const plan::Operand packed = dense(shape, source.dtype);
    const TileMove gathering(shape, source.strides_bytes, packed.strides_bytes,
                             itemsize(source.dtype));
    source = packed;
    if (gathering.axes.empty()) continue;
    // What follows is still free, and serves as the gather's spare row.
    Input& input = inputs_[i];
    input.gathered_offset = take_scratch(shape, source.dtype);
    input.gather = std::make_unique<Gather>(
        gathering, ScratchPlace{input.gathered_offset, next_offset_, false}, *kernels_, search);
    scratch_end_ = std::max(scratch_end_, 2 * next_offset_ - input.gathered_offset);
    work_bytes_ += input.gather->work_bytes();
  }
  if (!flattens) return;
  const plan::Operand result = std::exchange(move.dst, dense(shape, move.dst.dtype));
  const TileMove spreading(shape, move.dst.strides_bytes, result.strides_bytes,
                           itemsize(result.dtype));
  if (spreading.axes.empty()) return;
  spread_ = plan_runs(spreading, /*follow_source=*/false);
  dense_offset_ = take_scratch(shape, result.dtype);
  work_bytes_ += product(shape) * itemsize(result.dtype);
}

void FormulaTile::plan_blocks(plan::Move move) {
  std::vector<plan::Operand> operands = std::move(move.sources);
  operands.insert(operands.begin(), move.dst);
  Dims shape = move.shape;
  const int last = shape.size() - 1;
  const int rows_dim =
      last == 0
          ? -1
          : static_cast<int>(std::max_element(shape.begin(), shape.end() - 1) - shape.begin());
  const int64_t most = calls_.is_one_loop()
                           ? product(shape)
                           : kRegisterBytes / std::max<int64_t>(calls_.widest_element_bytes, 4);

  Dims block = Dims::filled(shape.size(), 1);
  block[last] = std::min(shape[last], most);
  if (rows_dim >= 0) block[rows_dim] = std::min(shape[rows_dim], most / block[last]);
  Dims grid = shape;
  for (int d = 0; d <= last; ++d) grid[d] = ceil_div(shape[d], block[d]);
  Dims index = Dims::filled(shape.size(), 0);
  do {
    Dims start = index;
    for (int d = 0; d <= last; ++d) start[d] *= block[d];
    blocks_.push_back(
        {rows_dim < 0 ? 1 : std::min(block[rows_dim], shape[rows_dim] - start[rows_dim]),
         index[last] == grid[last] - 1 ? shape[last] - start[last] : block[last]});
    for (const plan::Operand& operand : operands)
      block_offsets_.push_back(dot(start, operand.strides_bytes));
  } while (next_index(index, grid));

  for (const plan::Operand& operand : operands)
    pitches_.push_back(rows_dim < 0 ? 0 : operand.strides_bytes[rows_dim]);
  registers_bytes_ = calls_.reserve(product(block));
}

void FormulaTile::run(std::byte* result, std::byte* scratch, std::span<const SourceCursor> sources,
                      PrefetchPipeline& pipeline) const {
  const size_t count = pitches_.size();
  SmallBuffer<std::byte*, kUsualArrays> bases(count);
  bases[0] = spread_ ? scratch + dense_offset_ : result;
  for (const Input& input : inputs_) {
    if (input.hoisted)
      input.hoisted->run(scratch + input.hoisted_offset, scratch, sources, pipeline);
  }
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Input& input = inputs_[i];
    const auto [address, readable_bytes] =
        input.hoisted ? SourceCursor{scratch + input.hoisted_offset, input.hoisted_bytes}
                      : sources[input.source];
    if (input.gather) input.gather->run(scratch, address, readable_bytes, pipeline);
    bases[i + 1] = input.gather ? scratch + input.gathered_offset : const_cast<std::byte*>(address);
  }
  SmallBuffer<Rows, kUsualArrays> operands(count);
  const int64_t* offset = block_offsets_.data();
  for (const Block block : blocks_) {
    for (size_t i = 0; i < count; ++i) operands[i] = {bases[i] + *offset++, pitches_[i]};
    calls_.run(block, operands.data(), scratch + registers_offset_, pipeline);
  }
  if (spread_) kernels_->copy_runs(result, bases[0], *spread_, pipeline);
}

std::string FormulaTile::describe() const {
  std::string text;
  for (const Input& input : inputs_) {
    if (input.hoisted) text += "once {" + input.hoisted->describe() + "}, ";
    if (input.gather) text += input.gather->describe() + ", ";
  }
  return text +
         fmt::format("{} steps on {}x{}", calls_.calls.size(), blocks_[0].rows, blocks_[0].columns);
}

int64_t FormulaTile::size_bytes() const {
  const size_t own = sizeof(FormulaTile) + blocks_.size() * sizeof(Block) +
                     8 * block_offsets_.size() + inputs_.size() * sizeof(Input);
  int64_t bytes = static_cast<int64_t>(own) + calls_.size_bytes();
  for (const Input& input : inputs_) {
    bytes += (input.hoisted ? input.hoisted->size_bytes() : 0) +
             (input.gather ? input.gather->size_bytes() : 0);
  }
  return bytes + (spread_ ? cpu::size_bytes(*spread_) : 0);
}

}  // namespace restride::cpu
