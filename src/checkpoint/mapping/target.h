#pragma once

// From the layout that was asked for to the catalog of the output.

#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/catalog.h"
#include "checkpoint/formats/file_names.h"
#include "checkpoint/mapping/casts.h"
#include "checkpoint/mapping/tp_split.h"
#include "core/function_ref.h"

namespace restride::checkpoint {

/// What `--to` asks for. Ranks form an (fsdp, tp) mesh, so tp is the inner axis.
struct TargetLayout {
  bool sharded = false;
  int64_t fsdp = 1;
  int64_t tp = 1;

  int64_t num_ranks() const { return fsdp * tp; }
};

/// "full", "tp=N", "fsdp=N" or both, in any order and case, with any spaces.
TargetLayout parse_target_layout(std::string_view text);
std::string to_string(const TargetLayout& layout);

/// What an output's files are called.
struct TargetNames {
  std::string stem = kDefaultStem;
  /// What shards record, so that a later merge can restore it.
  std::string entry{};
  /// Where a full checkpoint starts another file.
  int64_t max_file_bytes = INT64_MAX;
  /// Whether the loader opens `entry` as an index even for one file.
  bool needs_index = false;
};

struct TargetOptions {
  TargetLayout layout;
  TargetNames names;
  /// Tensors that are in neither keep their dtype, and are replicated over tp.
  const Casts& casts;
  const TpSplits& splits;
  /// Null for safetensors.
  const ChunkWriter* writer = nullptr;
  /// For the first file's header, unless it is empty.
  std::string manifest{};
  /// What the files of a set record, so that two runs' are not mixed.
  std::string run_id{};
};

struct Target {
  /// File paths are bare names.
  Catalog catalog;
  /// The name and the bytes of the file that lists the others. No name if there is none.
  std::pair<std::string, std::string> index{};
};

/// The checkpoint to be written. `on_file` gets each file with its literals as it is made, since
/// all of them together can be large.
Target plan_target(const Catalog& source, const TargetOptions& options,
                   FunctionRef<void(CatalogFile& file, size_t number, size_t count)> on_file);

/// What `rank` holds. FSDP cuts the rows of what tensor parallelism has left to it, as FSDP2 does.
plan::Region region_of_rank(const Dims& shape, const TpSplit* split, TargetLayout layout,
                            int64_t rank);

}  // namespace restride::checkpoint
