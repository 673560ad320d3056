#pragma once

// Gives a model that has no config or no tokenizer those of another folder.

#include "checkpoint/folder/model_folder.h"

namespace restride::checkpoint {

/// The folder that `--config` stands for. Refuses one without a config.json.
Path config_folder_of(const Path& given);

/// Adds the config's files and the tokenizer's to the side files, each only if the model has none.
/// Returns whether it took the config.
bool borrow_companions(ModelFolder& model, const Path& folder);

}  // namespace restride::checkpoint
