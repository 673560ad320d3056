#include "checkpoint/formats/reader.h"

#include <algorithm>

#include "checkpoint/formats/file_names.h"
#include "checkpoint/formats/shard_metadata.h"
#include "checkpoint/formats/weight_files.h"
#include "core/shape.h"
#include "plan/cover.h"

namespace restride {
namespace {

enum class Kind : uint8_t { kWhole, kDcp, kOurs };

std::string_view describe(Kind kind) {
  if (kind == Kind::kWhole) return "whole tensors";
  return kind == Kind::kDcp ? "DCP's shards" : "restride's shards";
}

class CatalogReader {
 public:
  explicit CatalogReader(const Path& source) : source_(source), found_(find_weight_files(source)) {}

  Catalog read() && {
    for (const Path& path : found_.weights) add_file(path);
    if (kind_ == Kind::kOurs) check_ranks();
    if (kind_ == Kind::kWhole) check_whole_files();
    if (kind_ == Kind::kDcp) catalog_.layout = fmt::format("DCP, {} files", catalog_.files.size());
    if (kind_ != Kind::kWhole) check_coverage();
    return std::move(catalog_);
  }

 private:
  const Path& path_of(size_t file) const { return catalog_.files[file].path; }
  std::string name_of(size_t file) const { return quote(path_of(file).filename().native()); }

  void add_file(const Path& path) {
    const File file(path, File::Mode::kRead);
    Header header = read_header(file);
    std::optional<ShardMetadata> sharding = take_shard_metadata(header, path);
    const size_t index = catalog_.files.size();
    catalog_.files.push_back({path, file.size()});
    catalog_.metadata.merge(header.metadata);

    Kind kind = Kind::kWhole;
    if (sharding) kind = sharding->rank ? Kind::kOurs : Kind::kDcp;
    if (index == 0) kind_ = kind;
    if (kind != kind_) {
      bad_file(path, "holds {} and {} holds {}; the folder mixes two checkpoints", describe(kind),
               name_of(0), describe(kind_));
    }
    if (sharding && sharding->rank) add_rank(*sharding->rank, index);
    for (size_t i = 0; i < header.tensors.size(); ++i) {
      const StoredTensor& stored = header.tensors[i];
      ShardInfo shard = sharding ? std::move(sharding->shards[i])
                                 : ShardInfo{to_region(Box::whole(stored.shape)), stored.shape};
      add_piece(stored, std::move(shard), index, header.data_start);
    }
  }

  void add_rank(const RankInfo& info, size_t file) {
    if (file == 0) {
      catalog_.layout = info.layout;
      num_ranks_ = info.num_ranks;
    }
    if (info.layout != catalog_.layout || info.num_ranks != num_ranks_) {
      bad_file(path_of(file), "has layout {} and {} has {}; the folder mixes two checkpoints",
               quote(info.layout), name_of(0), quote(catalog_.layout));
    }
    if (const auto [other, is_new] = file_of_rank_.emplace(info.rank, file); !is_new) {
      bad_file(path_of(file), "is a repeated shard: it holds rank {}, as {} does", info.rank,
               name_of(other->second));
    }
  }

  void add_piece(const StoredTensor& stored, ShardInfo shard, size_t file, int64_t data_start) {
    // An index decides between files that both hold a tensor.
    const auto listed = found_.file_of_tensor.find(stored.name);
    if (kind_ == Kind::kWhole && listed != found_.file_of_tensor.end() && listed->second != file)
      return;

    const Dims& shape = shard.global_shape;
    CatalogTensor& tensor =
        catalog_.tensors.try_emplace(stored.name, CatalogTensor{stored.dtype, shape, {}})
            .first->second;
    if (!tensor.pieces.empty()) {
      const size_t other = tensor.pieces[0].file;
      if (kind_ == Kind::kWhole) {
        bad_file(path_of(file), "repeats tensor {}, which {} also holds", quote(stored.name),
                 name_of(other));
      }
      if (tensor.dtype != stored.dtype || tensor.shape.size() != shape.size() ||
          (kind_ == Kind::kOurs && tensor.shape != shape)) {
        bad_file(path_of(file), "has tensor {} as {} {}, and {} has it as {} {}",
                 quote(stored.name), to_string(stored.dtype), to_string(shape), name_of(other),
                 to_string(tensor.dtype), to_string(tensor.shape));
      }
    }
    for (int d = 0; d < shape.size(); ++d) tensor.shape[d] = std::max(tensor.shape[d], shape[d]);
    if (!try_numel(tensor.shape)) {
      bad_file(path_of(file),
               "makes tensor {} as large as {}; a tensor has fewer than 2^58 elements",
               quote(stored.name), to_string(tensor.shape));
    }
    tensor.pieces.push_back(
        {catalog_.intern(std::move(shard.region)), file, data_start + stored.offset_bytes});
  }

  void check_ranks() const {
    for (int64_t rank = 0; rank < num_ranks_; ++rank) {
      if (!file_of_rank_.contains(rank)) {
        bad_file(path_of(0).parent_path() / to_string(NumberedName{.shard = rank + 1}),
                 "is missing: it holds rank {} of {}", rank, num_ranks_);
      }
    }
  }

  void check_whole_files() {
    catalog_.layout = "full";
    for (const auto& [name, file] : found_.file_of_tensor) {
      if (!catalog_.tensors.contains(name)) {
        bad_file(path_of(file), "lacks tensor {}, which {} puts there", quote(name),
                 quote(found_.index.filename().native()));
      }
    }
    if (!found_.index.empty() || found_.weights.size() == 1) return;
    for (const Path& path : found_.weights) {
      if (!parse_numbered_name(path)) {
        bad_file(
            path,
            "is one of several safetensors files with no index; name one instead of the folder");
      }
    }
  }

  void check_coverage() const {
    std::set<std::pair<std::vector<const Region*>, std::string>> checked;
    for (const auto& [name, tensor] : catalog_.tensors) {
      const std::vector<const Region*> regions = tensor.regions();
      if (!checked.emplace(regions, to_string(tensor.shape)).second) continue;
      const Cover cover = find_cover(tensor.shape, regions);
      const auto file_of = [&](size_t shard) { return tensor.pieces[shard].file; };
      if (cover.gap) {
        bad_file(path_of(file_of(regions.size() - 1)),
                 "tensor {} of shape {} has a gap: neither this shard nor any other holds {}",
                 quote(name), to_string(tensor.shape), to_string(to_region(*cover.gap)));
      }
      if (cover.too_fragmented) {
        bad_file(source_, "the shards of tensor {} cut it into more than {} boxes", quote(name),
                 Cover::kMaxCells);
      }
      // Our fused tensors share replicated heads; DCP writes nothing of the kind.
      if (cover.partial_overlap && kind_ == Kind::kDcp) {
        const auto [a, b] = *cover.partial_overlap;
        bad_file(path_of(file_of(b)),
                 "holds {} of tensor {}, which overlaps {} in {} without being a replica",
                 to_string(*regions[b]), quote(name), to_string(*regions[a]), name_of(file_of(a)));
      }
    }
  }

  const Path& source_;
  CheckpointFiles found_;
  Catalog catalog_;
  Kind kind_ = Kind::kWhole;
  int64_t num_ranks_ = 0;
  std::map<int64_t, size_t> file_of_rank_;
};

}  // namespace

Catalog read_catalog(const Path& source) { return CatalogReader(source).read(); }

}  // namespace restride
