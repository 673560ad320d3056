#pragma once

// Lays out the files of a format that a ChunkWriter writes.

#include "checkpoint/catalog.h"

namespace restride::checkpoint {

/// Takes a catalog in which each shard's `file` is a rank that holds it. It leaves disjoint boxes
/// of a bounded size, each with one of its holders, so that the ranks write about as much.
void keep_one_replica(Catalog& catalog, int64_t num_ranks);

struct ItemToWrite {
  std::string name;
  int64_t rank;
  int64_t size_bytes;
  /// Null where only its place is wanted.
  std::shared_ptr<const std::string> bytes{};
};

struct ChunkedFiles {
  int64_t num_ranks = 1;
  /// Of each rank's first file.
  int64_t first_number = 0;
};

/// Takes such boxes, and gives them files, whose paths are bare names. A rank's files depend on its
/// own boxes and items alone. Returns what the index must say.
std::vector<IndexEntry> lay_out_chunks(Catalog& catalog, std::span<const ItemToWrite> items,
                                       const ChunkWriter& writer, ChunkedFiles options);

}  // namespace restride::checkpoint
