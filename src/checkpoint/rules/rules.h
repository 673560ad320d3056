#pragma once

// Rules say, by a tensor's name, what becomes of it. docs/reference/models.md has their format.

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/rules/counts.h"
#include "checkpoint/rules/edit.h"
#include "checkpoint/rules/tp_split.h"

namespace restride::checkpoint {

/// How tensor parallelism cuts the tensors that it matches.
struct CutRule {
  /// "rule 3", or "rule 3 of 'llama'".
  std::string label;
  /// It is one of ours, and no user has chosen it for this tensor.
  bool is_built_in = false;
  std::vector<std::string> patterns{};
  /// It serves only tensors of this shape, in which null is any size. Null for all.
  Json shape{};
  /// Nothing to replicate.
  std::optional<int64_t> dim{};
  int64_t equal_parts = 1;
  /// Objects with heads, groups and replicate. Empty if any index may be cut.
  std::vector<Json> segments{};
  /// Its heads are the config's attention heads, and must have their size.
  bool has_attention_heads = false;
  bool has_any_head_size = false;
  std::string text{};
};

enum class Stage : uint8_t { kFirst, kLast, kAll };

class Rules {
 public:
  /// A user's file. With `"extends": true`, the rules of the `config`'s model follow its own.
  Rules(const Path& file, const ModelConfig& config);
  /// Errors name the config.
  Rules(const Json& family, const ModelConfig& config);

  bool is_built_in() const { return is_built_in_; }
  /// Whether it leaves the cuts to the built-in rules, having only rules of other sorts.
  bool leaves_cuts_open() const { return leaves_cuts_open_; }
  [[noreturn]] void refuse(const std::string& cause, std::string_view remedy = "") const;

  const std::vector<Edit>& edits() const { return edits_; }
  std::vector<Edit> inverse_edits() const;

  /// In order, so that their addresses compare as their positions do.
  const std::vector<CutRule>& cuts() const { return cuts_; }
  /// The first that matches the name, with or without the keys that a trainer nests it under.
  /// Without a shape, any will do.
  const CutRule* find_cut(std::string_view name, const Dims* shape, const Counts& counts) const;
  /// That rule's cut along `dim`. Nothing if the tensor is empty there.
  std::optional<TpSplit> split_of(const CutRule& rule, int64_t dim, const std::string& name,
                                  const Dims& shape, const Counts& counts) const;

  /// Whether the tensor belongs to routed experts.
  bool is_of_experts(std::string_view name) const;
  std::optional<Stage> find_stage(std::string_view name) const;

 private:
  template <class Value>
  using Placements = std::vector<std::pair<std::vector<std::string>, Value>>;

  void add_document(const Json& document, const ModelConfig& config, bool is_built_in);
  void add_rule(const Json& json, std::string label, bool is_built_in);

  Path path_;
  bool is_built_in_;
  bool leaves_cuts_open_ = false;
  std::set<const Json*> families_;
  std::vector<Edit> edits_;
  std::vector<CutRule> cuts_;
  Placements<bool> experts_;
  Placements<Stage> stages_;
  /// The built-in rules that match a name, whatever its numbers are.
  mutable std::map<std::string, std::vector<size_t>> matching_;
};

}  // namespace restride::checkpoint
