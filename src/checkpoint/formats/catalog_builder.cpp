#include "checkpoint/formats/catalog_builder.h"

#include "checkpoint/transfer/boxes.h"
#include "core/shape.h"
#include "plan/move/cover.h"

namespace restride::checkpoint {
namespace {

class CheckingBuilder : public CatalogBuilder {
 public:
  explicit CheckingBuilder(OpenFolder& folder) : folder_(folder) {}

  void add(StoredPiece piece) override {
    const size_t file = number_of(piece.file);
    std::vector<plan::Region> regions = regions_of(piece, file);
    CatalogTensor& tensor = tensor_of(piece, file);
    std::optional<int64_t> skipped = piece.part.first ? std::optional(0) : std::nullopt;
    for (plan::Region& region : regions) {
      tensor.pieces.push_back(catalog_.shard_of(piece, std::move(region), file, skipped));
      if (skipped) *skipped += product(plan::local_shape(*tensor.pieces.back().region));
    }
  }
  std::optional<Path> file_of(const std::string& name) const override {
    const auto found = catalog_.tensors.find(name);
    if (found == catalog_.tensors.end() || found->second.pieces.empty()) return std::nullopt;
    return catalog_.path_of(found->second.pieces[0]);
  }
  void add_file(const std::string& file) override { number_of(file); }
  void add_item(const std::string& name, std::function<std::string()> read) override {
    catalog_.items.try_emplace(name, std::move(read));
  }
  void set_keys(const std::string& name, Keys keys) override {
    if (keys.size() > 1) catalog_.keys[name] = std::move(keys);
  }
  void leave_out(const std::string& name, const std::string& reason) override {
    catalog_.left_out.emplace(name, reason);
  }

  Catalog finish(CatalogInfo info) && {
    static_cast<CatalogInfo&>(catalog_) = std::move(info);
    int64_t total_bytes = 0;
    for (const auto& [name, tensor] : catalog_.tensors) {
      if (__builtin_add_overflow(total_bytes, tensor.size_bytes(), &total_bytes)) {
        bad_file(folder_.path(), "is damaged: its tensors have over 2^63 bytes");
      }
    }
    for (const std::string* name : catalog_.distinctly_cut()) check_cover(*name);
    return std::move(catalog_);
  }

 private:
  size_t number_of(const std::string& file) {
    const auto [entry, is_new] = file_numbers_.try_emplace(file, catalog_.files.size());
    if (is_new) catalog_.files.push_back(folder_.describe(file));
    return entry->second;
  }

  std::string file_name_of(const StoredShard& shard) const {
    return quote(catalog_.path_of(shard).filename().native());
  }

  /// A row of elements is several boxes, and any other piece is one region.
  std::vector<plan::Region> regions_of(const StoredPiece& piece, size_t file) const try {
    const int64_t numel = try_numel(piece.shape).value_or(-1);
    RESTRIDE_CHECK(numel >= 0, "no size is negative, and a tensor has fewer than 2^58 elements");
    std::vector<plan::Region> regions;
    if (!piece.part.first || numel == 0) {
      regions.push_back(numel == 0 ? plan::to_region(Box::whole(piece.shape))
                                   : region_of(piece.shape, piece.part));
      return regions;
    }
    const int64_t first = *piece.part.first;
    const int64_t count = piece.part.sizes.size() == 1 ? piece.part.sizes[0] : -1;
    RESTRIDE_CHECK(first >= 0 && count > 0 && count <= numel - first,
                   "a row of {} elements from element {} on does not lie within it", count, first);
    for (const Box& box : boxes_of(piece.shape, {first, first + count})) {
      regions.push_back(plan::to_region(box));
    }
    return regions;
  } catch (const ValueError& error) {
    bad_file(catalog_.files[file].path, "does not fit tensor {} of {} {}: {}", quote(piece.name),
             to_string(piece.dtype), to_string(piece.shape), error.what());
  }

  CatalogTensor& tensor_of(const StoredPiece& piece, size_t file) {
    const Path& path = catalog_.files[file].path;
    CatalogTensor& tensor =
        catalog_.tensors.try_emplace(piece.name, CatalogTensor{piece.dtype, piece.shape, {}})
            .first->second;
    if (tensor.dtype != piece.dtype || tensor.shape.size() != piece.shape.size() ||
        (!piece.is_shape_open && tensor.shape != piece.shape)) {
      bad_file(path, "has tensor {} as {} {}, and {} has it as {} {}", quote(piece.name),
               to_string(piece.dtype), to_string(piece.shape), file_name_of(tensor.pieces[0]),
               to_string(tensor.dtype), to_string(tensor.shape));
    }
    if (!piece.is_shape_open) return tensor;
    has_open_shapes_ = true;
    for (int d = 0; d < piece.shape.size(); ++d) {
      tensor.shape[d] = std::max(tensor.shape[d], piece.shape[d]);
    }
    if (!try_numel(tensor.shape)) {
      bad_file(path, "makes tensor {} as large as {}; a tensor has fewer than 2^58 elements",
               quote(piece.name), to_string(tensor.shape));
    }
    return tensor;
  }

  void check_cover(const std::string& name) const {
    const CatalogTensor& tensor = catalog_.tensors.at(name);
    const plan::Cover cover = plan::find_cover(tensor.shape, tensor.regions());
    const Path& last = catalog_.path_of(tensor.pieces.back());
    if (cover.gap && catalog_.absent_shard) {
      bad_file(*catalog_.absent_shard, "is missing, and so is {} of tensor {}",
               to_string(plan::to_region(*cover.gap)), quote(name));
    }
    if (cover.gap) {
      bad_file(last, "tensor {} of shape {} has a gap: neither this shard nor any other holds {}",
               quote(name), to_string(tensor.shape), to_string(plan::to_region(*cover.gap)));
    }
    if (cover.too_fragmented) {
      bad_file(last, "the shards of tensor {} cut it into more than {} boxes", quote(name),
               plan::Cover::kMaxCells);
    }
    if (cover.partial_overlap && has_open_shapes_) {
      const StoredShard& a = tensor.pieces[cover.partial_overlap->first];
      const StoredShard& b = tensor.pieces[cover.partial_overlap->second];
      bad_file(catalog_.path_of(b),
               "holds {} of tensor {}, which overlaps {} in {} without being a replica",
               to_string(*b.region), quote(name), to_string(*a.region), file_name_of(a));
    }
  }

  OpenFolder& folder_;
  Catalog catalog_;
  std::map<std::string, size_t> file_numbers_;
  bool has_open_shapes_ = false;
};

}  // namespace

Catalog read_catalog(const FoundWeights& found) {
  CheckingBuilder builder(*found.folder);
  CatalogInfo info = found.read(builder);
  return std::move(builder).finish(std::move(info));
}

}  // namespace restride::checkpoint
