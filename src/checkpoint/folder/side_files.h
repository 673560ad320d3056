#pragma once

// The files that go with the weights, such as configs and tokenizers.

#include <optional>

#include "checkpoint/folder/model_folder.h"
#include "restride/core/dtype.h"

namespace restride::checkpoint {

int64_t side_file_bytes(const ModelFolder& model);

/// Copies the side files to `output`, whose subfolders exist. With a dtype, each component's
/// config.json is told of it, since transformers casts the weights to the dtype that it finds
/// there.
void copy_side_files(const ModelFolder& model, const Path& output, std::optional<DType> dtype,
                     const ProgressFn& progress);

/// The first whose copy is not what copy_side_files makes.
std::optional<Path> find_bad_copy(const ModelFolder& model, const Path& output,
                                  std::optional<DType> dtype, const ProgressFn& progress);

}  // namespace restride::checkpoint
