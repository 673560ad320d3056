#pragma once

// The entry points of `restride reshard` and `restride inspect`.

#include <functional>
#include <optional>
#include <string>

#include "checkpoint/report.h"
#include "checkpoint/summary.h"

namespace restride::checkpoint {

struct ReshardOptions {
  /// "full", "tp=N", "fsdp=N" or "fsdp=N,tp=M".
  std::string to;
  std::optional<Path> rules{};
  /// For the floating tensors.
  std::optional<DType> dtype{};
  int64_t max_memory_bytes = kDefaultMemoryBytes;
  bool verify = false;
  bool dry_run = false;
  bool force = false;
  /// Whether the output is on the disk before it appears.
  bool sync = true;
  /// The user vouches that absent shards of DCP's were never written.
  bool assume_complete = false;
  /// For the report, if the source is a download.
  Omissions not_downloaded{};
  /// Where a full checkpoint starts another file.
  int64_t max_file_bytes = 5'000'000'000;
  /// Runs on the calling thread, with the stage "write" or "verify". It may throw to cancel.
  std::function<void(std::string_view stage, int64_t done_bytes, int64_t total_bytes)> progress{};
};

struct ReshardResult {
  std::string source_layout;
  /// The model's own comes first.
  std::vector<CheckpointSummary> outputs;
  int64_t side_files = 0;
  /// What was at the destination.
  std::vector<std::string> replaced;
  Notes notes;
  /// Whether tp was asked for and its rules cut no tensor.
  bool tp_cut_nothing = false;
  double write_seconds = 0;
  double verify_seconds = 0;
};

/// Throws for options that no source could make right, so that nothing is downloaded in vain.
void check_options(const ReshardOptions& options);

/// Writes the whole model at `source` to the folder `destination`, in another layout. The output
/// appears whole or not at all, and the source is never changed.
ReshardResult reshard(const Path& source, const Path& destination, const ReshardOptions& options);

struct Inspection {
  std::vector<CheckpointSummary> components;
  Notes notes;
};

Inspection inspect(const Path& source, bool assume_complete = false);

}  // namespace restride::checkpoint
