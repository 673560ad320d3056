#pragma once

// Tells a config.json of new weights. These edit the text rather than a parsed document, which
// keeps everything else as it was written.

#include <string>
#include <vector>

#include "restride/core/dtype.h"

namespace restride::checkpoint {

/// transformers casts the weights to the dtype that it finds there.
std::string with_dtype(std::string config, DType dtype);
std::string without_quantization(std::string config);
std::string with_block_fp8(std::string config, const std::vector<std::string>& other_modules);

}  // namespace restride::checkpoint
