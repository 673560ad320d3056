#include "checkpoint/report.h"

#include "checkpoint/folder/model_folder.h"
#include "checkpoint/models/tensor_name.h"

namespace restride::checkpoint {
namespace {

constexpr size_t kMostNames = 24;

}  // namespace

void note_names(Notes& notes, const std::string& what, std::string_view noun,
                std::span<const std::string> names) {
  if (names.empty()) return;
  std::set<std::string> patterns;
  for (const std::string& name : names) patterns.insert(without_numbers(name));
  notes.push_back(
      fmt::format("{}: {} {}{}, {}", what, names.size(), noun, names.size() > 1 ? "s" : "",
                  quote_some(std::vector(patterns.begin(), patterns.end()), kMostNames)));
}

void note_tensors(Notes& notes, const std::string& what, std::span<const std::string> names) {
  note_names(notes, what, "tensor", names);
}

void note_left_out(Notes& notes, const ModelFolder& model, bool drops_items) {
  std::map<std::string, std::vector<std::string>> by_reason;
  for (const Component& component : model.components) {
    for (const auto& [name, reason] : component.catalog.left_out) by_reason[reason].push_back(name);
    for (const auto& [name, item] : component.catalog.items) {
      if (drops_items) by_reason["not tensors"].push_back(name);
    }
  }
  for (const auto& [reason, names] : by_reason) {
    note_names(notes, fmt::format("left out ({})", escape(reason)), "value", names);
  }
}

void note_inferred_shapes(Notes& notes, const ModelFolder& model) {
  for (const Component& component : model.components) {
    if (!component.catalog.has_inferred_shapes) continue;
    notes.push_back(
        fmt::format("shapes were inferred{}, because DCP records none; {}",
                    model.components.size() > 1 ? " for " + quote(component.name()) : "",
                    component.shown_whole_by
                        ? quote(component.shown_whole_by->filename().native()) + " confirms them"
                        : "a lost shard would not show, so check that the last one is there"));
  }
}

void note_files(Notes& notes, const ModelFolder& model) {
  if (model.declines_config) {
    notes.emplace_back("the source has a config.json of its own, which --config does not replace");
  }
  const std::vector<std::string> copied(model.side_files.begin(), model.side_files.end());
  if (!copied.empty()) notes.push_back("copied: " + quote_some(copied, kMostNames));
  std::map<Omission, std::vector<std::string>> groups;
  for (const auto& [path, omission] : model.left_behind) groups[omission].push_back(path);
  for (const auto& [omission, paths] : groups) {
    notes.push_back(
        fmt::format("left behind ({}): {}", to_string(omission), quote_some(paths, kMostNames)));
  }
}

}  // namespace restride::checkpoint
