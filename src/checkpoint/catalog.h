#pragma once

// The catalog: a checkpoint as named tensors, each a list of boxes in files.

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/formats/safetensors.h"
#include "plan/sharding/region.h"

namespace restride::checkpoint {

/// One stored shard: its region's elements, packed, at an offset in a file.
struct StoredShard {
  const plan::Region* region;
  size_t file;
  int64_t offset_bytes;
};

struct CatalogTensor {
  DType dtype;
  Dims shape;
  std::vector<StoredShard> pieces;

  int64_t size_bytes() const { return product(shape) * itemsize(dtype); }
  std::vector<const plan::Region*> regions() const {
    std::vector<const plan::Region*> all;
    all.reserve(pieces.size());
    for (const StoredShard& piece : pieces) all.push_back(piece.region);
    return all;
  }
};

struct CatalogFile {
  Path path;
  int64_t size_bytes;
  /// File::version when its header was read.
  std::pair<uint64_t, int64_t> version{};
};

/// Where every element of a checkpoint is, or will be, stored. All formats come down to this.
class Catalog {
 public:
  Catalog() = default;
  Catalog(Catalog&&) = default;
  Catalog& operator=(Catalog&&) = default;
  ~Catalog() = default;

  /// Equal regions get one address. A model has few distinct ones, however many layers it has.
  const plan::Region* intern(plan::Region region) {
    return &*regions_.insert(std::move(region)).first;
  }

  /// For people: "full", "fsdp=2,tp=2" or "DCP, 4 ranks".
  std::string layout;
  std::vector<CatalogFile> files;
  std::map<std::string, CatalogTensor> tensors;
  /// The headers' own metadata, less the sharding.
  Metadata metadata;
  /// What our shards record of the file or index that the model's loader opens.
  std::string entry;
  /// DCP's shards record no shapes, so a tensor ends where the furthest of its shards does.
  bool has_inferred_shapes = false;
  /// A shard of DCP's that may be lost, or may never have been written.
  std::optional<Path> absent_shard;

  int64_t size_bytes() const {
    int64_t total = 0;
    for (const auto& [name, tensor] : tensors) total += tensor.size_bytes();
    return total;
  }

 private:
  std::set<plan::Region> regions_;
};

}  // namespace restride::checkpoint
