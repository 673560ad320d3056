#include "checkpoint/formats/shard_metadata.h"

#include "checkpoint/formats/json.h"
#include "core/shape.h"

namespace restride::checkpoint {
namespace {

constexpr const char* kOurKey = "restride";
constexpr const char* kDcpKey = "DCP_SHARDING_INFO";
constexpr const char* kDcpVersionKey = "DCP_VERSION";

std::optional<plan::IndexSet> parse_ranges(const Json& json, int64_t extent) {
  if (!json.is_array()) return std::nullopt;
  plan::IndexSet indices;
  int64_t end = 0;
  for (const Json& pair : json) {
    const Dims range = as_dims(pair).value_or(Dims());
    if (range.size() != 2 || range[0] < end || range[1] < range[0] || range[1] > extent)
      return std::nullopt;
    indices.append({range[0], range[1]});
    end = range[1];
  }
  return indices;
}

ShardInfo parse_our_shard(const StoredTensor& tensor, const Json& json, const Path& path) {
  const Dims shape = as_dims(member(json, "shape")).value_or(Dims{-1});
  const Json& ranges = member(json, "ranges");
  bool valid = try_numel(shape) && ranges.is_array() && std::ssize(ranges) == shape.size();
  plan::Region region;
  for (int d = 0; valid && d < shape.size(); ++d) {
    std::optional<plan::IndexSet> indices = parse_ranges(ranges[d], shape[d]);
    valid = indices.has_value();
    if (indices) region.push_back(std::move(*indices));
  }
  if (!valid || plan::local_shape(region) != tensor.shape) {
    bad_file(path,
             "tensor {} of shape {} has the shard record {}; its ranges must rise, lie within the "
             "global shape and add up to the tensor's",
             quote(tensor.name), to_string(tensor.shape), excerpt(json));
  }
  const Json& same_as = member(json, "same_as");
  return {std::move(region), shape, same_as.is_string() ? same_as.get<std::string>() : ""};
}

ShardMetadata parse_ours(const Header& header, std::string_view text, const Path& path) {
  const Json root = parse_json(text, path, "restride's metadata");
  if (as_count(member(root, "version")) != kFormatVersion) {
    bad_file(path,
             "has format version {}; this restride reads version {}, so a newer one may be needed",
             excerpt(member(root, "version")), kFormatVersion);
  }
  const int64_t rank = as_count(member(root, "rank")).value_or(-1);
  const int64_t num_ranks = as_count(member(root, "num_ranks")).value_or(0);
  const Json& layout = member(root, "layout");
  if (rank < 0 || rank >= num_ranks || num_ranks > kMaxRanks || !layout.is_string()) {
    bad_file(path,
             "says it is rank {} of {} in layout {}; the rank must be below the count, and that at "
             "most {}",
             excerpt(member(root, "rank")), excerpt(member(root, "num_ranks")), excerpt(layout),
             kMaxRanks);
  }
  ShardMetadata result{RankInfo{rank, num_ranks, layout.get<std::string>()}, {}};
  if (const Json& entry = member(root, "entry"); entry.is_string()) result.rank->entry = entry;
  const Json& tensors = member(root, "tensors");
  for (const StoredTensor& tensor : header.tensors) {
    result.shards.push_back(parse_our_shard(tensor, member(tensors, tensor.name), path));
  }
  if (tensors.size() != header.tensors.size()) {
    bad_file(path, "has shard records for {} tensors, and holds {}", tensors.size(),
             header.tensors.size());
  }
  return result;
}

ShardMetadata parse_dcp(const Header& header, std::string_view text, const Path& path) {
  const Json root = parse_json(text, path, kDcpKey);
  ShardMetadata result;
  for (const StoredTensor& tensor : header.tensors) {
    const Json& offsets = member(member(root, tensor.name), "saved_offsets");
    std::optional<Dims> start = as_dims(offsets);
    // Some PyTorch releases give an empty shard no usable offsets.
    if (start && start->size() != tensor.shape.size() && product(tensor.shape) == 0) {
      start = Dims::filled(tensor.shape.size(), 0);
    }
    if (!start || start->size() != tensor.shape.size()) {
      bad_file(path,
               "tensor {} of shape {} has saved_offsets {}; it needs one offset per dimension",
               quote(tensor.name), to_string(tensor.shape), excerpt(offsets));
    }
    Dims corner = *start;
    for (int d = 0; d < corner.size(); ++d) corner[d] += tensor.shape[d];
    result.shards.push_back({plan::to_region({*start, tensor.shape}), corner});
  }
  return result;
}

/// An empty shard sits past the end, so that it never shares an offset with a shard that DCP must
/// find, and never makes the tensor look larger.
Dims dcp_offsets(const ShardToWrite& shard) {
  Dims offsets = *shard.global_shape;
  const bool empty = product(plan::local_shape(*shard.region)) == 0;
  for (int d = 0; d < offsets.size(); ++d) {
    const plan::IndexSet& indices = (*shard.region)[d];
    offsets[d] = empty ? offsets[d] - indices.size() : indices.intervals().front().begin;
  }
  return offsets;
}

Json ranges_json(const plan::Region& region) {
  Json ranges = Json::array();
  for (const plan::IndexSet& indices : region) {
    Json& of_dim = ranges.emplace_back(Json::array());
    for (const Interval interval : indices.intervals())
      of_dim.push_back(to_json({interval.begin, interval.end}));
  }
  return ranges;
}

}  // namespace

bool has_shard_metadata(const Header& header) {
  return header.metadata.contains(kOurKey) || header.metadata.contains(kDcpKey);
}

std::optional<ShardMetadata> take_shard_metadata(Header& header, const Path& path) {
  const auto ours = header.metadata.extract(kOurKey);
  const auto dcp = header.metadata.extract(kDcpKey);
  header.metadata.erase(kDcpVersionKey);
  if (ours) return parse_ours(header, ours.mapped(), path);
  if (dcp) return parse_dcp(header, dcp.mapped(), path);
  return std::nullopt;
}

void add_shard_metadata(Header& header, const RankInfo& rank,
                        const std::vector<ShardToWrite>& shards) {
  std::string ours;
  std::string dcp;
  for (size_t i = 0; i < shards.size(); ++i) {
    const ShardToWrite& shard = shards[i];
    const std::string key =
        fmt::format("{}{}", i > 0 ? "," : "", Json(header.tensors[i].name).dump());
    ours += fmt::format(R"({}:{{"shape":{},"ranges":{}{}}})", key,
                        to_json(*shard.global_shape).dump(), ranges_json(*shard.region).dump(),
                        shard.same_as ? R"(,"same_as":)" + Json(*shard.same_as).dump() : "");
    // Without saved_offsets, DCP stops with a KeyError instead of loading permuted weights.
    dcp += shard.dcp_can_read ? fmt::format(R"({}:{{"saved_offsets":{}}})", key,
                                            to_json(dcp_offsets(shard)).dump())
                              : fmt::format(R"({}:{{"needs":"restride"}})", key);
  }
  header.metadata[kOurKey] = fmt::format(
      R"({{"version":{},"rank":{},"num_ranks":{},"layout":{},"entry":{},"tensors":{{{}}}}})",
      kFormatVersion, rank.rank, rank.num_ranks, Json(rank.layout).dump(), Json(rank.entry).dump(),
      ours);
  header.metadata[kDcpKey] = "{" + dcp + "}";
  header.metadata[kDcpVersionKey] = "1.0";
}

}  // namespace restride::checkpoint
