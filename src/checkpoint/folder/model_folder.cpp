#include "checkpoint/folder/model_folder.h"

#include <algorithm>

#include "checkpoint/formats/reader.h"
#include "checkpoint/verify.h"

namespace restride::checkpoint {
namespace {

namespace fs = std::filesystem;

bool is_same_folder(const Path& a, const Path& b) {
  std::error_code ignored;
  return fs::equivalent(a, b, ignored);
}

class FolderWalk {
 public:
  FolderWalk(const Path& source, const OpenOptions& options) : options_(options) {
    if (is_folder(source)) {
      model_.root = source;
    } else {
      model_.root = source.has_parent_path() ? source.parent_path() : ".";
      named_ = model_.root / source.filename();
    }
  }

  ModelFolder walk(bool weights_only) && {
    const std::vector<std::string> names = list_names(model_.root);
    named_ ? add_named(names) : add_components("", names);
    if (!weights_only) add_the_rest("", names);
    if (model_.components.empty()) refuse_empty(names);
    return std::move(model_);
  }

 private:
  Path absolute(const Path& folder) const {
    return folder.empty() ? model_.root : model_.root / folder;
  }

  std::vector<Path> weight_files(const Path& folder, const std::vector<std::string>& names) const {
    const std::set<std::string> stems = stems_among(names);
    std::vector<Path> files;
    for (const std::string& name : names) {
      const Path path = absolute(folder) / name;
      if (stem_of(name) && !omit_file(name, stems) && !used_.contains(path) && !is_folder(path)) {
        files.push_back(path);
      }
    }
    return files;
  }

  void add(Component component) {
    used_.insert(component.files.begin(), component.files.end());
    model_.components.push_back(std::move(component));
  }

  void add_named(const std::vector<std::string>& names) {
    std::vector<Path> siblings;
    siblings.reserve(names.size());
    for (const std::string& name : names) siblings.push_back(model_.root / name);
    const WeightFiles files = weight_files_of(*named_, siblings);
    auto config = std::make_shared<const ModelConfig>(model_.root / kConfigFileName);
    // One file may lie among things that have nothing to do with it. Several of one name, beside a
    // config, are a model's folder.
    const bool is_alone = std::ranges::count(names, files.stem, stem_of) <= 1;
    only_companions_ = is_alone || !config->exists();
    add(open_component(files, "", std::move(config),
                       {true, is_alone && !files.index, options_.assume_complete}));
  }

  void add_components(const Path& folder, const std::vector<std::string>& names) {
    const auto groups = group_weight_files(weight_files(folder, names));
    if (groups.empty()) return;
    const auto config = std::make_shared<const ModelConfig>(absolute(folder) / kConfigFileName);
    std::vector<std::string> stems;
    stems.reserve(groups.size());
    for (const auto& [stem, forms] : groups) stems.push_back(stem);
    const std::optional<std::string> main = main_stem(stems, *config);
    std::ranges::stable_partition(stems, [&](const std::string& stem) { return stem == main; });
    for (const std::string& stem : stems) {
      const std::vector<WeightFiles>& forms = groups.at(stem);
      const ComponentOptions options{stem == main, false, options_.assume_complete};
      // Compared first, because a stray file is a likelier fault than the config that it defies.
      for (const WeightFiles& other : std::span(forms).subspan(1))
        leave_copy(folder, forms[0], other);
      add(open_component(forms[0], folder, config, options));
    }
  }

  bool differ(const Catalog& a, const Catalog& b) const {
    return find_difference(a, b, options_.budget, options_.progress).has_value();
  }

  /// Loaders disagree on which form wins, so two that differ are ambiguous.
  void leave_copy(const Path& folder, const WeightFiles& taken, const WeightFiles& other) {
    if (differ(read_catalog(taken), read_catalog(other))) {
      bad_file(taken.entry(),
               "and {} beside it hold different weights, so the folder is ambiguous; {}",
               quote(other.entry().filename().native()),
               folder.empty() && !other.are_shards ? "name either of them as the source"
                                                   : "move one of them away");
    }
    std::vector<Path> files = other.weights;
    if (other.index) files.push_back(other.index->path);
    for (const Path& file : files) {
      used_.insert(file);
      model_.left_behind.emplace(file.lexically_relative(model_.root), Omission::kOtherCopy);
    }
  }

