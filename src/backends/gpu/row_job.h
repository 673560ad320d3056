#pragma once

// Plans the moves that need no shared memory: each thread loads and stores vectors along rows.

#include "backends/gpu/table_writer.h"

namespace restride::gpu {

/// The lanes of a vector: 16 bytes of the widest operand that counts.
int lanes_for(const Assignment& assignment);

/// How to load vectors whose lanes are `lane_stride` bytes apart, and which start on multiples of
/// `alignment`.
Access input_access(const plan::Operand& input, int64_t lane_stride, int lanes, int64_t alignment,
                    Residues residues);

/// Adds the pieces of `assignment` that are each small enough for one RowJob.
void split_for_rows(Assignment assignment, const Options& options, std::vector<Assignment>& pieces);

void write_row_job(Assignment assignment, Residues residues, const Options& options,
                   TableWriter& writer);

}  // namespace restride::gpu
