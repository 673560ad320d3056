#include "checkpoint/live/matching.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "checkpoint/open_checkpoint.h"
#include "checkpoint/quantized/weights.h"
#include "core/numbers/dtype_traits.h"

namespace restride::checkpoint {
namespace {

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
                 "tensor {} is read-only or expanded; it must have memory of its own", quote(name));
}

void check_cast(const std::string& name, DType from, DType to, bool is_quantized) {
  if (from == to) return;
  const bool are_codes = is_quantized && (is_float8(from) || (is_integer(from) && !is_integer(to)));
  RESTRIDE_CHECK(!are_codes && !is_float8(to),
                 "tensor {} is stored as {}, and a cast to {} needs scales; give it the "
                 "stored dtype",
                 quote(name), to_string(from), to_string(to));
}

/// Searching all names for each absent one would take quadratic time.
constexpr size_t kMostHints = 100;

}  // namespace

MappingOptions mapping_options(std::string_view op, const RankOfLayout& where) {
  const std::string format = to_lower(trim(where.format));
  RESTRIDE_CHECK(is_one_of(format, {kSafetensors, kVllm, "dcp"}),
                 "{}: format {} is not safetensors, dcp or vllm", op, quote(where.format));
  RESTRIDE_CHECK(!where.invert || where.rules, "{}: invert undoes a file of rules; name one", op);
  MappingOptions options{.layout = parse_target_layout(where.layout, is_vllm(format)),
                         .for_vllm = is_vllm(format),
                         .rules = where.rules,
                         .invert = where.invert,
                         .quantize = is_fp8(where.quantize)};
  RESTRIDE_CHECK(0 <= where.rank && where.rank < options.layout.num_ranks(),
                 "{}: rank {} is outside layout {}, which has {}", op, where.rank,
                 to_string(options.layout), options.layout.num_ranks());
  return options;
}

void match_state(LiveState& state, const Mapping& mapping, const ModelConfig& config, int64_t rank,
                 const Path& source) {
  const Catalog& mapped = mapping.catalog();
  const std::string of_rank =
      fmt::format("rank {} of {}", rank, to_string(mapping.partition.layout));
  const bool is_quantized = find_quantized(mapped, config).has_value();
  choose_among_ties(state, mapping, rank);
  Catalog& target = state.catalog;
  const auto match = [&](const std::string& name, CatalogTensor& tensor,
                         const CatalogTensor& stored) {
    Dims expected = stored.shape;
    if (state.plain.contains(name)) {
      std::optional<plan::Region> region = mapping.partition.region_of(name, expected, rank);
      RESTRIDE_CHECK(region, "{} does not hold tensor {}; leave it out of the state", of_rank,
                     quote(name));
      expected = plan::local_shape(*region);
      tensor.pieces[0].region = target.intern(std::move(*region));
    }
    RESTRIDE_CHECK(tensor.shape == expected, "tensor {} has shape {}, and {} has {}{}", quote(name),
                   to_string(tensor.shape), quote(source.native()), to_string(expected),
                   expected == stored.shape ? "" : " for " + of_rank);
    tensor.shape = stored.shape;
    check_cast(name, stored.dtype, tensor.dtype, is_quantized);
    for (const StoredShard& shard : tensor.pieces) check_writable(name, target.live[shard.file]);
  };
  std::vector<std::string> misfits;
  for (auto& [name, tensor] : target.tensors) {
    const auto stored = mapped.tensors.find(name);
    if (stored == mapped.tensors.end()) {
      misfits.push_back(describe_absent(source, mapped, name, misfits.size() < kMostHints));
      continue;
    }
    try {
      match(name, tensor, stored->second);
    } catch (const ValueError& error) {
      misfits.emplace_back(error.what());
    }
  }
  RESTRIDE_CHECK(misfits.size() != 1, "{}: {}", state.op, misfits[0]);
  RESTRIDE_CHECK(misfits.empty(), "{}: {} tensors do not fit:\n  {}", state.op, misfits.size(),
                 fmt::join(misfits, "\n  "));
}

}  // namespace restride::checkpoint