  /// An earlier output, or the shards that DCP merged, inside the model's folder.
  bool repeats_model(const Path& folder, const std::vector<std::string>& names) const {
    const bool is_destination = is_same_folder(absolute(folder), options_.destination);
    if (names.empty() || model_.components.empty()) return is_destination && names.empty();
    const Component& top = model_.components[0];
    if (!top.folder.empty() || !stems_among(names).contains(kDefaultStem)) return false;
    const auto groups = group_weight_files(weight_files(folder, names));
    const auto forms = groups.find(kDefaultStem);
    if (forms == groups.end()) return false;
    const Catalog nested = read_catalog(forms->second[0]);
    if (!is_destination) return !differ(top.catalog, nested);
    const auto name_of = [](const auto& entry) -> const std::string& { return entry.first; };
    return std::ranges::equal(top.catalog.tensors, nested.tensors, {}, name_of, name_of);
  }

  std::optional<Omission> add_folder(const Path& folder, const std::set<std::string>& stems) {
    for (Path above = folder; !above.empty();) {
      above = above.parent_path();
      if (is_same_folder(absolute(above), absolute(folder))) return Omission::kNoFile;  // a loop
    }
    if (const auto omission = omit_folder(folder.filename(), {}, stems)) return omission;
    const std::vector<std::string> names = list_names(absolute(folder));
    if (const auto omission = omit_folder(folder.filename(), names, stems)) return omission;
    if (repeats_model(folder, names)) return Omission::kOtherCopy;
    model_.subfolders.push_back(folder);
    add_components(folder, names);
    add_the_rest(folder, names);
    return std::nullopt;
  }

  std::optional<Omission> add_file(const Path& file, const std::set<std::string>& stems) {
    const std::string name = file.filename();
    if (const std::optional<Omission> omission = omit_file(name, stems)) return omission;
    if (stem_of(name)) {
      return named_ && !file.has_parent_path() ? Omission::kNotNamed : Omission::kNotIndexed;
    }
    if (!is_file(absolute(file))) {
      if (!is_loader_file(name)) return Omission::kNoFile;
      bad_file(absolute(file), "is a link to nothing, or no regular file; restore it");
    }
    model_.side_files.push_back(file);
    return std::nullopt;
  }

  void add_the_rest(const Path& folder, const std::vector<std::string>& names) {
    const std::set<std::string> stems = stems_among(names);
    for (const std::string& name : names) {
      const Path entry = folder / name;
      if (used_.contains(absolute(entry))) continue;
      const bool is_subfolder = is_folder(absolute(entry));
      std::optional<Omission> omission = Omission::kNotNamed;
      if (!only_companions_ || !folder.empty() || is_companion(name)) {
        omission = is_subfolder ? add_folder(entry, stems) : add_file(entry, stems);
      }
      if (omission) model_.left_behind.emplace(is_subfolder ? entry / "" : entry, *omission);
    }
  }

  [[noreturn]] void refuse_empty(const std::vector<std::string>& names) const {
    for (const auto& [path, omission] : model_.left_behind) {
      if (omission != Omission::kTrainingCheckpoint) continue;
      bad_file(model_.root,
               "holds no .safetensors file of its own; name a checkpoint in it, such as {}",
               quote(path));
    }
    if (const auto pickle = std::ranges::find_if(names, is_pickle); pickle != names.end()) {
      bad_file(model_.root / *pickle,
               "is a pickle checkpoint, which can run code when loaded; convert it to safetensors");
    }
    bad_file(model_.root, "holds no .safetensors file");
  }

  const OpenOptions& options_;
  ModelFolder model_;
  std::optional<Path> named_;
  bool only_companions_ = false;
  std::set<Path> used_;
};

}  // namespace

ModelFolder open_model(const Path& source, const OpenOptions& options) {
  ModelFolder model = FolderWalk(source, options).walk(/*weights_only=*/false);
  if (model.components[0].folder.empty()) return model;
  // A head or an adapter in safetensors must not pass for a model whose own weights are pickles.
  for (const Path& file : model.side_files) {
    if (matches_any(file, {"pytorch_model*.bin"})) {
      bad_file(model.root / file,
               "is a pickle checkpoint, which can run code when loaded; convert it to safetensors");
    }
  }
  return model;
}

Catalog open_weights(const Path& source) {
  const OpenOptions options;
  ModelFolder model = FolderWalk(source, options).walk(/*weights_only=*/true);
  Component& first = model.components[0];
  if (!first.is_main) {
    bad_file(first.files[0], "is one of several sets of weights; name one instead of the folder");
  }
  return std::move(first.catalog);
}

}  // namespace restride::checkpoint
