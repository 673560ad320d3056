#pragma once

// What --force may delete: the weights of the checkpoint that is there, its config and tokenizer
// files, the files that restride wrote with it, and those that the source has too, byte for byte.

#include <string>
#include <vector>

#include "checkpoint/folder/model_folder.h"

namespace restride::checkpoint {

/// What a later run needs to tell this model's output from a user's additions, for the header of
/// the first component's first file. Empty where names alone will tell.
std::string make_manifest(const ModelFolder& model);

/// Everything that is at `destination`. Refuses, with their names, what is no part of a checkpoint.
/// A training checkpoint gives way only to another, since it holds more than a model's weights.
std::vector<std::string> files_to_replace(const Path& destination, const ModelFolder& source,
                                          bool writes_dcp);

}  // namespace restride::checkpoint
