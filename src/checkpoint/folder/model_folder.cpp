#include "checkpoint/folder/model_folder.h"

#include <algorithm>

#include "checkpoint/folder/borrowing.h"
#include "checkpoint/formats/catalog_builder.h"
#include "checkpoint/formats/safetensors_format.h"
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

  /// It passes over the files that are taken, and the safetensors that are copies.
  std::vector<FoundWeights> find_in(const Path& folder, std::vector<std::string> names,
                                    const WeightSearch& search) const {
    const std::set<std::string> stems = stems_among(names);
    std::erase_if(names, [&](const std::string& name) {
      const Path path = absolute(folder) / name;
      return used_.contains(path) || (stem_of(name) && (omit_file(name, stems) || is_folder(path)));
    });
    return find_weights(absolute(folder), std::move(names), search);
  }

  std::shared_ptr<const ModelConfig> config_of(const Path& folder) const {
    Path path = absolute(folder) / kConfigFileName;
    for (const std::optional<Path>& other : {own_config_folder_, given_config_folder_}) {
      if (other && folder.empty() && !path_exists(path)) path = *other / kConfigFileName;
    }
    return std::make_shared<const ModelConfig>(path);
  }

  /// Notes what a format says of the files around its own.
  void note_neighbours(const FoundWeights& weights, const Path& folder) {
    if (folder.empty() && !weights.config_folder.empty()) {
      used_.insert(*(own_config_folder_ = model_.root / weights.config_folder));
    }
    for (const std::string& name : weights.left_behind) {
      used_.insert(absolute(folder) / name);
      model_.left_behind.emplace(folder / name, Omission::kTrainerState);
    }
    found_stems_[folder].insert(weights.stem);
  }

  void add(const FoundWeights& weights, const Path& folder,
           std::shared_ptr<const ModelConfig> config, ComponentOptions options) {
    options.assume_complete = options_.source.assume_complete;
    if (model_.components.empty()) options.select = options_.source.select;
    Component component = open_component(weights, folder, std::move(config), options);
    used_.insert(component.files.begin(), component.files.end());
    for (const char* name : {"common.pt", "metadata.json"}) {
      if (!component.is_from_megatron || !path_exists(absolute(folder) / name)) continue;
      used_.insert(absolute(folder) / name);
      model_.left_behind.emplace(folder / name, Omission::kTrainerState);
    }
    model_.components.push_back(std::move(component));
  }

  void add_named(const std::vector<std::string>& names) {
    const FoundWeights weights =
        std::move(find_weights(model_.root, names, {.named = named_->filename()}).at(0));
    note_neighbours(weights, "");
    // One file may lie among things that have nothing to do with it. Several of one name, beside a
    // config, are a model's folder.
    const bool is_safetensors = weights.format == kSafetensors;
    const bool is_alone = is_safetensors ? std::ranges::count(names, weights.stem, stem_of) <= 1
                                         : weights.files.size() == 1;
    only_companions_ = is_alone || !ModelConfig(model_.root / kConfigFileName).exists();
    // The stem of safetensors is only their file's name. Another format has chosen its own.
    add(weights, "", config_of(""), {true, is_safetensors && is_alone && !weights.index});
  }

  void add_components(const Path& folder, const std::vector<std::string>& names) {
    WeightSearch search{.named = folder.empty() ? lone_pickle_ : std::nullopt};
    // A model's small parts keep their format, but the networks of a pipeline are converted.
    const bool is_network = !has_own_weights() && std::ranges::count(names, kConfigFileName) > 0;
    if (!folder.empty() && !is_network) search.only_format = kSafetensors;
    std::vector<std::string> stems;
    std::map<std::string, std::vector<FoundWeights>> by_stem;
    for (FoundWeights& weights : find_in(folder, names, search)) {
      if (search.named && weights.format == kSafetensors) {
        bad_file(weights.entry(), "is not safetensors, and no format for it is registered");
      }
      note_neighbours(weights, folder);
      if (!by_stem.contains(weights.stem)) stems.push_back(weights.stem);
      by_stem[weights.stem].push_back(std::move(weights));
    }
    if (stems.empty()) return;
    const auto config = config_of(folder);
    const std::optional<std::string> main = main_stem(stems, *config);
    std::ranges::stable_partition(stems, [&](const std::string& stem) { return stem == main; });
    for (const std::string& stem : stems) {
      const std::vector<FoundWeights>& forms = by_stem.at(stem);
      // Compared first, because a stray file is a likelier fault than the config that it defies.
      for (const FoundWeights& other : std::span(forms).subspan(1))
        leave_copy(folder, forms[0], other);
      add(forms[0], folder, config, {.is_main = stem == main});
    }
  }

  bool has_own_weights() const {
    return !model_.components.empty() && model_.components[0].folder.empty();
  }

  bool differ(const Catalog& a, const Catalog& b) const {
    return find_difference(a, b, options_.budget, options_.progress).has_value();
  }

  /// Loaders disagree on which form wins, so two that differ are ambiguous.
  void leave_copy(const Path& folder, const FoundWeights& taken, const FoundWeights& other) {
    if (differ(read_catalog(taken), read_catalog(other))) {
      bad_file(taken.entry(),
               "and {} beside it hold different weights, so the folder is ambiguous; {}",
               quote(other.entry().filename().native()),
               folder.empty() && !other.are_shards ? "name either of them as the source"
                                                   : "move one of them away");
    }
    for (const Path& file : other.paths()) {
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
    const std::vector<FoundWeights> found = find_in(folder, names, {.only_format = kSafetensors});
    const auto weights = std::ranges::find(found, kDefaultStem, &FoundWeights::stem);
    if (weights == found.end()) return false;
    const Catalog nested = read_catalog(*weights);
    if (is_destination && !options_.source.select.empty()) return true;
    if (is_destination && options_.renames) {
      return nested.layout == kVllmWorkers ||
             std::ranges::any_of(nested.tensors, [&](const auto& entry) {
               return top.catalog.tensors.contains(entry.first);
             });
    }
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
    stems.merge(found_stems_[folder]);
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
  /// By folder, of the weights in any format.
  std::map<Path, std::set<std::string>> found_stems_;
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
