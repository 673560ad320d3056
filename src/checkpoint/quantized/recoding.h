#pragma once

// Replaces a catalog's weights by their dequantized or quantized forms. Nothing is computed until
// it is read.

#include <functional>

#include "checkpoint/quantized/weights.h"

namespace restride::checkpoint {

/// Refuses a catalog with codes that are none of `weights`. `wanted` says what was asked for.
void refuse_unknown_codes(const Catalog& catalog, const ModelConfig& config,
                          std::span<const QuantizedWeight> weights, std::string_view wanted);

/// Gives the weights' names. Their scales go, and so do those of activations and caches.
std::vector<std::string> dequantize(Catalog& catalog, const ModelConfig& config,
                                    const std::function<DType(const std::string&)>& dtype_of);

struct Quantization {
  std::vector<std::string> weights;
  /// Those whose last blocks are short.
  std::vector<std::string> uneven;
  /// The modules with a matrix that stays as it is, which loaders must be told of.
  std::vector<std::string> other_modules;
};

/// The matrices of the language model's layers, but for routers, become block FP8.
Quantization quantize_to_fp8(Catalog& catalog, const ModelConfig& config);

}  // namespace restride::checkpoint
