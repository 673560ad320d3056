#include "checkpoint/live/load.h"

#include <algorithm>

#include "checkpoint/mapping/mapping.h"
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
  const std::string format = to_lower(trim(where.format));
  RESTRIDE_CHECK(is_one_of(format, {kSafetensors, kVllm, "dcp"}),
                 "load: format {} is not safetensors, dcp or vllm", quote(where.format));
  RESTRIDE_CHECK(!where.invert || where.rules, "load: invert undoes a file of rules; name one");
  MappingOptions options{.layout = parse_target_layout(where.layout, is_vllm(format)),
                         .for_vllm = is_vllm(format),
                         .rules = where.rules,
                         .invert = where.invert,
                         .quantize = is_fp8(where.quantize)};
  RESTRIDE_CHECK(0 <= where.rank && where.rank < options.layout.num_ranks(),
                 "load: rank {} is outside layout {}, which has {}", where.rank,
                 to_string(options.layout), options.layout.num_ranks());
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

/// Tied weights are read once, under the last of their names that this rank has.
void choose_among_ties(LiveState& state, const Mapping& mapping, int64_t rank) {
  for (const auto& [added, names] : state.ties) {
    const auto chosen = std::find_if(names.rbegin(), names.rend(), [&](const std::string& name) {
      const auto stored = mapping.catalog().tensors.find(name);
      return stored != mapping.catalog().tensors.end() &&
             mapping.partition.region_of(name, stored->second.shape, rank);
    });
    auto node = state.catalog.tensors.extract(added);
    if (node.empty()) continue;
    if (chosen != names.rend()) node.key() = *chosen;
    if (state.plain.erase(added) > 0) state.plain.insert(node.key());
    state.catalog.tensors.insert(std::move(node));
  }
}

void check_writable(const std::string& name, const Tensor& local) {
  bool repeats = false;
  for (int d = 0; d < local.ndim(); ++d) repeats |= local.strides()[d] == 0 && local.shape()[d] > 1;
  RESTRIDE_CHECK(!local.read_only() && (!repeats || local.numel() == 0),
                 "load: tensor {} is read-only or expanded; it must have memory of its own",
                 quote(name));
}

void check_cast(const std::string& name, DType from, DType to, bool is_quantized) {
  if (from == to) return;
  const bool are_codes = is_quantized && (is_float8(from) || (is_integer(from) && !is_integer(to)));
  RESTRIDE_CHECK(!are_codes && !is_float8(to),
                 "load: tensor {} is stored as {}, and a cast to {} needs scales; give it the "
                 "stored dtype",
                 quote(name), to_string(from), to_string(to));
}

}  // namespace

void load(OpenCheckpoint& source, LiveState state, const RankOfLayout& where,
          const ProgressFn& progress) {
  const Component& weights = source.weights;
  const std::scoped_lock lock(source.mutex);
  const Mapping mapping = plan_load(weights, state.catalog, where);
  const Catalog& mapped = mapping.catalog();
  const TargetLayout& layout = mapping.partition.layout;
  const bool is_quantized = find_quantized(mapped, *weights.config).has_value();
  choose_among_ties(state, mapping, where.rank);
  Catalog& target = state.catalog;
  for (auto& [name, tensor] : target.tensors) {
    if (!mapped.tensors.contains(name)) refuse_absent("load", source.path, mapped, name);
    const CatalogTensor& stored = mapped.tensors.at(name);
    Dims expected = stored.shape;
    if (state.plain.contains(name)) {
      std::optional<plan::Region> region = mapping.partition.region_of(name, expected, where.rank);
      RESTRIDE_CHECK(region,
                     "load: rank {} of {} does not hold tensor {}; leave it out of the state",
                     where.rank, to_string(layout), quote(name));
      expected = plan::local_shape(*region);
      tensor.pieces[0].region = target.intern(std::move(*region));
    }
    RESTRIDE_CHECK(tensor.shape == expected, "load: tensor {} has shape {}, and {} has {}{}",
                   quote(name), to_string(tensor.shape), quote(source.path.native()),
                   to_string(expected),
                   expected == stored.shape
                       ? ""
                       : fmt::format(" for rank {} of {}", where.rank, to_string(layout)));
    tensor.shape = stored.shape;
    check_cast(name, stored.dtype, tensor.dtype, is_quantized);
    for (const StoredShard& shard : tensor.pieces) check_writable(name, target.live[shard.file]);
  }
  // The shards that codes and scales come from are not those of any tensor that is wanted.
  if (mapping.requantization.drops_old && !mapped.is_one_run) {
    check_replicas(weights.catalog, WorkBudget::within(kDefaultMemoryBytes), progress);
  }
  fill_from(mapped, target, progress);
  weights.catalog.check_unchanged();
}

}  // namespace restride::checkpoint
