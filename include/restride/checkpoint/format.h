#pragma once

// A format says where in its files the pieces of each tensor lie. restride reads them itself, and
// checks every offset, size and stride that the format gives. safetensors is built in.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "restride/checkpoint/store.h"
#include "restride/core/dims.h"
#include "restride/core/dtype.h"

namespace restride::checkpoint {

/// A checkpoint's folder in any store. Names are relative to it, and may not lead out of it.
/// Thread-safe.
class Folder {
 public:
  virtual ~Folder() = default;

  virtual const Path& path() const = 0;
  /// Sorted.
  virtual std::vector<std::string> names(const std::string& subfolder) = 0;
  virtual int64_t size(const std::string& file) = 0;
  virtual std::string read(const std::string& file, int64_t offset, int64_t size_bytes) = 0;
};

/// Piece `index` of `parts` along `dim`, as Shard or StridedShard cuts it.
struct Cut {
  int64_t dim = 0;
  int64_t parts = 1;
  int64_t index = 0;
  int64_t split_factor = 1;
};

/// Which elements of a tensor a piece holds. With only its `sizes`, it is the whole.
struct TensorPart {
  /// The piece's own shape.
  Dims sizes;
  /// A box from this index on,
  std::optional<Dims> start{};
  /// or what these cuts leave, one after the other,
  std::vector<Cut> cuts{};
  /// or along each dimension, rising ranges of indices from a begin to an end,
  std::vector<std::vector<std::pair<int64_t, int64_t>>> ranges{};
  /// or a row of elements from this one on, in row-major order.
  std::optional<int64_t> first{};
};

/// Where a piece's elements lie.
struct Location {
  int64_t offset_bytes = 0;
  /// How far from there they may reach.
  int64_t size_bytes = 0;
  /// In elements. Row-major if absent.
  std::optional<Dims> strides{};
  /// A local file that the format has unpacked them into, and keeps for as long as its function
  /// lives.
  std::optional<Path> unpacked{};
};

struct StoredPiece {
  std::string name;
  DType dtype;
  /// Of the whole tensor.
  Dims shape;
  TensorPart part;
  std::string file;
  /// A function is called only if the piece is needed, on any thread.
  std::variant<Location, std::function<Location()>> location;
  /// The tensor is at least of `shape`, and ends where the furthest of its pieces does. Those may
  /// then be replicas, but may not overlap in part.
  bool is_shape_open = false;
};

/// The way to a value in a nested dict, by keys and list indices. Joined by dots, it is its name.
using Keys = std::vector<std::variant<std::string, int64_t>>;

/// Takes what a format finds. A tensor's pieces must cover it, and may be replicas.
class CatalogBuilder {
 public:
  virtual ~CatalogBuilder() = default;

  virtual void add(StoredPiece piece) = 0;
  /// That of the tensor's first piece, if it has any yet.
  virtual std::optional<Path> file_of(const std::string& name) const = 0;
  /// Counts a file as part of the checkpoint, even if no piece is in it.
  virtual void add_file(const std::string& file) = 0;
  /// A value that is no tensor. `read` gives it as `torch.save` would write it.
  virtual void add_item(const std::string& name, std::function<std::string()> read) = 0;
  virtual void set_keys(const std::string& name, Keys keys) = 0;
  /// For the report.
  virtual void leave_out(const std::string& name, const std::string& reason) = 0;
};

/// What a format knows of a set of tensors as a whole. Most know only the layout.
struct CatalogInfo {
  /// For people: "full", "fsdp=2,tp=2" or "DCP, 4 ranks".
  std::string layout;
  /// Goes into the headers of the output.
  std::map<std::string, std::string> metadata{};
  /// The safetensors file or index that the model's loader opens, if the files record one.
  std::string entry{};
  /// Its replicas were written from the same bytes, so loading need not compare them.
  bool is_one_run = false;
  /// Nothing in the files would show that the last shards are lost.
  bool has_inferred_shapes = false;
  /// A shard that may be lost, or may never have been written.
  std::optional<Path> absent_shard{};
  /// Of all the tensors, as an index counts them.
  std::optional<int64_t> indexed_bytes{};
};

/// The files that hold one set of tensors.
struct WeightSet {
  /// All that are the format's own. A name that ends in a slash is a subfolder.
  std::vector<std::string> files;
  /// Fills the catalog. It may be called several times, or never.
  std::function<CatalogInfo(CatalogBuilder&)> read;
  /// What the output's files are called after.
  std::string stem = "model";
  /// A safetensors index beside `files`, whose name the output keeps.
  std::optional<std::string> index{};
  /// The files are named as ranks' shards, which does not say what model they are of.
  bool are_shards = false;
  /// A trainer's other state, which is neither converted nor copied.
  std::vector<std::string> left_behind{};
  /// The subfolder that has the config and the tokenizer, if any.
  std::string config_folder{};
};

/// One box of a tensor with its frame, or one item, in a file.
struct Chunk {
  std::vector<int64_t> start;
  std::vector<int64_t> sizes;
  std::string file;
  int64_t offset_bytes = 0;
  int64_t size_bytes = 0;
};

struct IndexEntry {
  std::string name;
  Keys keys;
  /// Nothing for an item.
  std::optional<DType> dtype;
  Dims shape;
  std::vector<Chunk> chunks;
};

/// Writes a format whose data files are chunks end to end, and which has one index of them.
class ChunkWriter {
 public:
  virtual ~ChunkWriter() = default;

  virtual std::string file_name(int64_t rank, int64_t number) const = 0;
  /// The bytes before and after a box's row-major elements.
  virtual std::pair<std::string, std::string> frame(DType dtype, const Dims& sizes) const = 0;
  virtual std::string index_name() const = 0;
  virtual std::string index(std::span<const IndexEntry> entries) const = 0;
};

class Format {
 public:
  virtual ~Format() = default;

  /// For `--format`.
  virtual std::string name() const = 0;
  /// The folder's weights in this format; with `named`, those that this file is one of. Sets of
  /// one stem must hold the same values, and the first is taken.
  virtual std::vector<WeightSet> find(const std::shared_ptr<Folder>& folder,
                                      const std::optional<std::string>& named) const = 0;
  /// Null if it is not written as chunks.
  virtual std::unique_ptr<ChunkWriter> writer() const { return nullptr; }
};

/// It is asked after safetensors and before the other earlier ones, and replaces one of its name.
RESTRIDE_API void register_format(std::shared_ptr<const Format> format);

}  // namespace restride::checkpoint
