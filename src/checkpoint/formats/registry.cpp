#include "checkpoint/formats/registry.h"

#include <algorithm>
#include <mutex>

#include "checkpoint/formats/file_names.h"
#include "checkpoint/formats/safetensors_format.h"
#include "core/system/fork_safe_mutex.h"
#include "core/system/process_wide.h"

namespace restride::checkpoint {
namespace {

struct Formats {
  ForkSafeMutex mutex;
  /// With their names, in the order in which they are asked.
  std::vector<std::pair<std::string, std::shared_ptr<const Format>>> all = {
      {kSafetensors, make_safetensors_format()}};
};

Formats& formats() {
  return process_wide([] { return Formats(); });
}

auto registered_formats() {
  const std::scoped_lock lock(formats().mutex);
  return formats().all;
}

}  // namespace

void register_format(std::shared_ptr<const Format> format) {
  RESTRIDE_CHECK(format != nullptr && format->name() != kSafetensors,
                 "register_format: the format is null, or has the name of the built-in one");
  const std::string name = format->name();
  const auto earlier = registered_formats();  // so that none is destroyed under the lock
  const std::scoped_lock lock(formats().mutex);
  std::erase_if(formats().all, [&](const auto& entry) { return entry.first == name; });
  formats().all.emplace(formats().all.begin() + 1, name, std::move(format));
}

std::vector<Path> FoundWeights::paths() const {
  std::vector<Path> all;
  for (const std::string& name : files) {
    const Path file = folder->path() / name;
    all.push_back(file.has_filename() ? file : file.parent_path());
  }
  if (index) all.push_back(folder->path() / *index);
  return all;
}

std::vector<FoundWeights> find_weights(const Path& folder, std::vector<std::string> names,
                                       const WeightSearch& search) {
  const auto open = std::make_shared<OpenFolder>(folder, std::move(names));
  auto all = registered_formats();
  if (search.named && !stem_of(*search.named)) std::ranges::rotate(all, all.begin() + 1);
  std::vector<FoundWeights> found;
  for (const auto& [name, format] : all) {
    if (search.only_format && name != *search.only_format) continue;
    for (WeightSet& set : format->find(open, search.named)) {
      if (!set.files.empty()) found.push_back({std::move(set), name, open});
    }
    if (!found.empty()) break;
  }
  return found;
}

std::unique_ptr<ChunkWriter> writer_of(const std::string& format) {
  const std::string wanted = to_lower(trim(format));
  if (wanted == kSafetensors || wanted == kVllm) return nullptr;
  std::vector<std::string> known = {kSafetensors, kVllm};
  for (const auto& [name, other] : registered_formats()) {
    std::unique_ptr<ChunkWriter> writer = other->writer();
    if (writer && name == wanted) return writer;
    if (writer) known.push_back(name);
  }
  fail("--format {} is not one that restride writes; those are {}", quote(format),
       quote_some(known));
}

}  // namespace restride::checkpoint
