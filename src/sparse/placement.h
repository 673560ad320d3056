#pragma once

// Which rank holds what of each table. Pure: no tensors or devices.

#include <span>
#include <vector>

#include "core/box.h"
#include "restride/sparse/collections.h"
#include "tasks/rows.h"

namespace restride::sparse {

struct TableSpec {
  int64_t rows = 0;
  int64_t width = 0;
  tasks::RowType type = tasks::RowType::kFloat32;
  /// Ids in a sample, over all its features.
  double load = 1;
  TableSharding sharding = TableSharding::kAuto;
  std::vector<int64_t> ranks{};
};

struct TablePiece {
  int64_t rank;
  Interval rows;
  Interval columns;
};

struct PlacedTable {
  /// Then it has a piece on every rank, in order, even if that is empty.
  bool is_row_wise = false;
  std::vector<TablePiece> pieces{};
};

/// A rank's *burden* is its share of all the memory or of all the bytes looked up, whichever is
/// larger. Whole tables go, heaviest first, where they leave the least. While some rank's is over
/// 1.25 times its due, the heaviest table there that may be split is spread over all ranks: by
/// columns if each then has 64, and else by rows.
std::vector<PlacedTable> place_tables(std::span<const TableSpec> tables, int64_t ranks);

}  // namespace restride::sparse
