#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/catalog.h"
#include "checkpoint/mapping/tp_rules.h"
#include "core/function_ref.h"

namespace restride {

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

struct TargetOptions {
  TargetLayout layout;
  /// For the floating tensors. Others keep theirs.
  std::optional<DType> dtype{};
  /// Needed if tp > 1.
  TpRules* rules = nullptr;
  int64_t max_file_bytes = 0;
};

/// The checkpoint to be written. File paths are bare names. `on_header` gets each file's header as
/// it is made, since all of them together can be large.
Catalog plan_target(const Catalog& source, const TargetOptions& options,
                    FunctionRef<void(const CatalogFile& file, std::string_view header)> on_header);

/// The index of a full checkpoint of several files.
std::string encode_index(const Catalog& target);

}  // namespace restride
