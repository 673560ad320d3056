#include "checkpoint/formats/chunked.h"

#include <algorithm>

#include "checkpoint/transfer/boxes.h"
#include "checkpoint/transfer/transfer.h"
#include "plan/move/cover.h"

namespace restride::checkpoint {
namespace {

/// PyTorch reads a chunk whole, and one file takes only one thread's writes at a time.
constexpr int64_t kMaxChunkBytes = 128 * kMiB;
constexpr int64_t kSmallestFileBytes = 32 * kMiB;
constexpr int64_t kLargestFileBytes = 4096 * kMiB;

/// Enough to keep a rank's threads apart, and few enough for a cluster's file system.
int64_t files_of_rank(int64_t bytes, int64_t num_ranks) {
  const int64_t most = std::clamp<int64_t>(256 / num_ranks, 1, 16);
  return std::max(std::clamp<int64_t>(bytes / kSmallestFileBytes, 1, most),
                  bytes / kLargestFileBytes);
}

std::vector<int64_t> to_vector(const Dims& dims) { return {dims.begin(), dims.end()}; }

class ChunkLayout {
 public:
  ChunkLayout(Catalog& catalog, const ChunkWriter& writer, ChunkedFiles options)
      : catalog_(catalog), writer_(writer), options_(options), ranks_(options.num_ranks) {
    for (const auto& [name, tensor] : catalog.tensors) {
      for (const StoredShard& shard : tensor.pieces) {
        ranks_[shard.file].total_bytes += bytes_of(tensor, shard);
      }
    }
  }

  void add_item(const ItemToWrite& item) {
    CatalogFile& file = catalog_.files[next_file(item.rank, 0)];
    entries.push_back({item.name,
                       keys_of(item.name),
                       std::nullopt,
                       {},
                       {{{}, {}, file.path, file.size_bytes, item.size_bytes}}});
    file.literals.push_back({file.size_bytes, item.bytes});
    file.size_bytes += item.size_bytes;
  }

  void add_tensor(const std::string& name) {
    CatalogTensor& tensor = catalog_.tensors.at(name);
    IndexEntry entry{name, keys_of(name), tensor.dtype, tensor.shape, {}};
    for (StoredShard& shard : tensor.pieces) {
      const Dims sizes = plan::local_shape(*shard.region);
      const int64_t bytes = bytes_of(tensor, shard);
      const auto& [before, after] = frame_of(tensor.dtype, sizes);
      shard.file = next_file(static_cast<int64_t>(shard.file), bytes);
      CatalogFile& file = catalog_.files[shard.file];
      const int64_t start = file.size_bytes;
      shard.offset_bytes = start + std::ssize(*before);
      file.literals.push_back({start, before});
      file.literals.push_back({shard.offset_bytes + bytes, after});
      file.size_bytes = shard.offset_bytes + bytes + std::ssize(*after);
      const Box box = bytes > 0 ? bounds(*shard.region) : Box::whole(sizes);
      entry.chunks.push_back(
          {to_vector(box.start), to_vector(sizes), file.path, start, file.size_bytes - start});
    }
    entries.push_back(std::move(entry));
  }

  std::vector<IndexEntry> entries;

 private:
  struct Rank {
    int64_t total_bytes = 0;
    int64_t placed_bytes = 0;
    int64_t files = 0;
    size_t last_file = 0;
  };
  using Bytes = std::shared_ptr<const std::string>;

  static int64_t bytes_of(const CatalogTensor& tensor, const StoredShard& shard) {
    return product(plan::local_shape(*shard.region)) * itemsize(tensor.dtype);
  }

  Keys keys_of(const std::string& name) const {
    const auto found = catalog_.keys.find(name);
    return found != catalog_.keys.end() ? found->second : Keys{name};
  }

  const std::pair<Bytes, Bytes>& frame_of(DType dtype, const Dims& sizes) {
    std::pair<Bytes, Bytes>& frame = frames_[{dtype, to_vector(sizes)}];
    if (!frame.first) {
      auto [before, after] = writer_.frame(dtype, sizes);
      frame = {std::make_shared<const std::string>(std::move(before)),
               std::make_shared<const std::string>(std::move(after))};
    }
    return frame;
  }

  /// Each file takes an equal stretch of the rank's chunks, as each thread will.
  size_t next_file(int64_t number, int64_t bytes) {
    Rank& rank = ranks_[number];
    const int64_t share =
        ceil_div(rank.total_bytes, files_of_rank(rank.total_bytes, options_.num_ranks));
    if (rank.files == 0 || rank.placed_bytes + bytes / 2 > rank.files * share) {
      rank.last_file = catalog_.files.size();
      catalog_.files.push_back(
          {writer_.file_name(number, options_.first_number + rank.files++), 0});
    }
    rank.placed_bytes += bytes;
    return rank.last_file;
  }

  Catalog& catalog_;
  const ChunkWriter& writer_;
  ChunkedFiles options_;
  std::vector<Rank> ranks_;
  std::map<std::pair<DType, std::vector<int64_t>>, std::pair<Bytes, Bytes>> frames_;
};

}  // namespace

void keep_one_replica(Catalog& catalog, int64_t num_ranks) {
  std::vector<int64_t> loads(num_ranks);
  std::map<std::vector<const plan::Region*>, plan::Cover> covers;
  for (auto& [name, tensor] : catalog.tensors) {
    if (tensor.size_bytes() == 0) {
      tensor.pieces = {
          {catalog.intern(plan::to_region(Box::whole(tensor.shape))), tensor.pieces[0].file, 0}};
      continue;
    }
    const auto [cover, is_new] = covers.try_emplace(tensor.regions());
    if (is_new) cover->second = plan::find_cover(tensor.shape, cover->first);
    std::map<const plan::Region*, std::vector<size_t>> holders;
    for (const StoredShard& shard : tensor.pieces) holders[shard.region].push_back(shard.file);
    std::vector<StoredShard> chunks;
    for (const plan::Cover::Cell& cell : cover->second.cells) {
      const std::vector<size_t>& ranks = holders.at(tensor.pieces[cell.shard].region);
      const Slabs boxes(cell.box, kMaxChunkBytes / itemsize(tensor.dtype));
      for (int64_t i = 0; i < boxes.count(); ++i) {
        const size_t rank = std::ranges::min(ranks, {}, [&](size_t own) { return loads[own]; });
        loads[rank] += product(boxes[i].shape) * itemsize(tensor.dtype);
        chunks.push_back({catalog.intern(plan::to_region(boxes[i])), rank, 0});
      }
    }
    tensor.pieces = std::move(chunks);
  }
}

std::vector<IndexEntry> lay_out_chunks(Catalog& catalog, std::span<const ItemToWrite> items,
                                       const ChunkWriter& writer, ChunkedFiles options) {
  catalog.files.clear();
  ChunkLayout layout(catalog, writer, options);
  for (const ItemToWrite& item : items) layout.add_item(item);
  for (const std::string* name : storage_order(catalog)) layout.add_tensor(*name);
  return std::move(layout.entries);
}

}  // namespace restride::checkpoint
