#pragma once

// The picture that `DistTensor.show` draws.

#include <cstdint>
#include <string>
#include <vector>

#include "plan/sharding/sharding.h"

namespace restride::plan {

/// Who holds what, as a table. Columns follow one dimension, and rows all the others that are cut.
struct OwnerGrid {
  std::string corner;  // which dimensions those are
  std::vector<std::string> row_labels;
  std::vector<std::string> column_labels;
  /// For each row and column, the ranks that hold that cell.
  std::vector<std::vector<std::vector<int64_t>>> owners;
  /// Whether rows or columns beyond the limits were left out.
  bool truncated = false;
};

OwnerGrid owner_grid(const Sharding& sharding, int64_t max_rows, int64_t max_columns);

}  // namespace restride::plan
