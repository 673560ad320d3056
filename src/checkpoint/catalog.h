#pragma once

// The catalog: a checkpoint as named tensors, each a list of boxes in files or in live memory.

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/stores/file.h"
#include "checkpoint/transfer/workers.h"
#include "plan/sharding/region.h"
#include "restride/checkpoint/format.h"
#include "restride/runtime/tensor.h"

namespace restride::checkpoint {

/// One shard: its region's elements, at an offset in a file. Catalog::locate fills in a place that
/// its format has not been asked for yet.
struct StoredShard {
  const plan::Region* region = nullptr;
  /// In a live catalog, the number of its tensor.
  mutable size_t file = 0;
  /// Negative until it is located.
  mutable int64_t offset_bytes = 0;
  /// Null if it is row-major.
  mutable const std::vector<int64_t>* strides = nullptr;

  Layout layout() const;
};

struct CatalogTensor {
  DType dtype = DType::kUInt8;
  Dims shape;
  std::vector<StoredShard> pieces;

  int64_t size_bytes() const { return product(shape) * itemsize(dtype); }
  std::vector<const plan::Region*> regions() const;
};

/// A value that is no tensor.
struct CatalogItem {
  std::function<std::string()> read;
};

/// Bytes of an output file that are no tensor's elements, such as a header.
struct Literal {
  int64_t offset_bytes;
  std::shared_ptr<const std::string> bytes;
};

struct Computed;

struct CatalogFile {
  Path path;
  int64_t size_bytes;
  /// File::version when its header was read. Empty for a file that is restride's own.
  std::string version{};
  bool is_remote = false;
  /// Of a file that is yet to be created, in order.
  std::vector<Literal> literals{};
  /// If set, it stands for elements that are made as they are read, and `path` is for errors.
  std::shared_ptr<const Computed> computed{};
};

/// Where every element of a checkpoint is, or will be, stored. All formats come down to this.
class Catalog : public CatalogInfo {
 public:
  Catalog() = default;
  Catalog(Catalog&&) = default;
  Catalog& operator=(Catalog&&) = default;
  ~Catalog() = default;

  /// One that can be changed apart from this.
  Catalog copy() const;

  /// Equal regions get one address. A model has few distinct ones, however many layers it has.
  const plan::Region* intern(plan::Region region) {
    return &*regions_.insert(std::move(region)).first;
  }

  /// Null for row-major strides.
  const std::vector<int64_t>* intern(const Dims& shape, Dims strides) const;

  /// A shard that lies where the piece does. With `skipped`, that is a row of elements, and the
  /// shard starts this many into it.
  StoredShard shard_of(const StoredPiece& piece, plan::Region region, size_t file,
                       std::optional<int64_t> skipped);

  struct Wanted {
    const std::string* name;
    const StoredShard* shard;
  };
  /// Asks the format where these lie, and checks its answers. Not from two threads at once.
  void locate(std::span<const Wanted> shards, const ProgressFn& progress) const;
  /// All the shards of these tensors.
  void locate(std::span<const std::string* const> names, const ProgressFn& progress) const;

  /// Keeps only what is under "`prefix`.", and without that. Refuses to keep nothing.
  void select(const std::string& prefix);
  void erase(const std::string& name);
  /// A trainer that saves over its checkpoint meanwhile would leave us a mixture of two steps.
  void check_unchanged() const;

  const Path& path_of(const StoredShard& shard) const { return files[shard.file].path; }
  const Computed* computed(const StoredShard& shard) const {
    return is_live() ? nullptr : files[shard.file].computed.get();
  }
  /// Whether all its elements are.
  bool is_computed(const CatalogTensor& tensor) const;
  bool is_live() const { return !live.empty(); }
  bool is_remote() const { return !files.empty() && files[0].is_remote; }
  int64_t size_bytes() const;
  std::vector<const std::string*> names() const;
  /// One of the tensors for each shape and way of cutting it.
  std::vector<const std::string*> distinctly_cut() const;

  /// Locating adds those that a format has unpacked into.
  mutable std::vector<CatalogFile> files;
  /// In place of files: each shard's elements, in its local shape.
  std::vector<Tensor> live;
  std::map<std::string, CatalogTensor> tensors;
  std::map<std::string, CatalogItem> items;
  /// For the names that come from a nested dict.
  std::map<std::string, Keys> keys;
  /// What its format found and cannot give, with the reason.
  std::map<std::string, std::string> left_out;

 private:
  struct Unlocated {
    std::function<Location()> locate;
    std::optional<int64_t> skipped;
  };

  void place(const Wanted& wanted, DType dtype, const Location& location,
             std::optional<int64_t> skipped) const;

  std::set<plan::Region> regions_;
  std::vector<Unlocated> unlocated_;
  mutable std::set<std::vector<int64_t>> strides_;
  mutable int64_t repeated_bytes_ = 0;
};

[[noreturn]] void refuse_changed(const Path& file);

}  // namespace restride::checkpoint
