#pragma once

// Plans the moves with reductions: a team of threads for each row, or for a few columns.

#include "backends/gpu/table_writer.h"

namespace restride::gpu {

/// Adds the pieces of `assignment` that are each small enough for one ReductionJob.
void split_for_teams(Assignment assignment, const Options& options,
                     std::vector<Assignment>& pieces);

void write_reduction_job(const Assignment& assignment, Residues residues, TableWriter& writer);

}  // namespace restride::gpu
