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
};

struct TargetOptions {
  TargetLayout layout;
  TargetNames names;
  /// Tensors that are in neither keep their dtype, and are replicated over tp.
  const Casts& casts;
  const TpSplits& splits;
  /// For the first file's header, unless it is empty.
  std::string manifest{};
};

/// The checkpoint to be written. File paths are bare names. `on_header` gets each file's header as
/// it is made, since all of them together can be large.
Catalog plan_target(const Catalog& source, const TargetOptions& options,
                    FunctionRef<void(const CatalogFile& file, std::string_view header)> on_header);

/// The index of a full checkpoint of several files.
std::string encode_index(const Catalog& target);

}  // namespace restride::checkpoint
