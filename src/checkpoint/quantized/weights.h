#pragma once

// Recognises quantized weights. Tools declare quantization in many places or in none, so the
// tensors decide, and the config settles only what they cannot show.

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/catalog.h"
#include "checkpoint/models/config.h"

namespace restride::checkpoint {

/// The side of the blocks that `--quantize fp8` makes.
inline constexpr int64_t kFp8Block = 128;
inline constexpr const char* kFp8ScaleSuffix = "_scale_inv";

/// How a stored tensor follows one dimension of a weight: `units` of its indices along `dim` go
/// with `values` of the weight's. Scales of 128-row blocks are {0, 128, 1}; 3-bit codes in 32-bit
/// words are {0, 32, 3}.
struct FieldAxis {
  /// Negative if it is the same all along that dimension.
  int dim = -1;
  int64_t values = 1;
  int64_t units = 1;
};

/// One of the stored tensors of a quantized weight.
struct QuantizedField {
  std::string name;
  CatalogTensor tensor;
  /// One for each dimension of the weight's `shape`.
  std::vector<FieldAxis> axes;
  /// The dimension of the weight along which several values share an element, or -1.
  int packed_dim = -1;

  /// The stored elements that this box of the weight needs.
  Box box_for(const Box& values) const;
};

/// A value is (code - zero) × scale.
struct QuantizedWeight {
  enum class Codes : uint8_t {
    kAsStored,  // 8-bit floats or integers
    kUnsigned,  // packed from the low bits on, and across words
    kAwq,       // the same, but a word has values 0, 2, 4, 6, 1, 3, 5, 7
    kE2M1,      // 4-bit floats
  };
  /// GPTQ's first format stores each zero less one. Words borrow from field to field.
  enum class Zeros : uint8_t { kAsStored, kLessOne, kUnknown };

  /// What it is called when it is dequantized.
  std::string name;
  /// In the codes' order of dimensions. With `is_transposed`, the weight has the last two swapped.
  Dims shape{};
  bool is_transposed = false;
  Codes kind = Codes::kAsStored;
  int bits = 8;
  QuantizedField codes{};
  QuantizedField scales{};
  std::optional<QuantizedField> zeros{};
  Zeros zero_kind = Zeros::kAsStored;
  /// For weights without zeros, or whose zeros are signed and not packed.
  int64_t implied_zero = 0;
  /// One number that multiplies all the scales, or divides them.
  std::optional<QuantizedField> global_scale{};
  bool divides = false;
  /// The group of each input, along `group_dim`.
  std::optional<QuantizedField> groups{};
  int group_dim = 0;
  /// What goes with it and is never cut: its recorded shape, and scales of activations.
  std::vector<std::string> extras{};

  Dims weight_shape() const;
  /// From a dimension of the weight to that of `shape`, or back.
  int swapped(int dim) const;
  std::vector<const QuantizedField*> fields() const;
  std::vector<std::string> stored_names() const;
  /// Unpacked codes with a scale for each block, and nothing else.
  bool has_plain_blocks() const;
  bool is_block_fp8() const;
};

std::vector<QuantizedWeight> find_quantized_weights(const Catalog& catalog,
                                                    const ModelConfig& config);
std::set<std::string> stored_names(std::span<const QuantizedWeight> weights);

/// The group of each input if they are not in order, as after GPTQ's `desc_act`. Else empty.
std::vector<int64_t> read_reordered_groups(const Catalog& catalog, const QuantizedWeight& weight);

/// The name of a tensor, other than those `known`, that shows the weights to be codes which need
/// scales.
std::optional<std::string> find_quantized(const Catalog& catalog, const ModelConfig& config,
                                          const std::set<std::string>& known = {});

}  // namespace restride::checkpoint
