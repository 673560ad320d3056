#include "checkpoint/target.h"

#include <algorithm>
#include <random>

#include "checkpoint/formats/file_names.h"
#include "checkpoint/formats/json.h"
#include "checkpoint/formats/shard_metadata.h"
#include "plan/move/cover.h"
#include "plan/sharding/sharding.h"

namespace restride::checkpoint {
namespace {

using Entry = std::pair<const std::string, CatalogTensor>;

/// FSDP cuts the rows of what tensor parallelism has left to a rank, as FSDP2 does.
plan::Region region_of(const Dims& shape, const TpSplit* split, TargetLayout layout, int64_t rank) {
  plan::Region region = plan::to_region(Box::whole(shape));
  if (split != nullptr) region[split->dim] = split->indices(layout.tp, rank % layout.tp);
  if (!region.empty()) region[0] = plan::cut(region[0], Shard{0}, layout.fsdp, rank / layout.tp);
  return region;
}

/// A tensor's piece in a file, before it has an offset.
struct Member {
  Entry* entry;
  StoredShard* piece;
};

class TargetBuilder {
 public:
  TargetBuilder(const Catalog& source, const TargetOptions& options) : options_(options) {
    catalog.layout = to_string(options.layout);
    catalog.metadata = source.metadata;
    catalog.metadata.emplace("format", "pt");
    for (const auto& [name, tensor] : source.tensors) {
      const auto cast = options.casts.find(name);
      const DType dtype = cast != options.casts.end() ? cast->second : tensor.dtype;
      add_pieces(*catalog.tensors.emplace(name, CatalogTensor{dtype, tensor.shape, {}}).first);
    }
  }

  std::vector<Member> members_of_rank(int64_t rank) {
    std::vector<Member> members;
    members.reserve(catalog.tensors.size());
    for (Entry& entry : catalog.tensors) members.push_back({&entry, &entry.second.pieces[rank]});
    return members;
  }

  /// Gives the members their offsets and returns the file's header.
  std::string add_file(const std::string& name, std::vector<Member> members,
                       std::optional<int64_t> rank) {
    // Wide dtypes first, so that every tensor is aligned.
    std::ranges::stable_sort(members, std::greater(),
                             [](const Member& m) { return itemsize(m.entry->second.dtype); });
    Header header{.tensors = {}, .metadata = catalog.metadata};
    std::vector<ShardToWrite> shards;
    int64_t data_bytes = 0;
    for (const auto [entry, piece] : members) {
      const CatalogTensor& tensor = entry->second;
      const Dims shape = plan::local_shape(*piece->region);
      header.tensors.push_back({entry->first, tensor.dtype, shape, data_bytes});
      shards.push_back({piece->region, &tensor.shape, !beyond_dcp_.contains(entry)});
      data_bytes += product(shape) * itemsize(tensor.dtype);
    }
    if (rank) {
      add_shard_metadata(header,
                         {*rank, options_.layout.num_ranks(), catalog.layout, options_.names.entry},
                         shards);
    }
    if (catalog.files.empty() && !options_.manifest.empty()) {
      header.metadata[kManifestKey] = options_.manifest;
    }
    std::string text = encode_header(header, name);
    for (size_t i = 0; i < members.size(); ++i) {
      members[i].piece->file = catalog.files.size();
      members[i].piece->offset_bytes = std::ssize(text) + header.tensors[i].offset_bytes;
    }
    catalog.files.push_back({name, std::ssize(text) + data_bytes});
    return text;
  }

  Catalog catalog;

 private:
  void add_pieces(Entry& entry) {
    CatalogTensor& tensor = entry.second;
    const TargetLayout layout = options_.layout;
    const auto found = options_.splits.find(entry.first);
    const TpSplit* split = found != options_.splits.end() ? &found->second : nullptr;
    tensor.pieces.reserve(layout.num_ranks());
    for (int64_t rank = 0; rank < layout.num_ranks(); ++rank) {
      tensor.pieces.push_back({catalog.intern(region_of(tensor.shape, split, layout, rank)), 0, 0});
    }
    if (split == nullptr || split->segments.size() == 1) return;
    const std::vector<const plan::Region*> regions = tensor.regions();
    if (!std::ranges::all_of(regions,
                             [](const plan::Region* r) { return plan::is_single_box(*r); }) ||
        plan::find_cover(tensor.shape, regions).partial_overlap) {
      beyond_dcp_.insert(&entry);
    }
  }

