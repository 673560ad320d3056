#include "checkpoint/live/load.h"

#include "checkpoint/mapping/target.h"
#include "checkpoint/mapping/tp_plan.h"
#include "checkpoint/models/quantized.h"
#include "core/numbers/dtype_traits.h"

namespace restride::checkpoint {
namespace {

TpSplits splits_of(const Component& weights, const RankOfLayout& where, int64_t tp) {
  if (tp == 1) return {};
  if (!where.rules) return plan_builtin_splits(weights.catalog, *weights.config, tp);
  const TpRules rules(read_json_file(*where.rules), *where.rules);
  return plan_splits(weights.catalog, *weights.config, rules, tp);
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
  const TargetLayout layout = parse_target_layout(where.layout);
  RESTRIDE_CHECK(0 <= where.rank && where.rank < layout.num_ranks(),
                 "load: rank {} is outside layout {}, which has {}", where.rank, to_string(layout),
                 layout.num_ranks());
  const TpSplits splits = splits_of(weights, where, layout.tp);
  const bool is_quantized = find_quantized(weights.catalog, *weights.config).has_value();
  Catalog& target = state.catalog;
  for (auto& [name, tensor] : target.tensors) {
    const CatalogTensor& stored = source.tensor("load", name);
    Dims expected = stored.shape;
    if (state.plain.contains(name)) {
      const TpSplit* const split = splits.contains(name) ? &splits.at(name) : nullptr;
      tensor.pieces[0].region =
          target.intern(region_of_rank(stored.shape, split, layout, where.rank));
      expected = plan::local_shape(*tensor.pieces[0].region);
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
  source.fill(target, progress);
  weights.catalog.check_unchanged();
}

}  // namespace restride::checkpoint
