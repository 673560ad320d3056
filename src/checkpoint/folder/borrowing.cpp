#include "checkpoint/folder/borrowing.h"

#include <algorithm>

namespace restride::checkpoint {

Path config_folder_of(const Path& given) {
  Path folder = given;
  if (given.filename() == kConfigFileName) {
    folder = given.has_parent_path() ? given.parent_path() : ".";
  }
  RESTRIDE_CHECK(is_file(folder / kConfigFileName),
                 "--config {} is neither a folder with a config.json nor that file",
                 quote(given.native()));
  return folder;
}

bool borrow_companions(ModelFolder& model, const Path& folder) {
  const bool has_config = std::ranges::count(model.side_files, kConfigFileName) > 0;
  const bool has_tokenizer = std::ranges::any_of(model.side_files, [](const Path& file) {
    return !file.has_parent_path() && is_companion(file) && is_tokenizer_file(file);
  });
  const auto take = [&](std::vector<Path>& list, const Path& name) {
    model.borrowed.emplace(list.emplace_back(name), folder / name);
  };
  for (const std::string& name : list_names(folder)) {
    if (!is_companion(name) || (is_tokenizer_file(name) ? has_tokenizer : has_config) ||
        path_exists(model.root / name) || model.borrowed.contains(name)) {
      continue;
    }
    if (!is_folder(folder / name)) {
      take(model.side_files, name);
      continue;
    }
    take(model.subfolders, name);
    for (const Path& file : list_folder(folder / name)) {
      if (is_file(file)) take(model.side_files, name / file.filename());
    }
  }
  return !has_config;
}

}  // namespace restride::checkpoint
