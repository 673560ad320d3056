#pragma once

// A task is a kernel whose accesses depend on the data, so that no move can describe it.

#include <variant>

#include "tasks/all.h"

namespace restride::tasks {

using AnyTask =
    std::variant<SumChunks, ScanChunks, ScanFloats, SumSegments, CheckOffsets, CopySegments,
                 CountSegments, CheckPicks, InvertPicks, PadJagged, UnpadJagged, Bucketize,
                 ReplayBuckets, RepairOffsets, CheckIds, Quantize, Dequantize, LookupBags,
                 LookupWeightedBags, LookupRows, LookupRaw, CombineShards>;

struct Task {
  AnyTask work;
  int64_t items = 0;
  /// About how many it reads and writes.
  int64_t bytes = 0;
  /// It lives as long as the process.
  const char* op = nullptr;
  /// In the device's memory, for an op that reads them itself. Without them, the backend throws
  /// an error: a ValueError at once on the CPU, and else a DeviceError at a synchronization.
  Findings* findings = nullptr;
};

}  // namespace restride::tasks
