#include "checkpoint/folder/replacing.h"

#include <algorithm>

#include "checkpoint/formats/shard_metadata.h"
#include "checkpoint/stores/registry.h"

namespace restride::checkpoint {
namespace {

namespace fs = std::filesystem;

bool is_real_folder(const Path& path) {
  std::error_code ignored;
  return fs::is_directory(fs::symlink_status(path, ignored));
}

/// The manifest in a folder's own weights, or null. It speaks only of the folder that it was
/// written to, so one that has been moved further in does not count.
Json read_manifest(const Path& root, const Path& folder) {
  try {
    for (const Path& file : list_folder(root / folder)) {
      const std::optional<WeightFileName> name = parse_weight_name(file);
      if (!name || name->shard > 1 || name->part > 1) continue;
      const Metadata metadata = read_header(file).metadata;
      if (!metadata.contains(kManifestKey)) continue;
      Json manifest = parse_json(metadata.at(kManifestKey), file, kManifestKey);
      if (member(manifest, "folder") == folder.native()) return manifest;
    }
  } catch (const ValueError&) {
    return {};  // a damaged checkpoint can be replaced too
  } catch (const OSError&) {
    return {};
  }
  return {};
}

class Inventory {
 public:
  Inventory(const Path& root, const ModelFolder& source, bool replaces_dcp)
      : root_(root),
        source_(source),
        replaces_dcp_(replaces_dcp),
        manifest_(read_manifest(root, "")) {
    for (const std::string& name : list_names(root)) {
      if (manifest_.is_null() && is_real_folder(root / name)) manifest_ = read_manifest(root, name);
    }
    for (const Json& name : member(manifest_, "weights")) {
      if (name.is_string()) weights_.insert(name.get<std::string>());
    }
    for (const Component& component : source.components) {
      weights_.insert(component.name());
      if (component.is_main) weights_.insert(component.folder / kDefaultStem);
    }
    folders_.insert(source.subfolders.begin(), source.subfolders.end());
    side_files_.insert(source.side_files.begin(), source.side_files.end());
    const std::set<std::string> stems = stems_among(list_names(root));
    if (stems.size() == 1) weights_.insert(*stems.begin());
    weights_.insert(kDefaultStem);
    sort("");
  }

  std::vector<std::string> own;
  std::vector<std::string> others;

 private:
  bool is_weights(const Path& file) const {
    if (!file.has_parent_path() && is_dcp_file(file)) return replaces_dcp_;
    const std::optional<std::string> stem = stem_of(file);
    return stem && weights_.contains(file.parent_path() / *stem);
  }

  bool is_side_file(const Path& file) const {
    if (!is_file(root_ / file)) return false;
    const Json& size = member(member(manifest_, "files"), file.native());
    return as_count(size) == File(root_ / file, File::Mode::kRead).size() ||
           (side_files_.contains(file) && have_same_bytes(root_ / file, source_.origin(file)));
  }

  void sort(const Path& folder) {
    const std::vector<std::string> names = list_names(root_ / folder);
    const bool has_weights =
        std::ranges::any_of(names, [&](const auto& name) { return is_weights(folder / name); });
    for (const std::string& name : names) {
      const Path entry = folder / name;
      if (!is_real_folder(root_ / entry)) {
        const bool is_own =
            is_weights(entry) || (has_weights && is_loader_file(name)) || is_side_file(entry);
        (is_own ? own : others).push_back(entry);
      } else if (folders_.contains(entry) || member(manifest_, "files").contains(entry / "")) {
        sort(entry);
      } else {
        others.push_back(entry / "");
      }
    }
  }

  const Path& root_;
  const ModelFolder& source_;
  bool replaces_dcp_;
  Json manifest_;
  std::set<Path> weights_;
  std::set<Path> folders_;
  std::set<Path> side_files_;
};

}  // namespace

std::string make_manifest(const ModelFolder& model) {
  Json files = Json::object();
  for (const Path& folder : model.subfolders) files[(folder / "").native()] = nullptr;
  for (const Path& file : model.side_files) {
    if (file.has_parent_path() || !is_loader_file(file) || !model.components[0].folder.empty()) {
      files[file.native()] = File(model.origin(file), File::Mode::kRead).size();
    }
  }
  if (files.empty() && model.components.size() == 1) return "";
  std::set<std::string> weights;
  for (const Component& component : model.components) {
    weights.insert(component.name());
    if (component.is_main) weights.insert(component.folder / kDefaultStem);
  }
  const Json manifest = {
      {"folder", model.components[0].folder.native()}, {"weights", weights}, {"files", files}};
  return manifest.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

std::vector<std::string> files_to_replace(const Path& destination, const ModelFolder& source,
                                          bool writes_dcp) {
  if (store_of(destination) || !path_exists(destination)) return {};
  if (!is_folder(destination)) {
    if (parse_weight_name(destination)) return {destination.filename()};
    bad_file(destination,
             "is a file and no checkpoint, which --force will not delete; name a folder");
  }
  Inventory inventory(destination, source, writes_dcp);
  if (!inventory.others.empty()) {
    bad_file(destination,
             "holds more than a checkpoint, which --force will not delete: {}; move that away, or "
             "name another folder",
             quote_some(inventory.others));
  }
  return std::move(inventory.own);
}

}  // namespace restride::checkpoint
