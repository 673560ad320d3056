#include "tasks/messages.h"

#include <fmt/core.h>

#include <cstdio>

#include "core/check.h"

namespace restride::tasks {
namespace {

/// {0} is the place, {1} the value and {2} the limit.
const char* message_of(Rule rule) {
  switch (rule) {
    case Rule::kLength:
      return "length {0} is {1}; it must be from 0 to {2}, the number of values";
    case Rule::kBatchSize:
      return "batch_size_per_feature[{0}] is {1}; it must be from 0 to {2}, the number of lengths";
    case Rule::kLengthsSum:
      return "the lengths add up to {1}, but there are {2} values";
    case Rule::kBatchSizesSum:
      return "batch_size_per_feature adds up to {1}, but there are {2} lengths";
    case Rule::kBucketizedSum:
      return "bucketized_lengths add up to {1}, but there are {2} values";
    case Rule::kPermutedSumHint:
      return "permuted_lengths_sum is {2}, but the permuted lengths add up to {1}";
    case Rule::kOutputRowsHint:
      return "num_dense_output_rows is {2}, but the selected segments have {1} rows";
    case Rule::kOutputSizeHint:
      return "output_size is {2}, but the last output offset is {1}";
    case Rule::kTotalRowsHint:
      return "offset {0} is {1}; it must be from 0 to total_L, {2}";
    case Rule::kPermute:
      return "permute[{0}] is {1}; it must be in [0, {2})";
    case Rule::kSelected:
      return "indices[{0}] is {1}; it must be in [0, {2})";
    case Rule::kRepeated:
      return "permute lacks {0}; it must have each of [0, {2}) once";
    case Rule::kOffset:
      return "offset {0} is {1}; it must be from 0 to {2}";
    case Rule::kOffsetOrder:
      return "offset {0} is {1}; it may not be below the one before, {2}";
    case Rule::kFirstOffset:
      return "the first offset is {1}; it must be 0";
    case Rule::kLastOffset:
      return "the last offset is {1}; it must be {2}";
    case Rule::kSegmentLength:
      return "output segment {0} has {1} rows, but the segment that it selects has {2}";
    case Rule::kBlocksWidth:
      return "the permuted blocks have {1} columns, but the input has {2}";
    case Rule::kBlockSize:
      return "block_sizes[{0}] is {1}; it may not be negative";
    case Rule::kNumBlocks:
      return "total_num_blocks[{0}] is {1}; it must be a multiple of my_size, {2}, and positive";
    case Rule::kBelowBounds:
      return "indices[{0}] is {1}, which falls in none of the {2} buckets";
    case Rule::kBucket:
      return "bucket_mapping[{0}] is {1}; it must be in [0, {2})";
    case Rule::kBucketizedLengths:
      return "bucketized_lengths disagree with bucket_mapping about bucket {1}, before bag {0}";
    case Rule::kId:
      return "feature {0} has the id {1}, which is out of bounds: its table has {2} rows";
    case Rule::kRowType:
      return "weights_tys[{0}] is {1}; it must be from 0 to 6";
    case Rule::kPlacement:
      return "weights_placements[{0}] is {1}; it must be from 0 to 3";
    case Rule::kTableStart:
      return "weights_offsets[{0}] is {1}; it must be from 0 to {2}, the size of its weights";
    case Rule::kColumns:
      return "D_offsets[{0}] is {1}; they must rise from 0 to total_D, {2}";
    case Rule::kFloat8Format:
      return "feature {0} is FP8, but fp8_exponent_bits is {1} and fp8_exponent_bias {2}; they "
             "must be from 1 to 7, and from 1 to 120";
    case Rule::kRawRows:
      return "weights_tys[{0}] is {1}, but output_dtype is {2}; quantized rows are copied as they "
             "are, so the two must be equal";
  }
  return "";
}

}  // namespace

std::string describe(const Finding& finding) {
  return fmt::format(fmt::runtime(message_of(finding.rule)), finding.place, finding.value,
                     finding.limit);
}

void fail_late(const Finding& error, std::string_view device) {
  fail<DeviceError>("an earlier {} failed on {}: {}", error.op, device, describe(error));
}

void log_warning(const Finding& finding) {
  std::fputs(
      fmt::format("restride: {} repaired its input: {}\n", finding.op, describe(finding)).c_str(),
      stderr);
}

}  // namespace restride::tasks
