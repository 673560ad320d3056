#include "checkpoint/folder/side_files.h"

#include <algorithm>

#include "checkpoint/formats/file_names.h"
#include "checkpoint/formats/json.h"
#include "core/arithmetic.h"

namespace restride::checkpoint {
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

/// The new text of a side file that is not copied as it is.
std::optional<std::string> edited(const ModelFolder& model, const Path& file,
                                  std::optional<DType> dtype) {
  if (!dtype || file.filename() != kConfigFileName ||
      std::ranges::count(model.components, file.parent_path(), &Component::folder) == 0) {
    return std::nullopt;
  }
  return with_dtype(read_json_text(model.origin(file)), *dtype);
}

}  // namespace

int64_t side_file_bytes(const ModelFolder& model) {
  int64_t total = 0;
  for (const Path& file : model.side_files)
    total += File(model.origin(file), File::Mode::kRead).size();
  return total;
}

void copy_side_files(const ModelFolder& model, const Path& output, std::optional<DType> dtype,
                     const ProgressFn& progress) {
  for (const Path& file : model.side_files) {
    const File original(model.origin(file), File::Mode::kRead);
    const std::optional<std::string> text = edited(model, file, dtype);
    const int64_t size = text ? std::ssize(*text) : original.size();
    // A private file stays private, and a script stays executable.
    const auto copy = create_file(output / file, size, 0, original.permissions() | 0600);
    for (int64_t offset = 0; offset < size; offset += kMiB) {
      const std::string part = text ? text->substr(offset, kMiB)
                                    : original.read_text(offset, std::min(kMiB, size - offset));
      copy->write(std::as_bytes(std::span(part)));
      progress(offset, size);
    }
    copy->commit();
  }
}

std::optional<Path> find_bad_copy(const ModelFolder& model, const Path& output,
                                  std::optional<DType> dtype, const ProgressFn& progress) {
  for (const Path& file : model.side_files) {
    const std::optional<std::string> text = edited(model, file, dtype);
    if (text ? *text != read_json_text(output / file)
             : !have_same_bytes(model.origin(file), output / file)) {
      return file;
    }
    progress(0, 0);
  }
  return std::nullopt;
}

}  // namespace restride::checkpoint
