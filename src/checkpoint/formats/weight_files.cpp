#include "checkpoint/formats/weight_files.h"

#include <algorithm>
#include <set>

#include "checkpoint/formats/json.h"
#include "checkpoint/formats/shard_metadata.h"

namespace restride::checkpoint {
namespace {

/// What one folder has under one stem.
struct Forms {
  std::optional<Path> index;
  std::vector<Path> singles;
  std::vector<Path> parts;
  std::vector<Path> shards;
};

/// Also takes from `parts` those of the index's series that it does not list.
WeightFiles indexed_files(const std::string& stem, WeightIndex index, std::span<const Path> parts) {
  std::set<Path> weights;
  for (const auto& [tensor, file] : index.file_of_tensor) weights.insert(file);
  std::set<int64_t> series;
  std::set<int64_t> listed;
  for (const Path& file : weights) {
    const std::optional<WeightFileName> name = parse_weight_name(file);
    if (!name || name->stem != stem || name->parts == 0) continue;
    series.insert(name->parts);
    listed.insert(name->part);
  }
  for (const Path& file : parts) {
    const WeightFileName name = *parse_weight_name(file);
    if (series.contains(name.parts) && !listed.contains(name.part)) weights.insert(file);
  }
  const bool are_shards = parse_weight_name(*weights.begin()).value_or(WeightFileName()).shard > 0;
  return {stem, {weights.begin(), weights.end()}, std::move(index), are_shards};
}

std::vector<WeightFiles> alternatives(const std::string& stem, const Forms& forms,
                                      std::optional<WeightFiles> indexed) {
  if (!forms.singles.empty() && !forms.shards.empty()) {
    bad_file(forms.shards[0], "lies beside {}; the folder mixes two checkpoints, so move one away",
             quote(forms.singles[0].filename().native()));
  }
  std::vector<WeightFiles> found;
  found.reserve(forms.singles.size() + 2);
  for (const Path& single : forms.singles) found.push_back({stem, {single}});
  WeightFiles shards{stem, forms.shards, std::nullopt, /*are_shards=*/true};
  if (indexed && std::ranges::none_of(indexed->weights, path_exists) && forms.parts.empty()) {
    // An index of files that are all gone still says which tensors there must be.
    if (!shards.weights.empty()) shards.index = std::exchange(indexed, {})->index;
    if (!found.empty()) found[0].index = std::exchange(indexed, {})->index;
  }
  if (indexed) {
    found.push_back(std::move(*indexed));
  } else if (!forms.parts.empty()) {
    found.push_back({stem, forms.parts});
  }
  if (!shards.weights.empty()) found.push_back(std::move(shards));
  return found;
}

}  // namespace

WeightIndex read_index(const Path& path) {
  const Json root = read_json_file(path);
  const Json& weight_map = member(root, "weight_map");
  if (!weight_map.is_object() || weight_map.empty()) {
    bad_file(path, "has weight_map {}; it must map tensor names to file names",
             excerpt(weight_map));
  }
  WeightIndex index{path, {}, as_count(member(member(root, "metadata"), "total_size"))};
  for (const auto& [tensor, value] : weight_map.items()) {
    const std::optional<Path> relative =
        path_within(value.is_string() ? value.get<std::string>() : "");
    if (!relative) {
      bad_file(path, "puts tensor {} in {}, which is outside its folder or no file name",
               quote(tensor), excerpt(value));
    }
    index.file_of_tensor.emplace(tensor, path.parent_path() / *relative);
  }
  return index;
}

std::map<std::string, std::vector<WeightFiles>> group_weight_files(std::span<const Path> files) {
  std::map<std::string, Forms> by_stem;
  std::map<std::string, WeightIndex> indexes;
  std::set<Path> claimed;
  for (const Path& file : files) {
    const std::optional<std::string> stem = parse_index_name(file);
    if (!stem) continue;
    by_stem[*stem].index = file;
    for (const auto& [tensor, listed] : (indexes[*stem] = read_index(file)).file_of_tensor) {
      claimed.insert(listed);
    }
  }
  std::vector<Path> unnumbered;
  for (const Path& file : files) {
    const std::optional<WeightFileName> name = parse_weight_name(file);
    if (!name || (claimed.contains(file) && name->parts == 0)) continue;
    if (name->parts == 0) {
      unnumbered.push_back(file);
    } else if (!claimed.contains(file)) {
      (name->shard > 0 ? by_stem[name->stem].shards : by_stem[name->stem].parts).push_back(file);
    }
  }
  for (const Path& file : unnumbered) {
    const std::string stem = parse_weight_name(file)->stem;
    // Shards that someone has renamed still belong together.
    if (unnumbered.size() + by_stem.size() > 1 && stem != kDefaultStem &&
        has_shard_metadata(read_header(file))) {
      by_stem[kDefaultStem].shards.push_back(file);
    } else {
      by_stem[stem].singles.push_back(file);
    }
  }
  std::map<std::string, std::vector<WeightFiles>> groups;
  for (const auto& [stem, forms] : by_stem) {
    std::optional<WeightFiles> indexed;
    if (forms.index) indexed = indexed_files(stem, std::move(indexes[stem]), forms.parts);
    groups[stem] = alternatives(stem, forms, std::move(indexed));
  }
  return groups;
}

WeightFiles weight_files_of(const Path& file, std::span<const Path> files) {
  const WeightFileName name = parse_weight_name(file).value_or(WeightFileName{kDefaultStem});
  const bool is_index = parse_index_name(file) || file.native().ends_with(".index.json");
  const std::string stem = parse_index_name(file).value_or(name.stem);
  std::vector<Path> series;
  std::optional<Path> own_index;
  for (const Path& other : files) {
    if (parse_index_name(other) == stem) own_index = other;
    const std::optional<WeightFileName> theirs = parse_weight_name(other);
    if (theirs && theirs->stem == stem && (theirs->shard > 0) == (name.shard > 0) &&
        (is_index ? theirs->parts > 0 : theirs->parts == name.parts)) {
      series.push_back(other);
    }
  }
  if (is_index) return indexed_files(stem, read_index(file), series);
  if (name.shard > 0 && series.size() > 1) {
    bad_file(file, "is one shard of several; name its folder instead");
  }
  if (own_index) {
    WeightFiles indexed = indexed_files(stem, read_index(*own_index), series);
    if (std::ranges::count(indexed.weights, file) > 0) return indexed;
  }
  if (name.parts == 0 || series.empty()) series = {file};
  return {stem, std::move(series), std::nullopt, name.shard > 0};
}

std::optional<Path> check_numbering(const WeightFiles& files) {
  if (files.index && !files.are_shards) return std::nullopt;
  std::map<std::pair<int64_t, int64_t>, const Path*> seen;
  std::map<int64_t, std::set<int64_t>> shards_of_part;
  std::set<int64_t> shards;
  std::optional<WeightFileName> first;
  for (const Path& path : files.weights) {
    const std::optional<WeightFileName> name = parse_weight_name(path);
    if (!name || name->parts == 0) continue;
    if (!first) first = name;
    if (name->parts != first->parts) {
      bad_file(path, "is numbered unlike {}; the folder mixes two checkpoints, so name one of them",
               quote(to_string(*first)));
    }
    if (const auto [other, is_new] = seen.emplace(std::pair(name->shard, name->part), &path);
        !is_new) {
      bad_file(path, "is a repeated file: it has the number of {}",
               quote(other->second->filename().native()));
    }
    shards.insert(name->shard);
    shards_of_part[name->part].insert(name->shard);
  }
  if (!first) return std::nullopt;
  const auto path_of = [&](int64_t shard, int64_t part) {
    return files.weights[0].parent_path() / to_string({first->stem, shard, part, first->parts});
  };
  // Some writers count from 0.
  const int64_t last = shards_of_part.contains(0) ? first->parts - 1 : first->parts;
  for (int64_t part = 1; part <= last; ++part) {
    if (!shards_of_part.contains(part)) bad_file(path_of(first->shard, part), "is missing");
  }
  for (int64_t shard = 1; shard < *shards.rbegin(); ++shard) {
    if (!shards.contains(shard)) return path_of(shard, first->part);
  }
  // Ranks that cut one part's tensors among them cut the other parts' too.
  if (std::ranges::count(shards_of_part, shards, [](const auto& e) { return e.second; }) == 0) {
    return std::nullopt;
  }
  for (const auto& [part, own] : shards_of_part) {
    for (const int64_t shard : shards) {
      if (own.size() > 1 && !own.contains(shard)) return path_of(shard, part);
    }
  }
  return std::nullopt;
}

}  // namespace restride::checkpoint
