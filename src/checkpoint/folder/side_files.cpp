#include "checkpoint/folder/side_files.h"

#include <algorithm>

#include "checkpoint/formats/file_names.h"
#include "checkpoint/formats/json.h"
#include "core/arithmetic.h"
#include "core/dtype_traits.h"

namespace restride {
namespace {

/// Edits the text rather than a parsed document, which keeps everything else as it was written.
std::string with_dtype(std::string text, DType dtype) {
  for (const std::string_view key : {R"("dtype")", R"("torch_dtype")"}) {
    for (size_t at = text.find(key); at != std::string::npos; at = text.find(key, at + 1)) {
      const size_t open = text.find_first_not_of(": \t\r\n", at + key.size());
      if (open == std::string::npos || text[open] != '"') continue;
      const size_t size = text.find('"', open + 1) - open - 1;
      const std::string old = text.substr(open + 1, size);
      if (old == "float16" || old == "bfloat16" || old == "float32" || old == "float64") {
        text.replace(open + 1, size, to_string(dtype));
      }
    }
  }
  return text;
}

void copy_bytes(const File& from, const File& to) {
  const int64_t size = from.size();
  for (int64_t offset = 0; offset < size; offset += kMiB) {
    to.write(offset, from.read_text(offset, std::min(kMiB, size - offset)));
  }
}

}  // namespace

void copy_side_files(const std::vector<Path>& files, const Path& folder,
                     std::optional<DType> dtype) {
  for (const Path& path : files) {
    File copy(folder / path.filename(), File::Mode::kCreate);
    // No model can be built in an 8-bit float, so its config keeps the dtype to compute in.
    if (dtype && !is_float8(*dtype) && path.filename() == kConfigFileName) {
      copy.write(0, with_dtype(read_json_text(path), *dtype));
    } else {
      copy_bytes(File(path, File::Mode::kRead), copy);
    }
    copy.close();
  }
}

}  // namespace restride
