#include "checkpoint/sync/catalogs.h"

#include <algorithm>

#include "checkpoint/transfer/boxes.h"
#include "core/shape.h"
#include "plan/move/cover.h"

namespace restride::checkpoint::weight_sync {
namespace {

/// Far above any tensor, and low enough that the sizes of all add up.
constexpr int64_t kMostTensorBytes = int64_t{1} << 42;

struct Holder {
  int64_t rank;
  int64_t part;
};

struct ByValue {
  bool operator()(const plan::Region* a, const plan::Region* b) const { return a != b && *a < *b; }
};
using Holders = std::map<const plan::Region*, std::vector<Holder>, ByValue>;

/// What parts of many tensors have in common.
struct PartKind {
  DType dtype;
  Dims shape;
  const plan::Region* region;
};

/// For each dimension, the begin and the end of each range in turn.
Json region_json(const plan::Region& region) {
  Json all = Json::array();
  for (const plan::IndexSet& indices : region) {
    Json& edges = all.emplace_back(Json::array());
    for (const auto [begin, end] : indices.intervals()) edges.insert(edges.end(), {begin, end});
  }
  return all;
}

PartKind read_kind(const Message& message, const Json& described, Catalog& catalog) {
  const Json::array_t& fields = message.to_list(described, 3);
  const DType dtype = message.to_dtype(fields[0]);
  const Dims shape = message.to_dims(fields[1]);
  if (try_numel(shape).value_or(INT64_MAX) > kMostTensorBytes / itemsize(dtype))
    message.refuse(fields[1]);
  plan::Region region;
  for (const Json& entry : message.to_list(fields[2], shape.size())) {
    const Json::array_t& edges = message.to_list(entry, entry.size() / 2 * 2);
    const int64_t limit = shape[static_cast<int>(region.size())] + 1;
    plan::IndexSet& indices = region.emplace_back();
    for (int64_t i = 0, reached = 0; i < std::ssize(edges); i += 2) {
      const Interval range{message.to_count(edges[i], limit),
                           message.to_count(edges[i + 1], limit)};
      if (range.begin < reached || range.end <= range.begin) message.refuse(entry);
      indices.append(range);
      reached = range.end;
    }
  }
  return {dtype, shape, catalog.intern(std::move(region))};
}

/// Gives the number of its parts.
int64_t add_rank(const Message& message, int64_t rank, Catalog& catalog,
                 std::map<std::string, Holders>& holders) {
  std::vector<PartKind> kinds;
  for (const Json& kind : message.list("kinds")) kinds.push_back(read_kind(message, kind, catalog));
  const Json::array_t& names = message.list("names");
  const Json::array_t& kind_of = message.to_list(member(message.body, "kind_of"), names.size());
  for (int64_t part = 0; part < std::ssize(names); ++part) {
    const std::string& name = message.to_text(names[part]);
    const PartKind& kind = kinds[message.to_count(kind_of[part], std::ssize(kinds))];
    const CatalogTensor& tensor =
        catalog.tensors.try_emplace(name, CatalogTensor{kind.dtype, kind.shape, {}}).first->second;
    Holders& own = holders[name];
    RESTRIDE_CHECK(tensor.dtype == kind.dtype && tensor.shape == kind.shape,
                   "the sender's tensor {} is {} {} on rank {} and {} {} on rank {}; a plain "
                   "tensor is the same on all ranks",
                   quote(name), to_string(tensor.dtype), to_string(tensor.shape),
                   own.begin()->second[0].rank, to_string(kind.dtype), to_string(kind.shape), rank);
    own[kind.region].push_back({rank, part});
  }
  return std::ssize(names);
}

/// Empty if it is whole.
std::string flaw_of(const CatalogTensor& tensor) {
  if (product(tensor.shape) == 0) return "";
  const plan::Cover cover = plan::find_cover(tensor.shape, tensor.regions());
  if (cover.gap) return fmt::format("no rank holds {}", to_string(plan::to_region(*cover.gap)));
  return cover.too_fragmented
             ? fmt::format("its shards cut it into more than {} boxes", plan::Cover::kMaxCells)
             : "";
}

}  // namespace

Json describe_parts(const Catalog& state) {
  std::map<std::tuple<DType, const plan::Region*, std::vector<int64_t>>, size_t> numbers;
  Json kinds = Json::array();
  Json::array_t names(state.live.size());
  Json::array_t kind_of(state.live.size());
  for (const auto& [name, tensor] : state.tensors) {
    for (const StoredShard& shard : tensor.pieces) {
      const auto [entry, is_new] = numbers.try_emplace(
          {tensor.dtype, shard.region, {tensor.shape.begin(), tensor.shape.end()}}, kinds.size());
      if (is_new)
        kinds.push_back(
            {to_string(tensor.dtype), to_json(tensor.shape), region_json(*shard.region)});
      names[shard.file] = name;
      kind_of[shard.file] = entry->second;
    }
  }
  return {
      {"kinds", std::move(kinds)}, {"names", std::move(names)}, {"kind_of", std::move(kind_of)}};
}

void check_same_parts(const Json& before, const Json& now) {
  if (before == now) return;
  const auto part = [](const Json& all, size_t i) {
    return i < all["names"].size()
               ? Json::array({all["names"][i], all["kinds"][all["kind_of"][i].get<size_t>()]})
               : Json();
  };
  size_t i = 0;
  while (i < std::max(before["names"].size(), now["names"].size()) &&
         part(before, i) == part(now, i))
    ++i;
  const auto describe = [&](const Json& all) {
    const Json own = part(all, i);
    return own.is_null() ? "no more tensors"
                         : fmt::format("{} as {} {}", quote(own[0].get<std::string>()),
                                       own[1][0].get<std::string>(),
                                       to_string(Dims(own[1][1].get<std::vector<int64_t>>())));
  };
  fail(
      "the state had {}, and now has {}; after a change of names, dtypes or sharding, make a new "
      "sender",
      describe(before), describe(now));
}

SenderCatalog merge_catalogs(std::span<const Message> described, const std::vector<bool>& is_near,
                             uint64_t spread, const Path& address) {
  SenderCatalog merged;
  Catalog& catalog = merged.catalog;
  std::map<std::string, Holders> holders;
  merged.shapes.resize(described.size());
  for (int64_t rank = 0; rank < std::ssize(described); ++rank) {
    merged.num_parts.push_back(add_rank(described[rank], rank, catalog, holders));
  }
  std::map<std::pair<std::vector<const plan::Region*>, std::string>, std::string> flaws;
  for (const auto& [name, own] : holders) {
    CatalogTensor& tensor = catalog.tensors.at(name);
    ++spread;
    for (const auto& [region, replicas] : own) {
      std::vector<Holder> near;
      std::ranges::copy_if(replicas, std::back_inserter(near),
                           [&](Holder one) { return is_near[one.rank]; });
      const std::vector<Holder>& choices = near.empty() ? replicas : near;
      const Holder chosen = choices[(spread + tensor.pieces.size()) % choices.size()];
      const Dims shape = plan::local_shape(*region);
      tensor.pieces.push_back({region, catalog.files.size(), 0});
      catalog.files.push_back({address, product(shape) * itemsize(tensor.dtype)});
      merged.parts.push_back({chosen.rank, chosen.part, tensor.dtype});
      merged.shapes[chosen.rank][chosen.part] = shape;
    }
    const auto [flaw, is_new] = flaws.try_emplace({tensor.regions(), to_string(tensor.shape)});
    if (is_new) flaw->second = flaw_of(tensor);
    if (flaw->second.empty()) continue;
    catalog.left_out[name] = flaw->second;
    catalog.tensors.erase(name);
  }
  return merged;
}

}  // namespace restride::checkpoint::weight_sync
