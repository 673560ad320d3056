#include "checkpoint/formats/reader.h"

#include <algorithm>

#include "checkpoint/formats/shard_metadata.h"
#include "core/shape.h"
#include "plan/move/cover.h"

namespace restride::checkpoint {
namespace {

enum class Kind : uint8_t { kWhole, kDcp, kOurs };

std::string_view describe(Kind kind) {
  if (kind == Kind::kWhole) return "whole tensors";
  return kind == Kind::kDcp ? "DCP's shards" : "restride's shards";
}

class CatalogReader {
 public:
  explicit CatalogReader(const WeightFiles& found) : found_(found) {}

  Catalog read() && {
    const std::optional<Path> absent = check_numbering(found_);
    for (const Path& path : found_.weights) add_file(path);
    if (kind_ == Kind::kOurs) check_ranks();
    if (absent && kind_ != Kind::kDcp) bad_file(*absent, "is missing");
    catalog_.absent_shard = absent;
    if (kind_ == Kind::kWhole) catalog_.layout = "full";
    if (kind_ == Kind::kDcp) catalog_.layout = fmt::format("DCP, {} files", catalog_.files.size());
    catalog_.has_inferred_shapes = kind_ == Kind::kDcp && found_.are_shards;
    catalog_.is_one_run = run_ && !run_->first.empty();
    if (kind_ != Kind::kWhole) check_coverage();
    if (found_.index) check_index(*found_.index);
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
    catalog_.files.push_back({path, file.size(), file.version(), file.is_remote()});
    const auto run = header.metadata.extract(kRunKey);
    header.metadata.erase(kManifestKey);
    catalog_.metadata.merge(header.metadata);

    Kind kind = Kind::kWhole;
    if (sharding) kind = sharding->rank ? Kind::kOurs : Kind::kDcp;
    if (index == 0) kind_ = kind;
    if (kind != kind_) {
      bad_file(path, "holds {} and {} holds {}; the folder mixes two checkpoints", describe(kind),
               name_of(0), describe(kind_));
    }
    if (sharding && sharding->rank) add_rank(*sharding->rank, index);
    // A whole file that another program has rewritten has no id, and is still good.
    if (run || kind == Kind::kOurs) add_run(run ? run.mapped() : "", index);
    for (size_t i = 0; i < header.tensors.size(); ++i) {
      const StoredTensor& stored = header.tensors[i];
      ShardInfo shard = sharding
                            ? std::move(sharding->shards[i])
                            : ShardInfo{plan::to_region(Box::whole(stored.shape)), stored.shape};
      add_piece(stored, std::move(shard), index, header.data_start);
    }
  }

  void add_run(const std::string& run, size_t file) {
    if (!run_) run_ = {run, file};
    if (run != run_->first) {
      bad_file(path_of(file),
               "is from another run than {}; the folder mixes two checkpoints, so take all its "
               "files from one",
               name_of(run_->second));
    }
  }

  void add_rank(const RankInfo& info, size_t file) {
    if (file == 0) {
      catalog_.layout = info.layout;
      catalog_.entry = info.entry;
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
    if (kind_ == Kind::kWhole && found_.index && found_.weights.size() > 1) {
      const auto listed = found_.index->file_of_tensor.find(stored.name);
      if (listed != found_.index->file_of_tensor.end() && listed->second != path_of(file)) return;
    }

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
        bad_file(path_of(0).parent_path() / to_string({found_.stem, rank + 1, 1, 1}),
                 "is missing: it holds rank {} of {}", rank, num_ranks_);
      }
    }
  }

  void check_index(const WeightIndex& index) const {
    for (const auto& [name, file] : index.file_of_tensor) {
      if (catalog_.tensors.contains(name)) continue;
      const std::string own = quote(index.path.filename().native());
      if (path_exists(file))
        bad_file(file, "lacks tensor {}, which {} puts there", quote(name), own);
      bad_file(catalog_.absent_shard.value_or(file),
               "is missing, and so is tensor {} of {}; if that index is stale, remove it",
               quote(name), own);
    }
  }

  void check_coverage() const {
    std::set<std::pair<std::vector<const plan::Region*>, std::string>> checked;
    for (const auto& [name, tensor] : catalog_.tensors) {
      const std::vector<const plan::Region*> regions = tensor.regions();
      if (!checked.emplace(regions, to_string(tensor.shape)).second) continue;
      const plan::Cover cover = plan::find_cover(tensor.shape, regions);
      const auto file_of = [&](size_t shard) { return tensor.pieces[shard].file; };
      if (cover.gap && catalog_.absent_shard) {
        bad_file(*catalog_.absent_shard, "is missing, and so is {} of tensor {}",
                 to_string(plan::to_region(*cover.gap)), quote(name));
      }
      if (cover.gap) {
        bad_file(path_of(file_of(regions.size() - 1)),
                 "tensor {} of shape {} has a gap: neither this shard nor any other holds {}",
                 quote(name), to_string(tensor.shape), to_string(plan::to_region(*cover.gap)));
      }
      if (cover.too_fragmented) {
        bad_file(path_of(0), "the shards of tensor {} cut it into more than {} boxes", quote(name),
                 plan::Cover::kMaxCells);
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

  const WeightFiles& found_;
  Catalog catalog_;
  Kind kind_ = Kind::kWhole;
  int64_t num_ranks_ = 0;
  std::optional<std::pair<std::string, size_t>> run_;  // and the first file that has it
  std::map<int64_t, size_t> file_of_rank_;
};

}  // namespace

Catalog read_catalog(const WeightFiles& files) { return CatalogReader(files).read(); }

}  // namespace restride::checkpoint
