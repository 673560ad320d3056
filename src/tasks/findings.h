#pragma once

// How a kernel reports bad data, such as an id outside its table, without stopping.

#include <cstdint>

namespace restride::tasks {

/// What data can do wrong. messages.cpp has the words for each.
enum class Rule : uint8_t {
  kLength,
  kBatchSize,
  kLengthsSum,
  kBatchSizesSum,
  kBucketizedSum,
  kPermutedSumHint,
  kOutputRowsHint,
  kOutputSizeHint,
  kTotalRowsHint,
  kPermute,
  kSelected,
  kRepeated,
  kOffset,
  kOffsetOrder,
  kFirstOffset,
  kLastOffset,
  kSegmentLength,
  kBlocksWidth,
  kBlockSize,
  kNumBlocks,
  kBelowBounds,
  kBucket,
  kBucketizedLengths,
  kId,
  kRowType,
  kPlacement,
  kTableStart,
  kColumns,
  kFloat8Format,
  kRawRows,
};

struct Finding {
  /// Counts those found. Only the first is described.
  int64_t count = 0;
  int64_t is_described = 0;
  /// A host's string that lives as long as the process.
  const char* op = nullptr;
  Rule rule = Rule::kLength;
  int64_t place = 0;
  int64_t value = 0;
  int64_t limit = 0;
};

struct Findings {
  Finding error{};
  /// Something that was repaired.
  Finding warning{};
};

}  // namespace restride::tasks
