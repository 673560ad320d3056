#include "checkpoint/mapping/target.h"

#include <algorithm>

#include "checkpoint/formats/chunked.h"
#include "checkpoint/formats/file_names.h"
#include "checkpoint/formats/json.h"
#include "checkpoint/formats/shard_metadata.h"
#include "plan/move/cover.h"
#include "plan/sharding/sharding.h"

namespace restride::checkpoint {
namespace {

using Entry = std::pair<const std::string, CatalogTensor>;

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

  /// Gives the members their offsets in a new file.
  CatalogFile& add_file(const std::string& name, std::vector<Member> members,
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
    CatalogFile& file =
        catalog.files.emplace_back(CatalogFile{name, std::ssize(text) + data_bytes});
    file.literals.push_back({0, std::make_shared<const std::string>(std::move(text))});
    return file;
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
      tensor.pieces.push_back({catalog.intern(region_of_rank(tensor.shape, split, layout, rank)),
                               static_cast<size_t>(rank), 0});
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

std::string encode_index(const Catalog& target) {
  Json weight_map = Json::object();
  for (const auto& [name, tensor] : target.tensors) {
    weight_map[name] = target.path_of(tensor.pieces[0]).native();
  }
  const Json index = {{"metadata", {{"total_size", target.size_bytes()}}},
                      {"weight_map", weight_map}};
  return index.dump(2) + "\n";
}

Target plan_chunks(const Catalog& source, Catalog catalog, const TargetOptions& options) {
  const int64_t num_ranks = options.layout.num_ranks();
  keep_one_replica(catalog, num_ranks);
  catalog.keys = source.keys;
  std::vector<ItemToWrite> items;
  constexpr int64_t kMaxItemBytes = int64_t{1} << 32;
  int64_t item_bytes = 0;
  for (const auto& [name, item] : source.items) {
    const auto bytes = std::make_shared<const std::string>(item.read());
    RESTRIDE_CHECK((item_bytes += std::ssize(*bytes)) <= kMaxItemBytes,
                   "with {}, the values that are no tensors pass the limit of {} bytes",
                   quote(name), kMaxItemBytes);
    items.push_back({name, 0, std::ssize(*bytes), bytes});
  }
  const auto entries = lay_out_chunks(catalog, items, *options.writer, {num_ranks});
  return {std::move(catalog), {options.writer->index_name(), options.writer->index(entries)}};
}

}  // namespace

plan::Region region_of_rank(const Dims& shape, const TpSplit* split, TargetLayout layout,
                            int64_t rank) {
  plan::Region region = plan::to_region(Box::whole(shape));
  if (split != nullptr) region[split->dim] = split->indices(layout.tp, rank % layout.tp);
  if (!region.empty()) region[0] = plan::cut(region[0], Shard{0}, layout.fsdp, rank / layout.tp);
  return region;
}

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

Target plan_target(const Catalog& source, const TargetOptions& options,
                   FunctionRef<void(CatalogFile&, size_t, size_t)> on_file) {
  TargetBuilder builder(source, options);
  if (options.writer != nullptr) {
    Target target = plan_chunks(source, std::move(builder.catalog), options);
    std::vector<CatalogFile>& files = target.catalog.files;
    for (size_t i = 0; i < files.size(); ++i) on_file(files[i], i, files.size());
    return target;
  }
  const TargetNames& names = options.names;
  if (options.layout.sharded) {
    builder.catalog.metadata[kRunKey] = options.run_id;
    for (int64_t rank = 0; rank < options.layout.num_ranks(); ++rank) {
      const std::string name = to_string({names.stem, rank + 1, 1, 1});
      on_file(builder.add_file(name, builder.members_of_rank(rank), rank), rank,
              options.layout.num_ranks());
    }
    return {std::move(builder.catalog)};
  }
  auto files = divide_among_files(builder.members_of_rank(0), names.max_file_bytes);
  const int64_t count = std::ssize(files);
  if (count > 1) builder.catalog.metadata[kRunKey] = options.run_id;
  for (int64_t i = 0; i < count; ++i) {
    const std::string name = to_string({names.stem, 0, i + 1, count == 1 ? 0 : count});
    on_file(builder.add_file(name, std::move(files[i]), std::nullopt), i, count);
  }
  Target target{std::move(builder.catalog)};
  if (count > 1 || names.needs_index) {
    target.index = {names.needs_index ? names.entry : index_name(names.stem),
                    encode_index(target.catalog)};
  }
  return target;
}

}  // namespace restride::checkpoint
