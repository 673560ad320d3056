#include "checkpoint/folder/model_folder.h"

#include <algorithm>

#include "checkpoint/folder/borrowing.h"
#include "checkpoint/formats/reader.h"
#include "checkpoint/formats/registry.h"
#include "checkpoint/stores/output.h"
#include "checkpoint/stores/registry.h"
#include "checkpoint/transfer/verify.h"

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
    if (options.source.config) given_config_folder_ = config_folder_of(*options.source.config);
    if (is_folder(source)) {
      model_.root = source;
    } else if (store_of(source) && !path_exists(source)) {
      bad_file(source, "no such file or folder");
    } else {
      model_.root = source.has_parent_path() ? source.parent_path() : ".";
      named_ = model_.root / source.filename();
    }
  }

  ModelFolder walk(bool weights_only) && {
    const std::vector<std::string> names = list_names(model_.root);
    if (std::ranges::count(names, kIncompleteName) > 0) {
      bad_file(model_.root, "is incomplete: the run that writes it is not over, or has failed");
    }
    named_ ? add_named(names) : add_components("", names);
    if (!weights_only) add_the_rest("", names);
    if (model_.components.empty()) {
      // Only now, since such a file may also be a small part of a model in the subfolders.
      FolderWalk again(model_.root, options_);
      again.lone_pickle_ = lone_pickle(names);
      return std::move(again).walk(weights_only);
    }
    if (weights_only) return std::move(model_);
    if (own_config_folder_) borrow_companions(model_, *own_config_folder_);
    model_.declines_config =
        given_config_folder_ && !borrow_companions(model_, *given_config_folder_);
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

  std::shared_ptr<const ModelConfig> config_of(const Path& folder) const {
    Path path = absolute(folder) / kConfigFileName;
    for (const std::optional<Path>& other : {own_config_folder_, given_config_folder_}) {
      if (other && folder.empty() && !path_exists(path)) path = *other / kConfigFileName;
    }
    return std::make_shared<const ModelConfig>(path);
  }

  void add(Catalog catalog, const WeightFiles& files, const Path& folder,
           std::shared_ptr<const ModelConfig> config, ComponentOptions options) {
    options.assume_complete = options_.source.assume_complete;
    if (model_.components.empty()) options.select = options_.source.select;
    Component component =
        open_component(std::move(catalog), files, folder, std::move(config), options);
    used_.insert(component.files.begin(), component.files.end());
    model_.components.push_back(std::move(component));
  }

  /// Whether a registered format has found weights.
  bool add_other_format(const Path& folder, const std::optional<std::string>& named) {
    const std::optional<FoundWeights> found = find_weights(absolute(folder), named);
    if (!found) return false;
    const WeightSet& set = found->set;
    if (folder.empty() && !set.config_folder.empty()) {
      used_.insert(*(own_config_folder_ = model_.root / set.config_folder));
    }
    WeightFiles files{set.stem, {}};
    for (const std::string& name : set.files) {
      const Path file = absolute(folder) / name;
      files.weights.push_back(file.has_filename() ? file : file.parent_path());
    }
    for (const std::string& name : set.left_behind) {
      used_.insert(absolute(folder) / name);
      model_.left_behind.emplace(folder / name, Omission::kTrainerState);
    }
    other_stems_[folder] = set.stem;
    std::shared_ptr<const ModelConfig> config = config_of(folder);
    if (named_)
      only_companions_ = set.files.size() == 1 || !path_exists(model_.root / kConfigFileName);
    add(read_catalog(*found), files, folder, std::move(config), {.is_main = true});
    return true;
  }

  void add_named(const std::vector<std::string>& names) {
    if (!stem_of(*named_) && add_other_format("", named_->filename())) return;
    std::vector<Path> siblings;
    siblings.reserve(names.size());
    for (const std::string& name : names) siblings.push_back(model_.root / name);
    const WeightFiles files = weight_files_of(*named_, siblings);
    // One file may lie among things that have nothing to do with it. Several of one name, beside a
    // config, are a model's folder.
    const bool is_alone = std::ranges::count(names, files.stem, stem_of) <= 1;
    only_companions_ = is_alone || !ModelConfig(model_.root / kConfigFileName).exists();
    add(read_catalog(files), files, "", config_of(""), {true, is_alone && !files.index});
  }

  void add_components(const Path& folder, const std::vector<std::string>& names) {
    const auto groups = group_weight_files(weight_files(folder, names));
    if (groups.empty()) {
      // A model's small parts keep their format, but the networks of a pipeline are converted.
      const bool is_network = !has_own_weights() && std::ranges::count(names, kConfigFileName) > 0;
      if (is_network && !folder.empty()) add_other_format(folder, std::nullopt);
      if (folder.empty() && !add_other_format(folder, lone_pickle_) && lone_pickle_) {
        bad_file(model_.root / *lone_pickle_,
                 "is not safetensors, and no format for it is registered");
      }
      return;
    }
    const auto config = config_of(folder);
    std::vector<std::string> stems;
    stems.reserve(groups.size());
    for (const auto& [stem, forms] : groups) stems.push_back(stem);
    const std::optional<std::string> main = main_stem(stems, *config);
    std::ranges::stable_partition(stems, [&](const std::string& stem) { return stem == main; });
    for (const std::string& stem : stems) {
      const std::vector<WeightFiles>& forms = groups.at(stem);
      // Compared first, because a stray file is a likelier fault than the config that it defies.
      for (const WeightFiles& other : std::span(forms).subspan(1))
        leave_copy(folder, forms[0], other);
      add(read_catalog(forms[0]), forms[0], folder, config, {.is_main = stem == main});
    }
  }

  bool has_own_weights() const {
    return !model_.components.empty() && model_.components[0].folder.empty();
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
    if (is_destination && !options_.source.select.empty()) return true;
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
    std::set<std::string> stems = stems_among(names);
    if (other_stems_.contains(folder)) stems.insert(other_stems_.at(folder));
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

  /// The one file that may hold the weights of a folder in which no format has found any.
  std::string lone_pickle(const std::vector<std::string>& names) const {
    std::set<std::string> candidates;
    for (const std::string& name : names) {
      if (!is_folder(model_.root / name)) {
        if (may_hold_weights(name)) candidates.insert(name);
      } else if (omit_folder(name, list_names(model_.root / name), {}) ==
                 Omission::kTrainingCheckpoint) {
        candidates.insert(name + "/");
      }
    }
    for (const auto& [path, omission] : model_.left_behind) {
      if (omission == Omission::kTrainingCheckpoint) candidates.insert(path);
    }
    if (candidates.empty())
      bad_file(model_.root, "holds no .safetensors file, and no other weights");
    if (candidates.size() == 1 && !candidates.begin()->ends_with('/')) return *candidates.begin();
    bad_file(model_.root, "holds no model of its own; name a checkpoint in it, such as {}",
             quote_some(std::vector(candidates.begin(), candidates.end())));
  }

  const OpenOptions& options_;
  ModelFolder model_;
  std::optional<Path> named_;
  bool only_companions_ = false;
  std::set<Path> used_;
  std::optional<std::string> lone_pickle_;
  /// The format's, and that of the options.
  std::optional<Path> own_config_folder_;
  std::optional<Path> given_config_folder_;
  /// By folder, of weights that are not safetensors.
  std::map<Path, std::string> other_stems_;
};

}  // namespace

ModelFolder open_model(const Path& source, const OpenOptions& options) {
  const ListingCache cache;
  return FolderWalk(source, options).walk(/*weights_only=*/false);
}

Component open_weights(const Path& source, const SourceOptions& options) {
  const ListingCache cache;
  const OpenOptions open{options};
  ModelFolder model = FolderWalk(source, open).walk(/*weights_only=*/true);
  Component& first = model.components[0];
  if (!first.is_main) {
    bad_file(first.files[0], "is one of several sets of weights; name one instead of the folder");
  }
  return std::move(first);
}

}  // namespace restride::checkpoint
