#include "checkpoint/quantized/weights.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "checkpoint/models/tensor_name.h"
#include "checkpoint/quantized/declaration.h"
#include "checkpoint/transfer/slab_reader.h"
#include "core/numbers/dtype_traits.h"

namespace restride::checkpoint {
namespace {

using Codes = QuantizedWeight::Codes;
using Zeros = QuantizedWeight::Zeros;

/// Layers, experts, outputs and inputs.
constexpr int kMaxWeightDims = 4;

FieldAxis packed_axis(int dim, int64_t bits, int64_t word_bits) {
  const int64_t common = std::gcd(bits, word_bits);
  return {dim, word_bits / common, bits / common};
}

/// Tries to explain the tensors around one that may hold codes.
class WeightReader {
 public:
  WeightReader(const Catalog& catalog, const QuantizationDeclaration& declared,
               const std::string& name, const CatalogTensor& codes)
      : catalog_(catalog),
        declared_(declared),
        module_(name.substr(0, name.size() - leaf_of(name).size())),
        weight_{.name = name, .shape = codes.shape, .codes = {name, codes, {}}} {
    for (int d = 0; d < ndim(); ++d) weight_.codes.axes.push_back({d});
  }

  std::optional<QuantizedWeight> read() && {
    const std::string name = weight_.codes.name;
    const DType dtype = weight_.codes.tensor.dtype;
    const std::string_view leaf = leaf_of(name);
    if (leaf == "qweight" || leaf == "weight_packed") weight_.name = module_ + "weight";
    bool fits = false;
    if (dtype == DType::kInt32) {
      fits = leaf == "qweight" ? read_gptq_or_awq() : leaf == "weight_packed" && read_packed();
    } else if (dtype == DType::kUInt8) {
      fits = name.ends_with("_blocks") ? read_mxfp4() : read_fp4();
    } else {
      fits = read_bytes();
    }
    return fits && take_extras() ? std::optional(std::move(weight_)) : std::nullopt;
  }

 private:
  int ndim() const { return weight_.shape.size(); }
  int last() const { return ndim() - 1; }

  std::optional<QuantizedField> field(std::initializer_list<std::string> names) const {
    for (const std::string& name : names) {
      if (const auto found = catalog_.tensors.find(name); found != catalog_.tensors.end()) {
        return QuantizedField{name, found->second, std::vector<FieldAxis>(ndim())};
      }
    }
    return std::nullopt;
  }

  void pack(int dim, int64_t values, int64_t bits) {
    weight_.shape[dim] = values;
    weight_.bits = static_cast<int>(bits);
    weight_.codes.packed_dim = dim;
    weight_.codes.axes[dim] = packed_axis(dim, bits, 8 * itemsize(weight_.codes.tensor.dtype));
  }

  /// The sides of the blocks that have one of these scales each, in the last two dimensions.
  std::optional<std::array<int64_t, 2>> find_block(const QuantizedField& scales) const {
    std::vector<std::array<int64_t, 2>> known = declared_.blocks;
    if (scales.name.ends_with(kFp8ScaleSuffix)) known.push_back({kFp8Block, kFp8Block});
    const auto fits = [&](int side, int64_t block) {
      const int d = last() - 1 + side;
      return ceil_div(weight_.shape[d], block) == scales.tensor.shape[d];
    };
    for (std::array<int64_t, 2> block : known) {
      if (weight_.codes.tensor.dtype == DType::kInt32 && weight_.is_transposed) {
        std::swap(block[0], block[1]);
      }
      if (fits(0, block[0]) && fits(1, block[1])) return block;
    }
    std::array<int64_t, 2> block{};
    for (const int side : {0, 1}) {
      const int d = last() - 1 + side;
      const int64_t even = ceil_div(weight_.shape[d], scales.tensor.shape[d]);
      // Blocks are a power of two where they can be, and the last may be short: 192 is 128 and 64.
      const auto rounded = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(even)));
      if (!fits(side, rounded) && weight_.shape[d] % scales.tensor.shape[d] != 0) return {};
      block[side] = fits(side, rounded) ? rounded : even;
      if (scales.tensor.shape[d] == 1) block[side] = 0;  // it is the same all along
    }
    return block;
  }

