#pragma once

#include "checkpoint/catalog.h"

namespace restride {

/// Reads the headers of a safetensors file, an index or a folder, and checks that together they
/// hold every element of every tensor. Any fault is one line that names a file.
Catalog read_catalog(const Path& source);

}  // namespace restride
