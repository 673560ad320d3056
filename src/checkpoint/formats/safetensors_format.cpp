#include "checkpoint/formats/safetensors_format.h"

#include "checkpoint/formats/registry.h"
#include "checkpoint/formats/shard_metadata.h"
#include "checkpoint/formats/weight_files.h"

namespace restride::checkpoint {
namespace {

enum class Kind : uint8_t { kWhole, kDcp, kOurs, kVllm };

std::string_view describe(Kind kind) {
  if (kind == Kind::kWhole) return "whole tensors";
  if (kind == Kind::kVllm) return "vLLM's shards";
  return kind == Kind::kDcp ? "DCP's shards" : "restride's shards";
}

std::string name_in(const Folder& folder, const Path& file) {
  return file.lexically_relative(folder.path());
}

class SetReader {
 public:
  SetReader(Folder& folder, const WeightFiles& found, CatalogBuilder& catalog)
      : folder_(folder), found_(found), catalog_(catalog) {}

  CatalogInfo read() && {
    const bool is_vllm = parse_vllm_name(path_of(0)).has_value();
    if (!is_vllm) info_.absent_shard = check_numbering(found_);
    for (size_t file = 0; file < found_.weights.size(); ++file) add_file(file);
    if (kind_ == Kind::kOurs) check_ranks();
    if (info_.absent_shard && kind_ != Kind::kDcp) bad_file(*info_.absent_shard, "is missing");
    if (kind_ == Kind::kWhole) info_.layout = "full";
    if (kind_ == Kind::kDcp) info_.layout = fmt::format("DCP, {} files", found_.weights.size());
    info_.has_inferred_shapes = kind_ == Kind::kDcp && found_.are_shards;
    info_.is_one_run = run_ && !run_->first.empty();
    if (is_vllm) {
      info_.layout = kVllmWorkers;
    } else if (found_.index) {
      check_index(*found_.index);
      info_.indexed_bytes = found_.index->total_bytes;
    }
    return std::move(info_);
  }

 private:
  const Path& path_of(size_t file) const { return found_.weights[file]; }
  std::string name_of(size_t file) const { return quote(path_of(file).filename().native()); }

  void add_file(size_t file) {
    const Path& path = path_of(file);
    const std::string name = name_in(folder_, path);
    catalog_.add_file(name);
    Header header = read_header(path, folder_.size(name), [&](int64_t offset, int64_t size_bytes) {
      return folder_.read(name, offset, size_bytes);
    });
    const std::optional<ShardMetadata> sharding = take_shard_metadata(header, path);
    const auto run = header.metadata.extract(kRunKey);
    header.metadata.erase(kManifestKey);
    info_.metadata.merge(header.metadata);

    Kind kind = Kind::kWhole;
    if (sharding) kind = sharding->rank ? Kind::kOurs : Kind::kDcp;
    const std::optional<VllmFileName> worker = parse_vllm_name(path);
    if (worker) kind = Kind::kVllm;
    if (file == 0) kind_ = kind;
    if (kind != kind_) {
      bad_file(path, "holds {} and {} holds {}; the folder mixes two checkpoints", describe(kind),
               name_of(0), describe(kind_));
    }
    if (kind == Kind::kOurs) add_rank(*sharding->rank, file);
    // A whole file that another program has rewritten has no id, and is still good.
    if (run || kind == Kind::kOurs) add_run(run ? run.mapped() : "", file);
    for (size_t i = 0; i < header.tensors.size(); ++i) {
      const auto& [tensor, dtype, shape, offset_bytes] = header.tensors[i];
      if (!counts(tensor, file)) continue;
      const Location location{header.data_start + offset_bytes, product(shape) * itemsize(dtype)};
      StoredPiece piece{tensor, dtype, shape, {shape}, name, location, kind == Kind::kDcp};
      if (worker) {
        piece.name = fmt::format("{}/{}/{}", worker->stage, worker->rank, tensor);
      } else if (sharding) {
        describe_shard(piece, sharding->shards[i]);
      }
      catalog_.add(std::move(piece));
    }
  }

