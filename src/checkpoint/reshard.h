#pragma once

#include <functional>
#include <optional>
#include <string>

#include "checkpoint/summary.h"
#include "core/arithmetic.h"

namespace restride {

struct ReshardOptions {
  /// "full", "tp=N", "fsdp=N" or "fsdp=N,tp=M".
  std::string to;
  std::optional<Path> rules{};
  /// For the floating tensors.
  std::optional<DType> dtype{};
  int64_t max_memory_bytes = 256 * kMiB;
  bool verify = false;
  bool dry_run = false;
  bool force = false;
  /// Where a full checkpoint starts another file.
  int64_t max_file_bytes = 5'000'000'000;
  /// Runs on the calling thread, with the stage "write" or "verify". It may throw to cancel.
  std::function<void(std::string_view stage, int64_t done_bytes, int64_t total_bytes)> progress{};
};

struct ReshardResult {
  std::string source_layout;
  CheckpointSummary output;
  /// Whether tp was asked for and its rules cut no tensor.
  bool tp_cut_nothing = false;
  double write_seconds = 0;
  double verify_seconds = 0;
};

/// Throws for options that no source could make right, so that nothing is downloaded in vain.
void check_options(const ReshardOptions& options);

/// Writes `source` to the folder `destination` in another layout. The output appears whole or not
/// at all, and the source is never changed.
ReshardResult reshard(const Path& source, const Path& destination, const ReshardOptions& options);

CheckpointSummary inspect(const Path& source);

}  // namespace restride
