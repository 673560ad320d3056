#pragma once

// The mapping from a source's tensors to the ranks' own. In order, it dequantizes, edits by the
// user's rules, quantizes, edits for the output's format, and cuts.

#include <functional>
#include <memory>

#include "checkpoint/mapping/partition.h"
#include "checkpoint/report.h"

namespace restride::checkpoint {

/// Whether `--format` or `--quantize` has that value. The latter refuses any other.
bool is_vllm(std::string_view format);
bool is_fp8(const std::optional<std::string>& quantize);

struct MappingOptions {
  TargetLayout layout{};
  bool for_vllm = false;
  std::optional<Path> rules{};
  bool invert = false;
  /// If set, quantized weights are dequantized, to the dtype that it gives for their names.
  std::function<DType(const std::string&)> dequantize_to{};
  bool quantize = false;
  /// Without it, a model that no rules are known for is replicated over tp.
  bool needs_rules = true;
  /// It is a small part beside a model, and is replicated over pp and ep.
  bool keeps_layers = false;
};

/// What the config must be told of the new weights.
struct Requantization {
  bool drops_old = false;
  /// For block FP8: the modules that were left alone.
  std::optional<std::vector<std::string>> unquantized_modules{};
};

class Mapping {
 public:
  /// The source must outlive it.
  Mapping(const Catalog& source, const ModelConfig& config, const MappingOptions& options);

  /// The tensors before they are cut.
  const Catalog& catalog() const { return edited_ ? *edited_ : *source_; }

  Partition partition;
  Requantization requantization;
  /// Whether any tensor-parallel rules were found.
  bool has_rules = false;
  Notes notes;
  /// What each rule did.
  Notes rule_notes;

 private:
  Catalog& edited();
  bool dequantize(const ModelConfig& config, const MappingOptions& options);
  void quantize(const ModelConfig& config);
  void cut(const ModelConfig& config, const MappingOptions& options, std::optional<Rules> rules,
           std::set<std::string> rearranged);

  const Catalog* source_;
  std::unique_ptr<Catalog> edited_;
};

}  // namespace restride::checkpoint
