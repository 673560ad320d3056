#pragma once

// From the layout that was asked for to the catalog of the output.

#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/catalog.h"
#include "checkpoint/formats/file_names.h"
#include "checkpoint/mapping/casts.h"
#include "checkpoint/mapping/partition.h"
#include "core/function_ref.h"

namespace restride::checkpoint {

/// What an output's files are called.
struct TargetNames {
  std::string stem = kDefaultStem;
  /// What shards record, so that a later merge can restore it.
  std::string entry{};
  /// Where a full checkpoint starts another file.
  int64_t max_file_bytes = INT64_MAX;
  /// Whether the loader opens `entry` as an index even for one file.
  bool needs_index = false;
  /// The files are named as vLLM's, and do not say which part they hold.
  bool for_vllm = false;
  /// Embeddings that the last stage's shards also hold as the head, which is tied to them.
  std::string tied_embeddings{};
};

struct TargetOptions {
  const Partition& partition;
  TargetNames names;
  /// Tensors that are not in it keep their dtype.
  const Casts& casts;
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

}  // namespace restride::checkpoint
