#include "backends/gpu/row_job.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>

#include "plan/move/vector_width.h"

namespace restride::gpu {
namespace {

constexpr int64_t kLongRowBytes = 2 * kKiB;

bool is_consecutive(const Assignment& assignment, const plan::Operand& operand) {
  return plan::inner_access(assignment.shape, operand) == plan::InnerAccess::kConsecutive;
}

bool has_wide_values(const Assignment& assignment) {
  const auto is_wide = [](const auto& value) { return itemsize(value.dtype) > 4; };
  return std::ranges::any_of(assignment.formula, is_wide) ||
         std::ranges::any_of(assignment.inputs, is_wide) || is_wide(assignment.outputs[0]);
}

/// A copy of consecutive elements needs to know nothing of their size, or of their alignment.
void reduce_to_bytes(Assignment& assignment) {
  if (!assignment.is_plain() || assignment.is_interpreted || assignment.inputs.size() != 1 ||
      !is_consecutive(assignment, assignment.outputs[0]) ||
      !is_consecutive(assignment, assignment.inputs[0])) {
    return;
  }
  assignment.shape.back() *= assignment.output_bytes();
  assignment.formula[0].dtype = DType::kUInt8;
  for (plan::Operand* operand : {assignment.outputs.data(), assignment.inputs.data()}) {
    operand->dtype = DType::kUInt8;
    operand->strides_bytes.back() = 1;
  }
}

/// How the outputs' rows are cut into vectors.
struct RowCut {
  int lanes = 1;
  Access access = Access::kStrided;
  /// What the vectors of ragged rows count from, in bytes.
  int64_t boundary = 1;
  int64_t vectors = 0;
};

RowCut cut_rows(const Assignment& assignment, Residues residues, const Options& options) {
  const plan::Operand& output = assignment.outputs[0];
  const int64_t length = assignment.shape.back();
  if (!has_aligned_elements(output, residues)) return {1, Access::kUnaligned, 1, length};
  if (!is_consecutive(assignment, output) || assignment.is_minor || assignment.goes_by_lines)
    return {1, Access::kStrided, 1, length};
  const int lanes = lanes_for(assignment);
  const int64_t size = assignment.output_bytes();
  // A warp that starts inside a sector would share two of them with its neighbours.
  const int64_t boundary = length * size >= kLongRowBytes && assignment.outputs.size() == 1
                               ? std::max(options.boundary_bytes, lanes * size)
                               : lanes * size;
  const bool starts_aligned = row_alignment(output, residues) >= std::min(boundary, kSectorBytes);
  const bool has_only_ragged_body =
      assignment.is_plain() &&
      (assignment.inputs.empty() || !is_consecutive(assignment, assignment.inputs[0]));
  if (!starts_aligned) {
    return {lanes, Access::kShifted, boundary, ceil_div(length + boundary / size - 1, lanes)};
  }
  return {lanes, length % lanes != 0 || has_only_ragged_body ? Access::kShifted : Access::kAligned,
          1, ceil_div(length, lanes)};
}

bool is_invariant(const Assignment& assignment, const plan::Operand& input, const RowCut& cut,
                  int d) {
  return d + 1 < assignment.shape.size() && input.strides_bytes[d] == 0 &&
         assignment.outputs[0].strides_bytes[d] % cut.boundary == 0;
}

/// The dimension for a thread's repeats; the last stands for the row. It should keep them all busy,
/// spare loads, and lengthen the sources' runs.
int choose_repeat_dim(const Assignment& assignment, const RowCut& cut) {
  const auto busy_share = [](int64_t count, int64_t group) {
    return static_cast<double>(count) / static_cast<double>(round_up(count, group));
  };
  const int row = assignment.shape.size() - 1;
  if (assignment.goes_by_lines) return row;
  int best = row;
  double best_score = busy_share(cut.vectors, 4 * kWarpThreads) + 0.02;
  for (int d = row - 1; d >= 0; --d) {
    double score = busy_share(assignment.shape[d], 4);
    for (const plan::Operand& input : assignment.inputs) {
      const int64_t stride = std::abs(input.strides_bytes[d]);
      if (is_invariant(assignment, input, cut, d)) {
        score += 2.0 / static_cast<double>(assignment.inputs.size());
      } else if (stride > 0 && stride < 512) {
        score += 0.2 / static_cast<double>(assignment.inputs.size());
      }
    }
    if (score > best_score) {
      best = d;
      best_score = score;
    }
  }
  return best;
}

/// An operand whose addresses are the distances from `output` to `input`.
plan::Operand difference(plan::Operand input, const plan::Operand& output, Residues residues) {
  input.offset_bytes -= residues[output.buffer] + output.offset_bytes;
  for (int d = 0; d < input.strides_bytes.size(); ++d)
    input.strides_bytes[d] -= output.strides_bytes[d];
  return input;
}

Body body_for(const Assignment& assignment, const RowCut& cut, int repeat_dim, Residues residues) {
  std::vector<BodyInput> inputs;
  for (const plan::Operand& input : assignment.inputs) {
    const int64_t lane_stride =
        is_consecutive(assignment, input) ? itemsize(input.dtype) : input.strides_bytes.back();
    int64_t alignment = row_alignment(input, residues);
    if (cut.access == Access::kShifted) {
      const bool keeps_step =
          !assignment.is_plain() && itemsize(input.dtype) == assignment.output_bytes();
      alignment = keeps_step
                      ? row_alignment(difference(input, assignment.outputs[0], residues), residues)
                      : 1;
    }
    inputs.push_back({input.dtype, input_access(input, lane_stride, cut.lanes, alignment, residues),
                      is_invariant(assignment, input, cut, repeat_dim)});
  }
  return Body::of(assignment, /*is_tiled=*/false, cut.lanes, cut.access, std::move(inputs));
}

/// Repeats spread the cost of finding the job and the thread's place, and that of the invariants.
int repeats_of(const Body& body, bool is_one_of_many) {
  if (!body.can_repeat()) return 1;
  if (body.reducer) return 2;
  if (body.has_costly_invariants() || (is_one_of_many && body.is_plain())) return 8;
  // Repeats that are far apart scatter memory's work, so a thread with much to do takes fewer.
  const bool streams = !std::ranges::all_of(body.inputs, &BodyInput::is_invariant);
  return body.results.size() > 1 && streams ? 2 : 4;
}

}  // namespace

int lanes_for(const Assignment& assignment) {
  int64_t widest = assignment.output_bytes();
  for (const plan::Operand& input : assignment.inputs) {
    // A table comes from the cache, so it may take two loads.
    widest = std::max(widest, itemsize(input.dtype) / (assignment.is_repeated(input) ? 2 : 1));
  }
  if (assignment.is_minor || assignment.goes_by_lines) return 1;
  if (assignment.is_interpreted) return has_wide_values(assignment) ? 1 : kInterpretedLanes;
  // The time to compile grows with inputs times lanes.
  const bool is_long = !assignment.reducer && assignment.inputs.size() > kMostInputsAtOnce;
  return static_cast<int>(std::max<int64_t>(kVectorBytes / widest / (is_long ? 2 : 1), 1));
}

Access input_access(const plan::Operand& input, int64_t lane_stride, int lanes, int64_t alignment,
                    Residues residues) {
  if (!has_aligned_elements(input, residues)) return Access::kUnaligned;
  const int64_t vector_bytes = lanes * itemsize(input.dtype);
  if (lane_stride == itemsize(input.dtype)) {
    if (alignment >= vector_bytes) return Access::kAligned;
    if (vector_bytes >= kVectorBytes) return Access::kShifted;
  }
  return lane_stride == 0 ? Access::kBroadcast : Access::kStrided;
}

void split_for_rows(Assignment assignment, const Options& options,
                    std::vector<Assignment>& pieces) {
  const Dims& shape = assignment.shape;
  // A row has at most a thread for each byte, and one more.
  const int64_t row_bytes = shape.back() * assignment.output_bytes();
  const int64_t rows = product(shape) / shape.back();
  if (rows * (row_bytes + 1) <= options.most_items) {
    pieces.push_back(std::move(assignment));
    return;
  }
  const int d = static_cast<int>(
      std::ranges::find_if(shape, [](int64_t size) { return size > 1; }) - shape.begin());
  const int64_t half = shape[d] < 256 ? shape[d] / 2 : round_up(shape[d] / 2, kSectorBytes);
  split_for_rows(assignment.sliced(d, {0, half}), options, pieces);
  split_for_rows(assignment.sliced(d, {half, shape[d]}), options, pieces);
}

void write_row_job(Assignment assignment, Residues residues, const Options& options,
                   TableWriter& writer) {
  reduce_to_bytes(assignment);
  const Dims& shape = assignment.shape;
  const int row = shape.size() - 1;
  const RowCut cut = cut_rows(assignment, residues, options);
  const int repeat_dim = choose_repeat_dim(assignment, cut);
  const Body body = body_for(assignment, cut, repeat_dim, residues);
  int repeats =
      assignment.is_interpreted ? kInterpretedUnroll : repeats_of(body, writer.num_jobs() > 16);
  int64_t warp = kWarpThreads;
  if (assignment.goes_by_lines) {
    repeats = static_cast<int>(std::min(options.line_elements, cut.vectors));
    warp = 1;
  }

  const int64_t row_threads =
      repeat_dim == row ? ceil_div(cut.vectors, repeats * warp) * warp : cut.vectors;
  int64_t threads = row_threads;
  int64_t group_rows = 1;
  std::vector<Divisor> dims;
  for (int d = row - 1; d >= 0; --d) {
    dims.push_back(divisor(d == repeat_dim ? ceil_div(shape[d], repeats) : shape[d]));
    threads *= dims.back().size;
    if (d > repeat_dim) group_rows *= shape[d];
  }

  Arguments arguments{static_cast<uint32_t>(assignment.outputs.size() + assignment.inputs.size()),
                      static_cast<uint32_t>(kFirstStrideWord + shape.size()), writer.end(), 0};
  for (const std::vector<plan::Operand>* operands : {&assignment.outputs, &assignment.inputs}) {
    for (const plan::Operand& operand : *operands) {
      const Dims& own = operand.strides_bytes;
      Dims strides = {repeat_dim == row ? 0 : own[repeat_dim]};
      for (int d = row - 1; d >= 0; --d)
        strides.push_back(own[d] * (d == repeat_dim ? repeats : 1));
      writer.append_operand(operand, own.back(), {strides.begin(), strides.end()});
    }
  }
  arguments.constants_at = writer.append_constants(assignment, body);

  const int64_t blocks = ceil_div(threads, kBlockThreads);
  const uint32_t at = writer.append(
      RowJob{.header = {static_cast<uint32_t>(blocks), 0},
             .arguments = arguments,
             .threads = static_cast<uint32_t>(threads),
             .row_threads = divisor(row_threads),
             .rank = static_cast<uint32_t>(row),
             .row_length = static_cast<int32_t>(shape.back()),
             .repeats = repeats,
             .repeat_size = repeat_dim == row ? 0 : static_cast<int32_t>(shape[repeat_dim]),
             .group_rows = divisor(group_rows),
             .groups = divisor(ceil_div(shape[repeat_dim], repeats)),
             .boundary_mask = static_cast<uint32_t>(cut.boundary - 1)},
      dims);
  writer.refer_to(body, at + offsetof(JobHeader, body));
  writer.add_job(at, blocks, 0,
                 fmt::format("rows {}: {}; {} repeats along dimension {}", to_string(shape),
                             to_string(body), repeats, repeat_dim));
}

}  // namespace restride::gpu
