#pragma once

// The safetensors format: an 8-byte little-endian length, a JSON header, then packed row-major
// data.

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/stores/file.h"
#include "core/function_ref.h"
#include "restride/core/dims.h"
#include "restride/core/dtype.h"

namespace restride::checkpoint {

using Metadata = std::map<std::string, std::string>;

struct StoredTensor {
  std::string name;
  DType dtype;
  Dims shape;
  int64_t offset_bytes;  // from the start of the data
};

struct Header {
  /// In the order of their data, which has no gaps or overlaps.
  std::vector<StoredTensor> tensors;
  Metadata metadata;
  int64_t data_start = 0;
};

/// `data_bytes` is how much of the file follows the header. `path` is only for errors.
Header parse_header(std::string_view json, int64_t data_bytes, const Path& path);
/// `read` gives the bytes at an offset of a file of `size` bytes.
Header read_header(const Path& path, int64_t size, FunctionRef<std::string(int64_t, int64_t)> read);
Header read_header(const Path& path);

/// The length and the JSON, padded so that the data is aligned. `path` is only for errors.
std::string encode_header(const Header& header, const Path& path);

/// Empty for a dtype that the format lacks.
std::string_view safetensors_name(DType dtype);

}  // namespace restride::checkpoint
