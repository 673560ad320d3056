#include "checkpoint/mapping/target.h"

#include <algorithm>

#include "checkpoint/formats/chunked.h"
#include "checkpoint/formats/file_names.h"
#include "checkpoint/formats/json.h"
#include "checkpoint/formats/shard_metadata.h"
#include "plan/move/cover.h"

namespace restride::checkpoint {
namespace {

using Entry = std::pair<const std::string, CatalogTensor>;

/// A tensor's piece in a file, before it has an offset.
struct Member {
  Entry* entry;
  uint32_t number;
  /// It is stored under the name of a tied head.
  bool is_head;

  StoredShard& piece() const { return entry->second.pieces[number]; }
};

class TargetBuilder {
 public:
  TargetBuilder(const Catalog& source, const TargetOptions& options)
      : options_(options), members_(options.partition.layout.num_ranks()) {
    catalog.layout = to_string(options.partition.layout);
    if (options.names.for_vllm && members_.size() == 1) catalog.layout = "tp=1";
    catalog.metadata = source.metadata;
    catalog.metadata.emplace("format", "pt");
    for (const auto& [name, tensor] : source.tensors) {
      const auto cast = options.casts.find(name);
      const DType dtype = cast != options.casts.end() ? cast->second : tensor.dtype;
      add_pieces(*catalog.tensors.emplace(name, CatalogTensor{dtype, tensor.shape, {}}).first);
    }
  }

  std::vector<Member> take_members(int64_t rank) { return std::move(members_[rank]); }

  /// Gives the members their offsets in a new file.
  CatalogFile& add_file(const std::string& name, std::vector<Member> members,
                        std::optional<int64_t> rank) {
    // Wide dtypes first, so that every tensor is aligned.
    std::ranges::stable_sort(members, std::greater(),
                             [](const Member& m) { return itemsize(m.entry->second.dtype); });
    Header header{.tensors = {}, .metadata = catalog.metadata};
    std::vector<ShardToWrite> shards;
    int64_t data_bytes = 0;
    for (const Member& member : members) {
      const auto& [own, tensor] = *member.entry;
      const Dims shape = plan::local_shape(*member.piece().region);
      header.tensors.push_back({member.is_head ? kHeadName : own, tensor.dtype, shape, data_bytes});
      shards.push_back({member.piece().region, &tensor.shape, !beyond_dcp_.contains(member.entry),
                        member.is_head ? &own : nullptr});
      data_bytes += product(shape) * itemsize(tensor.dtype);
    }
    if (rank) {
      add_shard_metadata(
          header, {*rank, std::ssize(members_), catalog.layout, options_.names.entry}, shards);
    }
    if (catalog.files.empty() && !options_.manifest.empty()) {
      header.metadata[kManifestKey] = options_.manifest;
    }
    std::string text = encode_header(header, name);
    for (size_t i = 0; i < members.size(); ++i) {
      members[i].piece().file = catalog.files.size();
      members[i].piece().offset_bytes = std::ssize(text) + header.tensors[i].offset_bytes;
    }
    CatalogFile& file =
        catalog.files.emplace_back(CatalogFile{name, std::ssize(text) + data_bytes});
    file.literals.push_back({0, std::make_shared<const std::string>(std::move(text))});
    return file;
  }

  Catalog catalog;

 private:
  /// Each piece's `file` is its rank.
  void add_pieces(Entry& entry) {
    auto& [name, tensor] = entry;
    const TargetLayout& layout = options_.partition.layout;
    std::vector<bool> is_head;
    for (int64_t rank = 0; rank < layout.num_ranks(); ++rank) {
      std::optional<plan::Region> region = options_.partition.region_of(name, tensor.shape, rank);
      if (!region) continue;
      const StoredShard piece{catalog.intern(std::move(*region)), static_cast<size_t>(rank), 0};
      const bool has_head =
          name == options_.names.tied_embeddings && layout.place_of(rank).pp == layout.pp - 1;
      for (const bool head : {false, true}) {
        if (head && !has_head) continue;
        tensor.pieces.push_back(piece);
        is_head.push_back(head);
      }
    }
    tensor.pieces.shrink_to_fit();
    for (size_t i = 0; options_.writer == nullptr && i < is_head.size(); ++i) {
      members_[tensor.pieces[i].file].push_back({&entry, static_cast<uint32_t>(i), is_head[i]});
    }
    const auto split = options_.partition.splits.find(name);
    const bool is_fused =
        split != options_.partition.splits.end() && split->second.segments.size() > 1;
    const std::vector<const plan::Region*> regions = tensor.regions();
    if (!std::ranges::all_of(regions,
                             [](const plan::Region* r) { return plan::is_single_box(*r); }) ||
        (is_fused && plan::find_cover(tensor.shape, regions).partial_overlap)) {
      beyond_dcp_.insert(&entry);
    }
  }

  const TargetOptions& options_;
  std::vector<std::vector<Member>> members_;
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
  const int64_t num_ranks = options.partition.layout.num_ranks();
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
  const TargetLayout& layout = options.partition.layout;
  if (layout.sharded) {
    builder.catalog.metadata[kRunKey] = options.run_id;
    for (int64_t rank = 0; rank < layout.num_ranks(); ++rank) {
      const TargetLayout::Place place = layout.place_of(rank);
      const std::string name = names.for_vllm
                                   ? to_string(VllmFileName{layout.pp > 1, place.pp, place.tp, 0})
                                   : to_string({names.stem, rank + 1, 1, 1});
      on_file(builder.add_file(name, builder.take_members(rank),
                               names.for_vllm ? std::nullopt : std::optional(rank)),
              rank, layout.num_ranks());
    }
    return {std::move(builder.catalog)};
  }
  auto files = divide_among_files(builder.take_members(0), names.max_file_bytes);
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
