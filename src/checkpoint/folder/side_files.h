#pragma once

#include <optional>
#include <vector>

#include "checkpoint/stores/file.h"
#include "restride/core/dtype.h"

namespace restride {

/// Copies files into `folder`. With a dtype, config.json is told of it, since transformers casts
/// the weights to the dtype that it finds there.
void copy_side_files(const std::vector<Path>& files, const Path& folder,
                     std::optional<DType> dtype);

}  // namespace restride
