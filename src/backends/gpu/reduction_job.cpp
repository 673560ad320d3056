#include "backends/gpu/reduction_job.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstddef>

namespace restride::gpu {
namespace {

constexpr int kBlockBits = std::countr_zero(kBlockThreads);
/// About what the largest devices run at once.
constexpr int64_t kManyThreads = 128 * kKiB;

int bits_for(int64_t count) {
  return static_cast<int>(std::bit_width(static_cast<uint64_t>(count - 1)));
}

int vector_dim(const Assignment& assignment) {
  return (assignment.is_columnar ? assignment.kept_dims() : assignment.shape.size()) - 1;
}

Access team_access(const Assignment& assignment, const plan::Operand& operand, int lanes,
                   Residues residues) {
  const int along = vector_dim(assignment);
  const int64_t size = itemsize(operand.dtype);
  int64_t bits = residues[operand.buffer] + operand.offset_bytes;
  for (int d = 0; d < assignment.shape.size(); ++d)
    bits |= d == along ? 0 : operand.strides_bytes[d];
  if (alignment_of(bits) < size) return Access::kUnaligned;
  if (lanes == 1 || (!assignment.is_columnar && !assignment.varies(operand)))
    return Access::kAligned;
  if (operand.strides_bytes[along] == 0) return Access::kBroadcast;
  const bool is_aligned = alignment_of(bits) >= std::min<int64_t>(lanes * size, kVectorBytes);
  return operand.strides_bytes[along] == size && is_aligned ? Access::kAligned : Access::kStrided;
}

/// Not a scalar: NVRTC 12.9 and 13.0 never finish a kernel that reads one without moving to its
/// team.
bool is_common(const Assignment& assignment, const plan::Operand& operand) {
  const Dims& strides = operand.strides_bytes;
  return assignment.varies(operand) &&
         std::all_of(strides.begin(), strides.begin() + assignment.kept_dims(),
                     [](int64_t stride) { return stride == 0; });
}

/// It has a value for every element, and so comes from memory or goes there.
bool is_streamed(const Assignment& assignment, const plan::Operand& operand) {
  return assignment.varies(operand) && operand.strides_bytes[vector_dim(assignment)] != 0;
}

/// Whole vectors, or else single elements, so that all lengths share two bodies.
int team_lanes(const Assignment& assignment, Residues residues) {
  std::vector<const plan::Operand*> streams;
  for (const std::vector<plan::Operand>* operands : {&assignment.outputs, &assignment.inputs}) {
    for (const plan::Operand& operand : *operands) {
      if (is_streamed(assignment, operand)) streams.push_back(&operand);
    }
  }
  if (assignment.is_interpreted || streams.empty()) return 1;
  // The wider operands take two loads.
  int64_t narrowest = kVectorBytes;
  int64_t widest = 2;
  for (const plan::Operand* stream : streams) {
    narrowest = std::min(narrowest, itemsize(stream->dtype));
    widest = std::max(widest, itemsize(stream->dtype));
  }
  const auto lanes = static_cast<int>(kVectorBytes / std::max({narrowest, widest / 2, int64_t{2}}));
  const bool has_vectors = std::ranges::any_of(streams, [&](const plan::Operand* stream) {
    return team_access(assignment, *stream, lanes, residues) == Access::kAligned;
  });
  return has_vectors && assignment.shape[vector_dim(assignment)] % lanes == 0 ? lanes : 1;
}

Body team_body(const Assignment& assignment, Residues residues) {
  const int lanes = team_lanes(assignment, residues);
  const auto describe = [&](std::span<const plan::Operand> operands) {
    std::vector<BodyInput> described;
    for (const plan::Operand& operand : operands) {
      described.push_back({operand.dtype, team_access(assignment, operand, lanes, residues),
                           !assignment.varies(operand)});
    }
    return described;
  };
  TeamWork team{.outputs = describe(assignment.outputs),
                .is_columnar = assignment.is_columnar,
                .is_flat = assignment.reduced_dims == 1};
  int64_t words = 0;
  for (const plan::Operand& input : assignment.inputs) {
    team.is_common.push_back(is_common(assignment, input));
    if (is_streamed(assignment, input) && !team.is_common.back())
      words += ceil_div(lanes * itemsize(input.dtype), 4);
  }
  // A round's loads take up to half of a thread's registers.
  team.unroll = words <= 4 ? 8 : (words <= 8 ? 4 : 2);
  if (assignment.is_columnar && lanes > 1) team.unroll = words <= 4 ? 4 : 2;
  // A block of 128 by 128 floats then stays in registers, and is not read a second time.
  if (!team.is_flat && !team.is_columnar && words == 8) team.unroll = 8;
  team.resident_blocks = words * team.unroll <= 32 && (team.unroll < 8 || lanes == 1) ? 4 : 3;
  Body body{.lanes = lanes,
            .inputs = describe(assignment.inputs),
            .formula = assignment.formula,
            .results = assignment.results,
            .team = std::move(team)};
  for (plan::Instruction& instruction : body.formula) instruction.value = {};
  return body;
}

/// `shape` counts vectors.
int choose_members_bits(const Assignment& assignment, const Dims& shape, int64_t results,
                        int64_t terms, int unroll) {
  // An interpreter has no barriers.
  if (assignment.is_interpreted) return 0;
  int bits = std::min(bits_for(ceil_div(terms, unroll)), kBlockBits);
  int most = std::min(bits_for(terms), kBlockBits);
  if (assignment.is_columnar) {
    // A warp reads a run of 32 vectors, or of 4 where there are few.
    const int across = bits_for(shape[vector_dim(assignment)]);
    bits = std::min(bits, kBlockBits - std::min(across, 5));
    most = std::min(most, kBlockBits - std::min(across, 2));
  } else {
    // Smaller teams would read less than a sector at a time.
    bits = std::max(bits, std::min(bits_for(ceil_div(terms, 4)), 3));
  }
  while (bits < most && (results << bits) < kManyThreads) ++bits;
  return bits;
}

}  // namespace

void split_for_teams(Assignment assignment, const Options& options,
                     std::vector<Assignment>& pieces) {
  const Dims& shape = assignment.shape;
  if (product(shape) / assignment.terms() <= options.most_items) {
    pieces.push_back(std::move(assignment));
    return;
  }
  const int d = static_cast<int>(
      std::ranges::find_if(shape, [](int64_t size) { return size > 1; }) - shape.begin());
  split_for_teams(assignment.sliced(d, {0, shape[d] / 2}), options, pieces);
  split_for_teams(assignment.sliced(d, {shape[d] / 2, shape[d]}), options, pieces);
}

void write_reduction_job(const Assignment& assignment, Residues residues, TableWriter& writer) {
  const Body body = team_body(assignment, residues);
  const int along = vector_dim(assignment);
  const int kept = assignment.kept_dims();
  Dims shape = assignment.shape;
  shape[along] /= body.lanes;
  const int64_t results = product(Dims(std::span(shape.begin(), kept)));
  const int64_t terms = product(shape) / results;
  const int members_bits = choose_members_bits(assignment, shape, results, terms, body.unroll());
  const int teams_bits = assignment.goes_by_lines ? 0 : kBlockBits - members_bits;

  std::vector<int> order(shape.size());
  for (int i = 0; i < shape.size(); ++i) order[i] = (kept - 1 - i + shape.size()) % shape.size();
  Arguments arguments{static_cast<uint32_t>(assignment.outputs.size() + assignment.inputs.size()),
                      static_cast<uint32_t>(kFirstStrideWord + shape.size()), writer.end(), 0};
  for (const std::vector<plan::Operand>* operands : {&assignment.outputs, &assignment.inputs}) {
    for (const plan::Operand& operand : *operands) {
      Dims strides;
      for (const int d : order)
        strides.push_back(operand.strides_bytes[d] * (d == along ? body.lanes : 1));
      writer.append_operand(operand, operand.strides_bytes[along],
                            {strides.begin(), strides.end()});
    }
  }
  arguments.constants_at = writer.append_constants(assignment, body);

  std::vector<Divisor> dims(order.size());
  std::ranges::transform(order, dims.begin(), [&](int d) { return divisor(shape[d]); });
  const int64_t blocks = ceil_div(results, int64_t{1} << teams_bits);
  const uint32_t at =
      writer.append(ReductionJob{.header = {static_cast<uint32_t>(blocks), 0},
                                 .arguments = arguments,
                                 .results = static_cast<uint32_t>(results),
                                 .terms = static_cast<uint32_t>(terms),
                                 .teams_bits = static_cast<uint32_t>(teams_bits),
                                 .members_bits = static_cast<uint32_t>(members_bits),
                                 .kept_rank = static_cast<uint32_t>(kept),
                                 .reduced_rank = static_cast<uint32_t>(assignment.reduced_dims)},
                    dims);
  writer.refer_to(body, at + offsetof(JobHeader, body));
  int64_t total_bytes = 0;
  for (const plan::Instruction& instruction : assignment.formula) {
    if (instruction.kind == plan::Instruction::Kind::kReduce && members_bits > 0)
      total_bytes = std::max(total_bytes, itemsize(instruction.dtype));
  }
  writer.add_job(
      at, blocks, kBlockThreads * total_bytes * (assignment.is_columnar ? body.lanes : 1),
      fmt::format("reducing {} {}: {} out, {} lanes, teams of {}",
                  assignment.is_columnar ? "columns" : "rows", to_string(assignment.shape),
                  assignment.outputs.size(), body.lanes, 1 << members_bits));
}

}  // namespace restride::gpu
