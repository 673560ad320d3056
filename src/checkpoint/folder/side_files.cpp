#include "checkpoint/folder/side_files.h"

#include <algorithm>

#include "checkpoint/formats/json.h"
#include "core/arithmetic.h"

namespace restride::checkpoint {

int64_t side_file_bytes(const ModelFolder& model) {
  int64_t total = 0;
  for (const Path& file : model.side_files)
    total += File(model.origin(file), File::Mode::kRead).size();
  return total;
}

void copy_side_files(const ModelFolder& model, const Path& output, const EditedFiles& edited,
                     const ProgressFn& progress) {
  for (const Path& file : model.side_files) {
    const File original(model.origin(file), File::Mode::kRead);
    const std::string* const text = edited.contains(file) ? &edited.at(file) : nullptr;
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
                                  const EditedFiles& edited, const ProgressFn& progress) {
  for (const Path& file : model.side_files) {
    const std::string* const text = edited.contains(file) ? &edited.at(file) : nullptr;
    if (text ? *text != read_json_text(output / file)
             : !have_same_bytes(model.origin(file), output / file)) {
      return file;
    }
    progress(0, 0);
  }
  return std::nullopt;
}

}  // namespace restride::checkpoint