  bool take_scales(std::optional<QuantizedField> scales) {
    if (!scales || product(scales->tensor.shape) == 0) return false;
    if (!is_floating(scales->tensor.dtype) && scales->tensor.dtype != DType::kUInt8) return false;
    const Dims& own = scales->tensor.shape;
    if (own.size() > ndim()) return false;
    const int whole_dims = own.size() == ndim() ? ndim() - 2 : own.size();
    for (int d = 0; d < whole_dims; ++d) {
      if (own[d] != 1 && own[d] != weight_.shape[d]) return false;
      if (own[d] != 1) scales->axes[d] = {d};
    }
    if (own.size() == ndim()) {
      const std::optional<std::array<int64_t, 2>> block = find_block(*scales);
      if (!block) return false;
      for (const int side : {0, 1}) {
        const int d = last() - 1 + side;
        if ((*block)[side] > 0) scales->axes[d] = {d, (*block)[side]};
      }
    }
    weight_.scales = std::move(*scales);
    return true;
  }

  /// They have the scales' shape, or are packed along `packed_dim` as the codes are.
  bool take_zeros(std::optional<QuantizedField> zeros, int packed_dim) {
    if (!zeros) return true;
    Dims expected = weight_.scales.tensor.shape;
    zeros->axes = weight_.scales.axes;
    if (zeros->tensor.dtype == DType::kInt32 && weight_.kind != Codes::kAsStored) {
      if (expected.size() != ndim() || expected[packed_dim] != weight_.shape[packed_dim]) {
        return false;
      }
      expected[packed_dim] = ceil_div(expected[packed_dim] * weight_.bits, 32);
      zeros->packed_dim = packed_dim;
      zeros->axes[packed_dim] = packed_axis(packed_dim, weight_.bits, 32);
      weight_.implied_zero = 0;
    }
    weight_.zeros = std::move(zeros);
    return weight_.zeros->tensor.shape == expected;
  }

  bool take_groups(std::optional<QuantizedField> groups, int dim) {
    if (!groups) return true;
    groups->axes[dim] = {0};
    weight_.groups = std::move(groups);
    weight_.group_dim = dim;
    return is_integer(weight_.groups->tensor.dtype) &&
           weight_.groups->tensor.shape == Dims{weight_.shape[dim]};
  }

  bool read_bytes() {
    const std::string& name = weight_.name;
    std::optional<QuantizedField> scales = field({name + kFp8ScaleSuffix, name + "_scale"});
    if (!scales && leaf_of(name) == "weight") {
      scales = field({module_ + "scale", module_ + "scale_weight", module_ + "qscale_weight"});
    }
    // DeepSeek-V4 keeps two 4-bit floats in each int8.
    if (weight_.codes.tensor.dtype == DType::kInt8 && scales &&
        itemsize(scales->tensor.dtype) == 1) {
      return take_fp4(std::move(scales));
    }
    return take_scales(std::move(scales)) && take_zeros(field({name + "_zero_point"}), 0) &&
           take_groups(field({name + "_g_idx"}), last());
  }

  bool take_fp4(std::optional<QuantizedField> scales) {
    weight_.kind = Codes::kE2M1;
    pack(last(), 2 * weight_.shape[last()], 4);
    if (!scales || itemsize(scales->tensor.dtype) != 1 || scales->tensor.shape.size() != ndim()) {
      return false;
    }
    const int64_t groups = scales->tensor.shape.back();
    return (weight_.shape.back() == 16 * groups || weight_.shape.back() == 32 * groups) &&
           scales->tensor.shape[last() - 1] == weight_.shape[last() - 1] &&
           take_scales(std::move(scales));
  }

  bool read_fp4() {
    const std::string& name = weight_.name;
    if (!take_fp4(field({name + "_scale"}))) return false;
    weight_.global_scale = field({name + "_global_scale", name + "_scale_2"});
    if (!weight_.global_scale) return weight_.scales.tensor.dtype != DType::kFloat8E4M3FN;
    weight_.divides = weight_.global_scale->name.ends_with("_global_scale");
    return product(weight_.global_scale->tensor.shape) == 1;
  }

  /// gpt-oss: 16 bytes for each 32 inputs, in a dimension of their own.
  bool read_mxfp4() {
    weight_.name.resize(weight_.name.rfind('_'));
    if (ndim() < 3 || weight_.shape.back() != 16) return false;
    weight_.shape.pop_back();
    weight_.codes.axes.pop_back();
    weight_.kind = Codes::kE2M1;
    weight_.is_transposed = true;
    const Dims groups = weight_.shape;
    pack(last(), 32 * groups.back(), 4);
    weight_.codes.axes[last()] = {last(), 32};
    std::optional<QuantizedField> scales = field({weight_.name + "_scales"});
    if (!scales || scales->tensor.shape != groups || itemsize(scales->tensor.dtype) != 1) {
      return false;
    }
    scales->axes = weight_.codes.axes;
    weight_.scales = std::move(*scales);
    return true;
  }

