#pragma once

// The files that go with the weights, such as configs and tokenizers.

#include <optional>

#include "checkpoint/folder/model_folder.h"

namespace restride::checkpoint {

/// The new text of each side file that is not copied as it is.
using EditedFiles = std::map<Path, std::string>;

int64_t side_file_bytes(const ModelFolder& model);

/// Copies the side files to `output`, whose subfolders exist.
void copy_side_files(const ModelFolder& model, const Path& output, const EditedFiles& edited,
                     const ProgressFn& progress);

/// The first whose copy is not what copy_side_files makes.
std::optional<Path> find_bad_copy(const ModelFolder& model, const Path& output,
                                  const EditedFiles& edited, const ProgressFn& progress);

}  // namespace restride::checkpoint
