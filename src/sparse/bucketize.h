#pragma once

// Sorts ids by the rank that holds their rows, for the public op and for sharded collections.

#include "restride/sparse/ops.h"

namespace restride::sparse {

/// The op, under the name of its caller.
Bucketized bucketize(const char* op, const Tensor& lengths, const Tensor& indices,
                     bool bucketize_pos, bool sequence, const Tensor& block_sizes, int64_t my_size,
                     const BucketizeOptions& options, Where where);

}  // namespace restride::sparse