  const TargetOptions& options_;
  std::set<const Entry*> beyond_dcp_;
};

std::string new_run_id() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

std::vector<std::vector<Member>> divide_among_files(const std::vector<Member>& members,
                                                    int64_t max_file_bytes) {
  std::vector<std::vector<Member>> files(1);
  int64_t bytes = 0;
  for (const Member& member : members) {
    const int64_t size = member.entry->second.size_bytes();
    if (bytes > 0 && bytes + size > max_file_bytes) {
      files.emplace_back();
      bytes = 0;
    }
    files.back().push_back(member);
    bytes += size;
  }
  return files;
}

}  // namespace

TargetLayout parse_target_layout(std::string_view text) {
  const std::string lowered = to_lower(trim(text));
  if (lowered == "full") return {};
  std::map<std::string_view, int64_t> sizes;
  for (const std::string_view term : split(lowered, ',')) {
    const std::vector<std::string_view> sides = split(term, '=');
    const std::string_view axis = trim(sides[0]);
    const int64_t size = sides.size() == 2 ? parse_int(trim(sides[1])).value_or(0) : 0;
    RESTRIDE_CHECK((axis == "fsdp" || axis == "tp") && size > 0 && sizes.emplace(axis, size).second,
                   "--to {} is not full, tp=N, fsdp=N or fsdp=N,tp=M, with N and M at least 1",
                   quote(text));
  }
  const TargetLayout layout{true, std::max<int64_t>(sizes["fsdp"], 1),
                            std::max<int64_t>(sizes["tp"], 1)};
  RESTRIDE_CHECK(layout.fsdp <= kMaxRanks / layout.tp,
                 "--to {} has too many ranks; the limit is {}", quote(text), kMaxRanks);
  return layout;
}

std::string to_string(const TargetLayout& layout) {
  if (!layout.sharded) return "full";
  if (layout.tp == 1) return fmt::format("fsdp={}", layout.fsdp);
  return layout.fsdp == 1 ? fmt::format("tp={}", layout.tp)
                          : fmt::format("fsdp={},tp={}", layout.fsdp, layout.tp);
}

Catalog plan_target(const Catalog& source, const TargetOptions& options,
                    FunctionRef<void(const CatalogFile&, std::string_view)> on_header) {
  TargetBuilder builder(source, options);
  const auto add_file = [&](const std::string& name, std::vector<Member> members,
                            std::optional<int64_t> rank) {
    const std::string header = builder.add_file(name, std::move(members), rank);
    on_header(builder.catalog.files.back(), header);
  };
  const std::string& stem = options.names.stem;
  if (options.layout.sharded) {
    builder.catalog.metadata[kRunKey] = new_run_id();
    for (int64_t rank = 0; rank < options.layout.num_ranks(); ++rank) {
      add_file(to_string({stem, rank + 1, 1, 1}), builder.members_of_rank(rank), rank);
    }
  } else {
    auto files = divide_among_files(builder.members_of_rank(0), options.names.max_file_bytes);
    const int64_t count = std::ssize(files);
    if (count > 1) builder.catalog.metadata[kRunKey] = new_run_id();
    for (int64_t i = 0; i < count; ++i) {
      add_file(to_string({stem, 0, i + 1, count == 1 ? 0 : count}), std::move(files[i]),
               std::nullopt);
    }
  }
  return std::move(builder.catalog);
}

std::string encode_index(const Catalog& target) {
  Json weight_map = Json::object();
  for (const auto& [name, tensor] : target.tensors) {
    weight_map[name] = target.files[tensor.pieces[0].file].path.filename().native();
  }
  return Json{{"metadata", {{"total_size", target.size_bytes()}}}, {"weight_map", weight_map}}.dump(
             2) +
         "\n";
}

}  // namespace restride::checkpoint
