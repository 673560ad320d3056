#include "checkpoint/models/quantized.h"

#include "checkpoint/models/tensor_name.h"
#include "core/numbers/dtype_traits.h"

namespace restride::checkpoint {

std::optional<std::string> find_quantized(const Catalog& catalog, const ModelConfig& config) {
  std::optional<std::string> codes;
  bool has_scales = find_declared_quantization(config).has_value() ||
                    catalog.metadata.contains("_quantization_metadata");
  for (const auto& [name, tensor] : catalog.tensors) {
    const std::string leaf = to_lower(leaf_of(name));
    if (matches_any(leaf, {"qweight", "weight_packed", "*weight_scale*", "scale_weight"})) {
      return name;
    }
    has_scales = has_scales || matches_any(leaf, {"*scale*", "*absmax*", "scb", "*zero*"});
    const bool is_packed = is_integer(tensor.dtype) && itemsize(tensor.dtype) <= 4 &&
                           matches_any(leaf, {"*weight*", "w_q", "*_blocks", "_data", "*_proj"});
    if (!codes && (is_packed || is_float8(tensor.dtype))) codes = name;
  }
  return has_scales ? codes : std::nullopt;
}

std::optional<Path> find_declared_quantization(const ModelConfig& config) {
  for (const char* key : {"quantization_config", "compression_config", "quantization"}) {
    for (const Json* part : {&config.json(), &config.language_model()}) {
      if (member(*part, key).is_object()) return config.path();
    }
  }
  for (const char* name : {"hf_quant_config.json", "quantize_config.json", "quant_config.json"}) {
    Path path = config.path().parent_path() / name;
    if (path_exists(path)) return path;
  }
  return std::nullopt;
}

}  // namespace restride::checkpoint
