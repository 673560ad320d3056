#pragma once

// Embedding tables, cut and loaded onto the devices of a mesh.

#include "restride/sparse/collections.h"
#include "tasks/tables.h"

namespace restride::sparse {

/// One feature's piece of a table.
struct Member {
  size_t feature;
  /// Among the feature's columns.
  int64_t first_column;
  /// But for its place in the output.
  tasks::Feature table;
};

/// A rank's part of all tables. Members come in the order of their features.
struct RankTables {
  Device device;
  /// The executor holds it under every lookup, on whichever stream.
  Tensor memory;
  /// Those that see all of a feature's ids, and those of row-wise tables.
  std::vector<Member> whole{};
  std::vector<Member> by_rows{};
};

struct ShardedTables {
  /// The collection's name.
  const char* op = nullptr;
  bool pools = false;
  DType output_dtype = DType::kFloat32;
  std::vector<std::string> features{};
  std::vector<int64_t> dims{};
  /// Where each feature's columns begin in a pooled result, and the last one's end.
  std::vector<int64_t> columns{0};
  std::vector<bool> are_means{};
  std::vector<TableShard> shards{};
  std::vector<RankTables> ranks{};
};

/// Checks, places, encodes and uploads them. They are complete on return.
std::shared_ptr<const ShardedTables> load_tables(const char* op, bool pools,
                                                 std::span<const Table> tables, const Mesh& mesh,
                                                 DType output_dtype, Where where);

}  // namespace restride::sparse
