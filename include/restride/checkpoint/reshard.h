#pragma once

// Converts a checkpoint to another layout, format or dtype. docs/reference/checkpoints.md has the
// options.

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "restride/checkpoint/checkpoint.h"
#include "restride/distributed/group.h"

namespace restride {

struct ReshardOptions {
  /// "full", or any of "pp=N", "fsdp=N", "ep=N" and "tp=N", joined by commas.
  std::string to = "full";
  /// Of the output.
  std::string format = "safetensors";
  SourceOptions source{};
  std::optional<Path> rules{};
  /// For the floating tensors. Quantized weights are dequantized to it.
  std::optional<DType> dtype{};
  int64_t max_memory_bytes = kDefaultMemoryBytes;
  bool verify = false;
  bool dry_run = false;
  bool force = false;
  /// Whether the output is on the disk before it appears.
  bool sync = true;
  /// Where a full checkpoint starts another file.
  int64_t max_file_bytes = 5'000'000'000;
  /// All its ranks call, and those that name one destination divide its files among them.
  std::optional<Group> group{};
  /// Its stages are "write" and "verify".
  Progress progress{};
  /// Undoes what the rules do to names and shapes.
  bool invert = false;
  /// "fp8", for blocks of 128 by 128.
  std::optional<std::string> quantize{};
};

/// One set of tensors, for people.
struct CheckpointSummary {
  struct Row {
    std::string name;
    std::string dtype;
    std::string shape;
    /// "whole", "replicated x4" or "dim 0 / 2, dim 1 / 2 in 3 segments".
    std::string split;
    /// The shapes that the ranks hold.
    std::string local_shapes;
  };

  std::string name;
  std::string layout;
  /// Names and sizes.
  std::vector<std::pair<std::string, int64_t>> files;
  std::vector<Row> tensors;
  /// Without replicas or headers.
  int64_t tensor_bytes = 0;
};

struct ReshardReport {
  std::string source_layout;
  /// The model's own comes first.
  std::vector<CheckpointSummary> outputs;
  int64_t side_files = 0;
  /// What was at the destination.
  std::vector<std::string> replaced;
  /// What was replicated, not cast, copied or left out.
  std::vector<std::string> notes;
  /// Whether tp was asked for and its rules cut no tensor.
  bool tp_cut_nothing = false;
  /// This process's place among those that wrote it.
  int64_t rank = 0;
  int64_t num_ranks = 1;
  double write_seconds = 0;
  double verify_seconds = 0;
};

/// Throws for options that no source could make right.
RESTRIDE_API void check_options(const ReshardOptions& options);

/// Writes the whole model at `source` to the folder `destination`. The output appears whole or not
/// at all, and the source is never changed.
RESTRIDE_API ReshardReport reshard(const Path& source, const Path& destination,
                                   const ReshardOptions& options = {});

struct Inspection {
  std::vector<CheckpointSummary> components;
  std::vector<std::string> notes;
};

/// Checks everything but the values.
RESTRIDE_API Inspection inspect(const Path& source, const SourceOptions& options = {});

}  // namespace restride
