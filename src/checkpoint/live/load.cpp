#include "checkpoint/live/load.h"

#include <algorithm>

#include "checkpoint/quantized/weights.h"
#include "checkpoint/transfer/verify.h"
#include "core/numbers/dtype_traits.h"

namespace restride::checkpoint {
namespace {

/// Whether the state takes some quantized weights' values, and none of their codes or scales. If
/// it has other names than the source, it is taken to want some.
bool wants_values(const Component& source, const Catalog& state, bool has_other_names) {
  const std::vector<QuantizedWeight> weights =
      find_quantized_weights(source.catalog, *source.config);
  bool wants_some = false;
  for (const QuantizedWeight& weight : weights) {
    wants_some = wants_some || has_other_names || state.tensors.contains(weight.name);
    for (const std::string& name : weight.stored_names()) {
      const auto own = state.tensors.find(name);
      if (own == state.tensors.end()) continue;
      if (name != weight.name || !is_floating(own->second.dtype)) return false;
    }
  }
  return wants_some && std::ranges::none_of(state.tensors, [](const auto& entry) {
           return is_float8(entry.second.dtype);
         });
}

Mapping plan_load(const Component& source, const Catalog& state, const RankOfLayout& where) {
  MappingOptions options = mapping_options("load", where);
  if (!options.quantize && wants_values(source, state, where.rules || options.for_vllm)) {
    // Values are computed in float32, so a cast from that gives the same bits.
    options.dequantize_to = [&](const std::string& name) {
      const auto own = state.tensors.find(name);
      return own != state.tensors.end() && is_floating(own->second.dtype) && !where.rules
                 ? own->second.dtype
                 : DType::kFloat32;
    };
  }
  return {source.catalog, *source.config, options};
}

}  // namespace

void load(OpenCheckpoint& source, LiveState state, const RankOfLayout& where,
          const ProgressFn& progress) {
  const Component& weights = source.weights;
  const std::scoped_lock lock(source.mutex);
  const Mapping mapping = plan_load(weights, state.catalog, where);
  const Catalog& mapped = mapping.catalog();
  match_state(state, mapping, *weights.config, where.rank, source.path);
  // The shards that codes and scales come from are not those of any tensor that is wanted.
  if (mapping.requantization.drops_old && !mapped.is_one_run) {
    check_replicas(weights.catalog, WorkBudget::within(kDefaultMemoryBytes), progress);
  }
  fill_from(mapped, state.catalog, progress);
  weights.catalog.check_unchanged();
}

}  // namespace restride::checkpoint