  /// compressed-tensors' integers.
  bool read_packed() {
    const std::optional<QuantizedField> recorded = field({module_ + "weight_shape"});
    if (!recorded || recorded->tensor.shape != Dims{ndim()} ||
        !is_integer(recorded->tensor.dtype)) {
      return false;
    }
    const int64_t inputs = read_integers(catalog_, recorded->name).back();
    const int64_t words = weight_.shape.back();
    if (inputs <= 0 || inputs > 32 * words) return false;
    const int64_t bits = 32 * words / inputs;
    if (bits > 8 || ceil_div(inputs * bits, 32) != words ||
        (bits > 1 && ceil_div(inputs * (bits - 1), 32) == words)) {
      return false;
    }
    weight_.kind = Codes::kUnsigned;
    pack(last(), inputs, bits);
    weight_.implied_zero = int64_t{1} << (bits - 1);
    weight_.extras.push_back(recorded->name);
    return take_scales(field({module_ + "weight_scale"})) &&
           take_zeros(field({module_ + "weight_zero_point"}), last() - 1) &&
           take_groups(field({module_ + "weight_g_idx"}), last());
  }

  /// Both store inputs by outputs. GPTQ packs the inputs, and AWQ the outputs.
  bool read_gptq_or_awq() {
    std::optional<QuantizedField> scales = field({module_ + "scales"});
    std::optional<QuantizedField> zeros = field({module_ + "qzeros"});
    if (ndim() != 2 || !scales || !zeros || scales->tensor.shape.size() != 2 ||
        zeros->tensor.shape.size() != 2 || zeros->tensor.dtype != DType::kInt32 ||
        product(scales->tensor.shape) == 0) {
      return false;
    }
    const Dims words = weight_.shape;
    const int64_t outputs = scales->tensor.shape[1];
    const int64_t bits = 32 * zeros->tensor.shape[1] / outputs;
    const std::string method = declared_.text("quant_method");
    weight_.is_transposed = true;
    if (words[1] == outputs) {
      std::string format = declared_.text("checkpoint_format");
      if (format.empty()) format = declared_.text("format");
      // Other widths and formats are laid out in planes, or for one kernel.
      if (bits < 2 || (bits > 4 && bits != 8) || 32 * words[0] % bits != 0 ||
          !is_one_of(format, {"", "gptq", "gptq_v2"})) {
        return false;
      }
      weight_.kind = Codes::kUnsigned;
      pack(0, 32 * words[0] / bits, bits);
      weight_.zero_kind = format == "gptq_v2" ? Zeros::kAsStored : Zeros::kLessOne;
      if (!is_one_of(method, {"", "gptq"})) weight_.zero_kind = Zeros::kUnknown;
    } else {
      if (bits != 4 || 8 * words[1] != outputs ||
          !is_one_of(declared_.text("version"), {"", "gemm"})) {
        return false;
      }
      weight_.kind = Codes::kAwq;
      pack(1, outputs, bits);
    }
    return take_scales(std::move(scales)) && take_zeros(std::move(zeros), 1) &&
           take_groups(field({module_ + "g_idx"}), 0);
  }

  /// Anything else in its module, such as a scale for each input, may change what the codes mean.
  bool take_extras() {
    if (weight_.name != weight_.codes.name && catalog_.tensors.contains(weight_.name)) return false;
    if (leaf_of(weight_.name) != "weight") return true;
    const std::vector<std::string> taken = weight_.stored_names();
    for (auto entry = catalog_.tensors.lower_bound(module_);
         entry != catalog_.tensors.end() && entry->first.starts_with(module_); ++entry) {
      const std::string rest = entry->first.substr(module_.size());
      if (std::ranges::count(taken, entry->first) > 0 || rest == "bias" ||
          rest.find('.') != std::string::npos) {
        continue;
      }
      if (product(entry->second.shape) != 1 ||
          !matches_any(rest, {"input_*", "output_*", "*activation_scale", "scale_input",
                              "qscale_act", "[qkv]_scale", "[qkv]_zero_point"})) {
        return false;
      }
      weight_.extras.push_back(entry->first);
    }
    return true;
  }

  const Catalog& catalog_;
  const QuantizationDeclaration& declared_;
  std::string module_;
  QuantizedWeight weight_;
};

bool may_be_codes(const CatalogTensor& tensor) {
  const DType dtype = tensor.dtype;
  return tensor.shape.size() >= 2 && tensor.shape.size() <= kMaxWeightDims &&
         product(tensor.shape) > 0 && dtype != DType::kFloat8E8M0FNU &&
         (is_float8(dtype) || dtype == DType::kInt8 || dtype == DType::kUInt8 ||
          dtype == DType::kInt32);
}

}  // namespace

