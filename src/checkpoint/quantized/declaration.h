#pragma once

// What a model's files declare of its quantization.

#include <array>
#include <optional>
#include <vector>

#include "checkpoint/models/config.h"

namespace restride::checkpoint {

/// Members of config.json, and files beside it.
inline constexpr std::array kQuantizationKeys = {"quantization_config", "compression_config",
                                                 "quantization"};
inline constexpr std::array kQuantizationFiles = {"hf_quant_config.json", "quantize_config.json",
                                                  "quant_config.json"};

struct QuantizationDeclaration {
  explicit QuantizationDeclaration(const ModelConfig& config);

  /// In lower case, or "".
  std::string text(std::string_view key) const;

  /// Nothing if no file declares any.
  std::optional<Path> file;
  Json json;
  /// Outputs by inputs, of every block and group that it names.
  std::vector<std::array<int64_t, 2>> blocks;
};

}  // namespace restride::checkpoint