  static void describe_shard(StoredPiece& piece, const ShardInfo& shard) {
    piece.shape = shard.global_shape;
    if (!shard.same_as.empty()) piece.name = shard.same_as;
    for (const plan::IndexSet& indices : shard.region) {
      auto& ranges = piece.part.ranges.emplace_back();
      for (const auto [begin, end] : indices.intervals()) ranges.emplace_back(begin, end);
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
      info_.layout = info.layout;
      info_.entry = info.entry;
      num_ranks_ = info.num_ranks;
    }
    if (info.layout != info_.layout || info.num_ranks != num_ranks_) {
      bad_file(path_of(file), "has layout {} and {} has {}; the folder mixes two checkpoints",
               quote(info.layout), name_of(0), quote(info_.layout));
    }
    if (const auto [other, is_new] = file_of_rank_.emplace(info.rank, file); !is_new) {
      bad_file(path_of(file), "is a repeated shard: it holds rank {}, as {} does", info.rank,
               name_of(other->second));
    }
  }

  /// Whether this file's tensor of that name counts.
  bool counts(const std::string& tensor, size_t file) const {
    if (kind_ != Kind::kWhole || found_.weights.size() == 1) return true;
    // An index decides between files that both hold a tensor.
    if (found_.index) {
      const auto listed = found_.index->file_of_tensor.find(tensor);
      if (listed != found_.index->file_of_tensor.end()) return listed->second == path_of(file);
    }
    if (const std::optional<Path> other = catalog_.file_of(tensor)) {
      bad_file(path_of(file), "repeats tensor {}, which {} also holds", quote(tensor),
               quote(other->filename().native()));
    }
    return true;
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
      if (catalog_.file_of(name)) continue;
      const std::string own = quote(index.path.filename().native());
      if (path_exists(file))
        bad_file(file, "lacks tensor {}, which {} puts there", quote(name), own);
      bad_file(info_.absent_shard.value_or(file),
               "is missing, and so is tensor {} of {}; if that index is stale, remove it",
               quote(name), own);
    }
  }

  Folder& folder_;
  const WeightFiles& found_;
  CatalogBuilder& catalog_;
  CatalogInfo info_;
  Kind kind_ = Kind::kWhole;
  int64_t num_ranks_ = 0;
  std::optional<std::pair<std::string, size_t>> run_;  // and the first file that has it
  std::map<int64_t, size_t> file_of_rank_;
};

WeightSet to_set(const std::shared_ptr<Folder>& folder, WeightFiles files) {
  WeightSet set{.files = {}, .read = {}, .stem = files.stem, .are_shards = files.are_shards};
  for (const Path& file : files.weights) set.files.push_back(name_in(*folder, file));
  if (files.index) set.index = name_in(*folder, files.index->path);
  set.read = [folder, found = std::move(files)](CatalogBuilder& catalog) {
    return SetReader(*folder, found, catalog).read();
  };
  return set;
}

class SafetensorsFormat : public Format {
 public:
  std::string name() const override { return kSafetensors; }

  std::vector<WeightSet> find(const std::shared_ptr<Folder>& folder,
                              const std::optional<std::string>& named) const override {
    std::vector<Path> files;
    for (const std::string& name : folder->names("")) files.push_back(folder->path() / name);
    if (named) return {to_set(folder, weight_files_of(folder->path() / *named, files))};
    std::vector<WeightSet> sets;
    for (auto& [stem, forms] : group_weight_files(files)) {
      for (WeightFiles& form : forms) sets.push_back(to_set(folder, std::move(form)));
    }
    return sets;
  }
};

}  // namespace

std::shared_ptr<const Format> make_safetensors_format() {
  return std::make_shared<SafetensorsFormat>();
}

}  // namespace restride::checkpoint
