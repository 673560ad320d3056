#pragma once

// From a set of weight files to their catalog.

#include "checkpoint/catalog.h"
#include "checkpoint/formats/weight_files.h"

namespace restride::checkpoint {

/// Reads the files' headers, and checks that they come from one run and together hold every element
/// of every tensor. Any fault is one line that names a file.
Catalog read_catalog(const WeightFiles& files);

}  // namespace restride::checkpoint
