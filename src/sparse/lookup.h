#pragma once

// Launches embedding lookups, for the public op and for sharded collections.

#include "sparse/task_call.h"

namespace restride::sparse {

/// Of all features together. Kernels count a row's bytes in 32 bits.
inline constexpr int64_t kMostColumns = 1 << 24;

/// Bags of about `width` columns and `ids_each` ids, in stretches that suit the device. There are
/// `repeats` such grids, and a GPU's thread takes `columns_each`.
tasks::Grid grid_of_bags(runtime::Runtime& runtime, int64_t bags, int64_t repeats, int64_t width,
                         int64_t ids_each, int columns_each);

/// Gives `lookup`, whose features have `width` columns on average, its grid.
tasks::Task lookup_task(const char* op, runtime::Runtime& runtime, tasks::LookupArguments lookup,
                        int64_t width);

}  // namespace restride::sparse
