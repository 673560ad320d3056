#include "checkpoint/summary.h"

#include <algorithm>

namespace restride::checkpoint {
namespace {

void append_item(std::string& list, const std::string& item, std::string_view separator) {
  list.append(list.empty() ? "" : separator).append(item);
}

std::string describe_split(const CatalogTensor& tensor) {
  std::set<const plan::Region*> distinct;
  int64_t empty = 0;
  for (const StoredShard& piece : tensor.pieces) {
    if (product(plan::local_shape(*piece.region)) > 0) {
      distinct.insert(piece.region);
    } else {
      ++empty;
    }
  }
  if (distinct.empty()) return "empty";
  std::string text;
  for (int d = 0; d < tensor.shape.size(); ++d) {
    std::set<plan::IndexSet> parts;
    size_t segments = 1;
    for (const plan::Region* region : distinct) {
      parts.insert((*region)[d]);
      segments = std::max(segments, (*region)[d].intervals().size());
    }
    if (parts.size() == 1) continue;
    append_item(text, fmt::format("dim {} / {}", d, parts.size()), ", ");
    if (segments > 1) text += fmt::format(" in {} segments", segments);
  }
  const int64_t copies = ceil_div(std::ssize(tensor.pieces) - empty, std::ssize(distinct));
  if (copies > 1) append_item(text, fmt::format("replicated x{}", copies), ", ");
  if (text.empty()) text = "whole";
  return empty > 0 ? fmt::format("{}, {} empty", text, empty) : text;
}

std::string describe_local_shapes(const CatalogTensor& tensor) {
  constexpr size_t kMostShown = 3;
  std::set<std::string> seen;
  std::string text;
  for (const StoredShard& piece : tensor.pieces) {
    const std::string shape = to_string(plan::local_shape(*piece.region));
    if (!seen.insert(shape).second) continue;
    if (seen.size() > kMostShown) return text + " ...";
    append_item(text, shape, " ");
  }
  return text;
}

}  // namespace

CheckpointSummary summarize(const Catalog& catalog, std::string component) {
  CheckpointSummary summary{std::move(component), catalog.layout, {}, {}, catalog.size_bytes()};
  for (const CatalogFile& file : catalog.files) {
    summary.files.emplace_back(file.path.filename(), file.size_bytes);
  }
  for (const auto& [name, tensor] : catalog.tensors) {
    summary.tensors.push_back({name, std::string(to_string(tensor.dtype)), to_string(tensor.shape),
                               describe_split(tensor), describe_local_shapes(tensor)});
  }
  return summary;
}

}  // namespace restride::checkpoint
