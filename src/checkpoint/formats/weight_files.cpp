#include "checkpoint/formats/weight_files.h"

#include <algorithm>
#include <set>

#include "checkpoint/formats/file_names.h"
#include "checkpoint/formats/json.h"

namespace restride {
namespace {

namespace fs = std::filesystem;
using Words = std::initializer_list<std::string_view>;

bool is_folder(const Path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

/// Without subfolders, or hidden files such as the "._" twins that macOS leaves.
std::vector<Path> list_files(const Path& folder) {
  std::vector<Path> files = list_folder(folder);
  std::erase_if(files, [](const Path& path) {
    return path.filename().native().starts_with('.') || is_folder(path);
  });
  return files;
}

bool ends_with_any(const Path& path, Words endings) {
  const std::string name = to_lower(path.filename().native());
  return std::ranges::any_of(endings, [&](std::string_view end) { return name.ends_with(end); });
}

bool starts_with_any(const Path& path, Words starts) {
  const std::string name = to_lower(path.filename().native());
  return std::ranges::any_of(starts,
                             [&](std::string_view start) { return name.starts_with(start); });
}

std::vector<Path> ending_with(const std::vector<Path>& files, Words endings) {
  std::vector<Path> matching;
  std::ranges::copy_if(files, std::back_inserter(matching),
                       [&](const Path& file) { return ends_with_any(file, endings); });
  return matching;
}

bool is_shard_name(const Path& path) {
  return parse_numbered_name(path).value_or(NumberedName()).shard > 0;
}

CheckpointFiles read_index(const Path& index) {
  const Json root = read_json_file(index);
  const Json& weight_map = member(root, "weight_map");
  if (!weight_map.is_object() || weight_map.empty()) {
    bad_file(index, "has weight_map {}; it must map tensor names to file names",
             excerpt(weight_map));
  }
  CheckpointFiles files{.weights = {}, .index = index, .file_of_tensor = {}};
  std::map<Path, size_t> positions;
  for (const auto& [tensor, value] : weight_map.items()) {
    const std::string name = value.is_string() ? value.get<std::string>() : "";
    // By name alone: a link inside the folder may lead anywhere, as in the hub's cache.
    const Path relative = Path(name).lexically_normal();
    if (name.empty() || name.find('\0') != std::string::npos || relative.is_absolute() ||
        *relative.begin() == "..") {
      bad_file(index, "puts tensor {} in {}, which is outside its folder or no file name",
               quote(tensor), excerpt(value));
    }
    const auto [position, is_new] = positions.emplace(relative, files.weights.size());
    if (is_new) files.weights.push_back(index.parent_path() / relative);
    files.file_of_tensor.emplace(tensor, position->second);
  }
  return files;
}

/// Numbered files must have no repeats, and no holes in either series.
void check_numbering(const std::vector<Path>& weights) {
  std::map<std::pair<int64_t, int64_t>, const Path*> seen;
  std::set<int64_t> shards;
  std::set<int64_t> parts;
  std::optional<NumberedName> first;
  for (const Path& path : weights) {
    const std::optional<NumberedName> name = parse_numbered_name(path);
    if (!name) continue;
    if (!first) first = name;
    if (name->parts != first->parts || (name->shard > 0) != (first->shard > 0)) {
      bad_file(path, "is numbered unlike {}; the folder mixes two checkpoints", to_string(*first));
    }
    if (const auto [other, is_new] = seen.emplace(std::pair(name->shard, name->part), &path);
        !is_new) {
      bad_file(path, "is a repeated file: it has the number of {}",
               quote(other->second->filename().native()));
    }
    shards.insert(name->shard);
    parts.insert(name->part);
  }
  if (!first) return;
  const auto report = [&](int64_t shard, int64_t part) {
    bad_file(weights[0].parent_path() / to_string(NumberedName{shard, part, first->parts}),
             "is missing");
  };
  for (int64_t shard = 1; shard < *shards.rbegin(); ++shard) {
    if (!shards.contains(shard)) report(shard, first->part);
  }
  for (int64_t part = 1; part <= first->parts; ++part) {
    if (!parts.contains(part)) report(first->shard, part);
  }
}

[[noreturn]] void refuse_folder(const Path& folder, const std::vector<Path>& files) {
  const std::vector<Path> pickles =
      ending_with(files, {".bin", ".pt", ".pth", ".ckpt", ".pkl", ".distcp"});
  if (!pickles.empty()) {
    bad_file(pickles[0],
             "is a pickle checkpoint, which can run code when loaded; convert it to safetensors");
  }
  bad_file(folder, "holds no .safetensors file");
}

CheckpointFiles find_in_folder(const Path& folder) {
  const std::vector<Path> files = list_files(folder);
  const std::vector<Path> weights = ending_with(files, {".safetensors"});
  std::vector<Path> indexes = ending_with(files, {".safetensors.index.json"});
  if (std::ranges::count(indexes, folder / kIndexFileName) > 0) indexes = {folder / kIndexFileName};
  // As in transformers, the single file wins over an index.
  if (std::ranges::count(weights, folder / kSingleFileName) > 0) {
    if (const auto shard = std::ranges::find_if(weights, is_shard_name); shard != weights.end()) {
      bad_file(*shard, "lies beside {}; the folder mixes two checkpoints", kSingleFileName);
    }
    return {{folder / kSingleFileName}, {}, {}};
  }
  if (indexes.size() > 1)
    bad_file(indexes[1], "is one of several indexes; name one instead of the folder");
  if (indexes.size() == 1) return read_index(indexes[0]);
  if (weights.empty()) refuse_folder(folder, files);
  check_numbering(weights);
  return {weights, {}, {}};
}

}  // namespace

Path folder_of(const Path& source) {
  if (is_folder(source)) return source;
  return source.has_parent_path() ? source.parent_path() : ".";
}

CheckpointFiles find_weight_files(const Path& source) {
  if (is_folder(source)) return find_in_folder(source);
  if (ends_with_any(source, {".index.json"})) return read_index(source);
  if (is_shard_name(source) &&
      std::ranges::count_if(list_files(folder_of(source)), is_shard_name) > 1) {
    bad_file(source, "is one shard of several; name its folder instead");
  }
  return {{source}, {}, {}};
}

std::vector<Path> find_side_files(const Path& source) {
  const bool whole_folder = is_folder(source);
  std::vector<Path> files = list_files(folder_of(source));
  std::erase_if(files, [&](const Path& file) {
    if (ends_with_any(file, {".index.json"})) return true;
    const bool small_kind = ends_with_any(
        file, {".json", ".txt", ".model", ".tiktoken", ".jinja", ".spm", ".bpe", ".py", ".md"});
    if (whole_folder)
      return !small_kind && !starts_with_any(file, {"license", "licence", "notice"});
    // A lone file may lie among things that have nothing to do with it.
    return !small_kind ||
           !starts_with_any(file, {"config.json", "generation_config.json", "tokenizer", "vocab.",
                                   "merges.txt", "special_tokens_map.json", "added_tokens.json",
                                   "chat_template.", "spiece.model"});
  });
  return files;
}

}  // namespace restride