Box QuantizedField::box_for(const Box& values) const {
  Box box = Box::whole(tensor.shape);
  for (int d = 0; d < values.shape.size(); ++d) {
    const auto [own, per, units] = axes[d];
    if (own < 0) continue;
    box.start[own] = values.start[d] / per * units;
    const int64_t end = ceil_div(values.start[d] + values.shape[d], per) * units;
    box.shape[own] = std::min(end, tensor.shape[own]) - box.start[own];
  }
  return box;
}

int QuantizedWeight::swapped(int dim) const {
  const int last = shape.size() - 1;
  return is_transposed && dim >= last - 1 ? 2 * last - 1 - dim : dim;
}

Dims QuantizedWeight::weight_shape() const {
  Dims result = shape;
  for (int d = 0; d < shape.size(); ++d) result[d] = shape[swapped(d)];
  return result;
}

std::vector<const QuantizedField*> QuantizedWeight::fields() const {
  std::vector all = {&codes, &scales};
  for (const std::optional<QuantizedField>* field : {&zeros, &global_scale, &groups}) {
    if (*field) all.push_back(&**field);
  }
  return all;
}

std::vector<std::string> QuantizedWeight::stored_names() const {
  std::vector<std::string> names = extras;
  for (const QuantizedField* field : fields()) names.push_back(field->name);
  return names;
}

bool QuantizedWeight::has_plain_blocks() const {
  return kind == Codes::kAsStored && stored_names().size() == 2 &&
         scales.tensor.shape.size() == shape.size() && scales.name.starts_with(codes.name);
}

bool QuantizedWeight::is_block_fp8() const {
  return has_plain_blocks() && codes.tensor.dtype == DType::kFloat8E4M3FN &&
         scales.name == codes.name + kFp8ScaleSuffix && scales.axes.back().values == kFp8Block &&
         scales.axes[shape.size() - 2].values == kFp8Block;
}

std::vector<QuantizedWeight> find_quantized_weights(const Catalog& catalog,
                                                    const ModelConfig& config) {
  std::vector<QuantizedWeight> weights;
  std::optional<QuantizationDeclaration> declared;
  for (const auto& [name, tensor] : catalog.tensors) {
    if (!may_be_codes(tensor)) continue;
    if (!declared) declared.emplace(config);
    if (auto weight = WeightReader(catalog, *declared, name, tensor).read()) {
      weights.push_back(std::move(*weight));
    }
  }
  return weights;
}

std::set<std::string> stored_names(std::span<const QuantizedWeight> weights) {
  std::set<std::string> names;
  for (const QuantizedWeight& weight : weights) {
    for (std::string& name : weight.stored_names()) names.insert(std::move(name));
  }
  return names;
}

std::vector<int64_t> read_reordered_groups(const Catalog& catalog, const QuantizedWeight& weight) {
  const FieldAxis axis = weight.scales.axes[weight.group_dim];
  if (!weight.groups || axis.dim < 0) return {};
  std::vector<int64_t> groups = read_integers(catalog, weight.groups->name);
  bool is_in_order = true;
  for (int64_t i = 0; i < std::ssize(groups); ++i) {
    if (groups[i] < 0 || groups[i] >= weight.scales.tensor.shape[axis.dim]) {
      bad_file(catalog.path_of(weight.groups->tensor.pieces[0]),
               "is damaged: tensor {} names group {}, and there are {}", quote(weight.groups->name),
               groups[i], weight.scales.tensor.shape[axis.dim]);
    }
    is_in_order = is_in_order && groups[i] == i / axis.values;
  }
  return is_in_order ? std::vector<int64_t>() : groups;
}

std::optional<std::string> find_quantized(const Catalog& catalog, const ModelConfig& config,
                                          const std::set<std::string>& known) {
  std::optional<std::string> codes;
  bool has_scales = catalog.metadata.contains("_quantization_metadata") || !known.empty();
  for (const auto& [name, tensor] : catalog.tensors) {
    if (known.contains(name)) continue;
    const std::string leaf = to_lower(leaf_of(name));
    if (matches_any(leaf, {"qweight", "weight_packed", "*weight_scale*", "scale_weight"})) {
      return name;
    }
    has_scales = has_scales || matches_any(leaf, {"*scale*", "*absmax*", "scb", "*zero*"});
    const bool is_packed = is_integer(tensor.dtype) && itemsize(tensor.dtype) <= 4 &&
                           matches_any(leaf, {"*weight*", "w_q", "*_blocks", "_data", "*_proj"});
    if (!codes && (is_packed || is_float8(tensor.dtype))) codes = name;
  }
  return codes && (has_scales || QuantizationDeclaration(config).file) ? codes : std::nullopt;
}

}  // namespace restride::checkpoint
