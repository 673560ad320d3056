#include "checkpoint/quantized/recoding.h"

#include <algorithm>

#include "checkpoint/models/families.h"
#include "checkpoint/models/language_model.h"
#include "checkpoint/models/tensor_name.h"
#include "checkpoint/quantized/computed.h"
#include "checkpoint/quantized/declaration.h"
#include "checkpoint/views.h"
#include "core/numbers/dtype_traits.h"

namespace restride::checkpoint {
namespace {

bool is_linear_weight(const std::string& name, const CatalogTensor& tensor) {
  const TensorName parts(name);
  if (!parts.state.empty() || parts.adapter != TensorName::Adapter::kNone ||
      layer_of(name).empty() || product(tensor.shape) == 0 ||
      matches_any(name, {"*embed*", "*[nN]orm*", "*router*", "*.gate.*", "*shared_expert_gate*",
                         "*bias*", "*.shared_head.*", "*.eh_proj.*", "*conv1d*"})) {
    return false;
  }
  if (tensor.shape.size() == 2) return leaf_of(name) == "weight";
  return tensor.shape.size() == 3 && matches_any(name, {"*.experts.*", "*put_linear.weight"});
}

}  // namespace

void refuse_unknown_codes(const Catalog& catalog, const ModelConfig& config,
                          std::span<const QuantizedWeight> weights, std::string_view wanted) {
  if (const auto name = find_quantized(catalog, config, stored_names(weights))) {
    bad_file(catalog.path_of(catalog.tensors.at(*name).pieces[0]),
             "is quantized (tensor {}) in a form that restride does not know, and {}", quote(*name),
             wanted);
  }
}

std::vector<std::string> dequantize(Catalog& catalog, const ModelConfig& config,
                                    const std::function<DType(const std::string&)>& dtype_of) {
  // The weights copy their tensors' pieces, which must have their places by then.
  catalog.locate(catalog.names(), {});
  std::vector<QuantizedWeight> weights = find_quantized_weights(catalog, config);
  const QuantizationDeclaration declared(config);
  if (!member(declared.json, "transform_config").empty()) {
    bad_file(*declared.file,
             "has a transform_config: the weights are rotated, and would be wrong without it");
  }
  std::vector<std::string> names;
  for (QuantizedWeight& weight : weights) {
    if (weight.zero_kind == QuantizedWeight::Zeros::kUnknown) {
      bad_file(*declared.file,
               "has quant_method {}, whose zero points restride cannot read; export it as GPTQ",
               quote(declared.text("quant_method")));
    }
    const bool is_reordered = !read_reordered_groups(catalog, weight).empty();
    for (const std::string& name : weight.stored_names()) catalog.erase(name);
    const std::string& name = names.emplace_back(weight.name);
    const CatalogTensor codes = weight.codes.tensor;
    const int last = weight.shape.size() - 1;
    const int other = weight.swapped(last);
    Computed computed{dtype_of(name), weight.shape, {}};
    computed.recipe = DecodedWeight{std::move(weight), is_reordered};
    catalog.tensors[name] =
        transposed(catalog, add_computed(catalog, std::move(computed), codes), last, other);
  }
  std::erase_if(catalog.tensors, [](const auto& entry) {
    return product(entry.second.shape) == 1 &&
           matches_any(entry.first,
                       {"*att*.[qkv]_scale", "*att*.kv_scale", "*att*.[qkv]_zero_point"});
  });
  catalog.metadata.erase("_quantization_metadata");
  return names;
}

Quantization quantize_to_fp8(Catalog& catalog, const ModelConfig& config) {
  catalog.locate(catalog.names(), {});
  const LanguageModel language(catalog, config);
  const std::vector<std::string> sensitive = kept_in_float32(config, DType::kBFloat16);
  Quantization done;
  for (const auto& [name, tensor] : catalog.tensors) {
    const auto is_in_name = [&own = name](const std::string& part) {
      return (own + ".").find("." + part + ".") != std::string::npos;
    };
    if (is_floating(tensor.dtype) && !is_float8(tensor.dtype) && is_linear_weight(name, tensor) &&
        !language.excludes(name) && std::ranges::none_of(sensitive, is_in_name)) {
      done.weights.push_back(name);
    } else if (tensor.shape.size() == 2 && leaf_of(name) == "weight") {
      done.other_modules.emplace_back(parent_of(name));
    }
  }
  // A tied head has no tensor, and is a linear layer all the same.
  if (std::ranges::count(done.other_modules, "lm_head") == 0) {
    done.other_modules.emplace_back("lm_head");
  }
  for (const std::string& name : done.weights) {
    const CatalogTensor input = catalog.tensors.at(name);
    Dims grid = input.shape;
    bool is_even = true;
    for (const int d : {grid.size() - 2, grid.size() - 1}) {
      is_even = is_even && (grid[d] % kFp8Block == 0 || grid[d] < kFp8Block);
      grid[d] = ceil_div(grid[d], kFp8Block);
    }
    if (!is_even) done.uneven.push_back(name);
    EncodedWeight recipe{name, input, false, std::make_shared<FoundScales>()};
    catalog.tensors[name] =
        add_computed(catalog, {DType::kFloat8E4M3FN, input.shape, recipe}, input);
    recipe.gives_scales = true;
    catalog.tensors[name + kFp8ScaleSuffix] =
        add_computed(catalog, {DType::kFloat32, grid, std::move(recipe)}, input);
  }
  return done;
}

}  // namespace restride::checkpoint
