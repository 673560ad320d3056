#pragma once

// Rules that say, by a tensor's name, how tensor parallelism cuts it.

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/mapping/tp_split.h"
#include "checkpoint/models/config.h"

namespace restride::checkpoint {

/// A list of rules in the format of docs/checkpoints.md. A rule is known by its position.
class TpRules {
 public:
  /// `path` is only for errors.
  TpRules(const Json& document, Path path);

  const Path& path() const { return path_; }
  /// The first that matches the name, with or without the keys that a trainer nests it under.
  std::optional<size_t> find(std::string_view name) const;
  /// Nothing for a rule that replicates.
  std::optional<int64_t> dim_of(size_t rule) const { return rules_[rule].dim; }
  /// Whether its heads are the config's attention heads, whose size the config also gives.
  bool counts_attention_heads(size_t rule) const;
  /// That rule's cut along `dim`. Nothing if the tensor is empty there.
  std::optional<TpSplit> split_of(size_t number, int64_t dim, const std::string& name,
                                  const Dims& shape, const ModelConfig& config) const;
  /// A rules file of these, in one line.
  std::string to_text(const std::set<size_t>& rules) const;

 private:
  struct Rule {
    std::vector<std::string> patterns;
    std::optional<int64_t> dim;
    int64_t equal_parts = 1;
    /// Objects with heads, groups and replicate. Empty if any index may be cut.
    std::vector<Json> segments;
    std::string text;
  };

  Rule parse_rule(const Json& json, size_t number) const;
  static int64_t resolve(const Json& count, const std::string& tensor, const ModelConfig& config);

  Path path_;
  std::vector<Rule> rules_;
};

}  // namespace restride::checkpoint
