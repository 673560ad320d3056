#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/formats/json.h"
#include "plan/region.h"

namespace restride {

/// How one tensor is cut among tensor-parallel ranks.
struct TpSplit {
  /// Consecutive heads of one kind, such as the queries of a fused QKV weight.
  struct Segment {
    int64_t heads = 1;
    /// The key/value heads that these heads share evenly, and stay with. 0 if there are none.
    int64_t groups = 0;
    /// With fewer heads than ranks, ranks get copies rather than nothing.
    bool replicate = false;
  };

  int dim = 0;
  int64_t head_size = 1;
  std::vector<Segment> segments;

  /// The indices of `dim` that `rank` holds: its share of each segment.
  IndexSet indices(int64_t ranks, int64_t rank) const;
};

/// A list of rules in the format of docs/checkpoints.md, and the config that they refer to.
class TpRules {
 public:
  /// From `rules_path`, or else the built-in rules for the config's model_type. The config need
  /// not exist unless it is used.
  TpRules(const std::optional<Path>& rules_path, Path config_path);

  /// By the first rule that matches. Nothing means that every rank holds the whole tensor.
  std::optional<TpSplit> split_of(const std::string& name, const Dims& shape);

 private:
  struct Rule {
    std::vector<std::string> patterns;
    std::optional<int64_t> dim;
    int64_t equal_parts = 1;
    /// Objects with heads, groups and replicate. Empty if any index may be cut.
    std::vector<Json> segments;
  };

  void parse(const Json& document);
  Rule parse_rule(const Json& json, size_t number) const;
  void use_builtin_rules();
  const Json& config();
  int64_t resolve(const Json& count, const std::string& tensor);

  Path rules_path_;  // for errors; the config if the rules are built in
  Path config_path_;
  std::optional<Json> config_;
  std::vector<Rule> rules_;
};

}  // namespace restride
