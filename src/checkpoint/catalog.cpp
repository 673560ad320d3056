#include "checkpoint/catalog.h"

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

namespace restride::checkpoint {
namespace {

/// Without a limit, a few stored bytes with strides of 0 could stand for petabytes.
constexpr int64_t kMaxRepeatedBytes = int64_t{1} << 32;

/// From a view's first element to its last, unless that is over `limit` or a stride is negative.
std::optional<int64_t> span_of(const Dims& shape, const Dims& strides, int64_t limit) {
  if (strides.size() != shape.size()) return std::nullopt;
  int64_t span = 1;
  for (int d = 0; d < shape.size() && span <= limit; ++d) {
    if (shape[d] == 1) continue;
    if (strides[d] < 0 || strides[d] > (limit - span) / (shape[d] - 1)) return std::nullopt;
    span += strides[d] * (shape[d] - 1);
  }
  return span <= limit ? std::optional(span) : std::nullopt;
}

template <class Value>
void keep_under(std::map<std::string, Value>& map, const std::string& start) {
  std::map<std::string, Value> kept;
  for (auto entry = map.lower_bound(start);
       entry != map.end() && entry->first.starts_with(start);) {
    auto node = map.extract(entry++);
    node.key().erase(0, start.size());
    kept.insert(kept.end(), std::move(node));
  }
  map = std::move(kept);
}

/// Takes the first `count` characters of the joined name off its keys.
void drop_start(Keys& keys, size_t count) {
  while (count > 0 && !keys.empty()) {
    const auto* const text = std::get_if<std::string>(keys.data());
    const std::string first = text != nullptr ? *text : std::to_string(std::get<int64_t>(keys[0]));
    if (first.size() >= count) {
      keys[0] = first.substr(count);
      return;
    }
    count -= first.size() + 1;
    keys.erase(keys.begin());
  }
  // The outermost container is a dict.
  if (!keys.empty() && std::holds_alternative<int64_t>(keys[0])) {
    keys[0] = std::to_string(std::get<int64_t>(keys[0]));
  }
}

}  // namespace

void refuse_changed(const Path& file) {
  bad_file(file, "changed while it was being read; wait until its save has finished");
}

Layout StoredShard::layout() const {
  const Dims shape = plan::local_shape(*region);
  return strides != nullptr ? Layout(shape, Dims(*strides)) : Layout::contiguous(shape);
}

std::vector<const plan::Region*> CatalogTensor::regions() const {
  std::vector<const plan::Region*> all;
  all.reserve(pieces.size());
  for (const StoredShard& piece : pieces) all.push_back(piece.region);
  return all;
}

Catalog Catalog::copy() const {
  Catalog other;
  static_cast<CatalogInfo&>(other) = *this;
  other.files = files;
  other.live = live;
  other.tensors = tensors;
  other.items = items;
  other.keys = keys;
  other.left_out = left_out;
  other.unlocated_ = unlocated_;
  other.repeated_bytes_ = repeated_bytes_;
  std::unordered_map<const plan::Region*, const plan::Region*> theirs;
  for (const plan::Region& region : regions_) theirs[&region] = other.intern(region);
  for (auto& [name, tensor] : other.tensors) {
    for (StoredShard& shard : tensor.pieces) {
      shard.region = theirs.at(shard.region);
      if (shard.strides != nullptr) shard.strides = &*other.strides_.insert(*shard.strides).first;
    }
  }
  return other;
}

const std::vector<int64_t>* Catalog::intern(const Dims& shape, Dims strides) const {
  const Dims packed = Layout::contiguous(shape).strides();
  for (int d = 0; d < shape.size(); ++d) strides[d] = shape[d] == 1 ? packed[d] : strides[d];
  return strides == packed ? nullptr : &*strides_.emplace(strides.begin(), strides.end()).first;
}

bool Catalog::is_computed(const CatalogTensor& tensor) const {
  return std::ranges::all_of(tensor.pieces,
                             [&](const StoredShard& shard) { return computed(shard) != nullptr; });
}

int64_t Catalog::size_bytes() const {
  int64_t total = 0;
  for (const auto& [name, tensor] : tensors) total += tensor.size_bytes();
  return total;
}

std::vector<const std::string*> Catalog::names() const {
  std::vector<const std::string*> all;
  all.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) all.push_back(&name);
  return all;
}

std::vector<const std::string*> Catalog::distinctly_cut() const {
  std::set<std::pair<std::vector<const plan::Region*>, std::string>> seen;
  std::vector<const std::string*> some;
  for (const auto& [name, tensor] : tensors) {
    if (seen.emplace(tensor.regions(), to_string(tensor.shape)).second) some.push_back(&name);
  }
  return some;
}

StoredShard Catalog::shard_of(const StoredPiece& piece, plan::Region region, size_t file,
                              std::optional<int64_t> skipped) {
  const StoredShard shard{intern(std::move(region)), file, 0};
  if (product(plan::local_shape(*shard.region)) == 0) return shard;
  if (const auto* const known = std::get_if<Location>(&piece.location)) {
    place({&piece.name, &shard}, piece.dtype, *known, skipped);
  } else {
    unlocated_.push_back({std::get<1>(piece.location), skipped});
    shard.offset_bytes = -std::ssize(unlocated_);
  }
  return shard;
}

void Catalog::locate(std::span<const Wanted> shards, const ProgressFn& progress) const {
  std::vector<Wanted> open;
  std::unordered_set<const StoredShard*> seen;
  std::ranges::copy_if(shards, std::back_inserter(open), [&](const Wanted& wanted) {
    return wanted.shard->offset_bytes < 0 && seen.insert(wanted.shard).second;
  });
  if (open.empty()) return;
  // File by file, since only some stay open, and in a store each opening is a request.
  std::ranges::stable_sort(open, {}, [](const Wanted& wanted) { return wanted.shard->file; });
  std::mutex mutex;
  const int64_t count = std::ssize(open);
  run_slabs({&count, 1}, {.threads = is_remote() ? kNetworkThreads : 1, .progress = progress},
            [&](int64_t, size_t, int64_t i) {
              const Unlocated& own = unlocated_[-open[i].shard->offset_bytes - 1];
              const Location location = own.locate();
              const std::scoped_lock lock(mutex);
              place(open[i], tensors.at(*open[i].name).dtype, location, own.skipped);
              return 0;
            });
}

void Catalog::locate(std::span<const std::string* const> names, const ProgressFn& progress) const {
  if (unlocated_.empty()) return;
  std::vector<Wanted> shards;
  for (const std::string* name : names) {
    for (const StoredShard& shard : tensors.at(*name).pieces) shards.push_back({name, &shard});
  }
  locate(shards, progress);
}

void Catalog::place(const Wanted& wanted, DType dtype, const Location& location,
                    std::optional<int64_t> skipped) const {
  RESTRIDE_CHECK(!skipped || !location.strides, "a format gave strides to a row of elements");
  const StoredShard& shard = *wanted.shard;
  const int64_t element_bytes = itemsize(dtype);
  size_t file = shard.file;
  if (location.unpacked) {
    if (files.back().path != *location.unpacked) files.push_back({*location.unpacked, 0});
    files.back().size_bytes = File(*location.unpacked, File::Mode::kRead).size();
    file = files.size() - 1;
  }
  if (location.offset_bytes < 0 || location.size_bytes < 0 ||
      location.size_bytes > files[file].size_bytes - location.offset_bytes) {
    bad_file(path_of(shard), "is truncated: tensor {} has {} bytes from byte {}, and it has {}",
             quote(*wanted.name), location.size_bytes, location.offset_bytes,
             files[file].size_bytes);
  }
  const Dims shape = plan::local_shape(*shard.region);
  const Dims strides = location.strides.value_or(Layout::contiguous(shape).strides());
  const std::optional<int64_t> span =
      span_of(shape, strides, location.size_bytes / element_bytes - skipped.value_or(0));
  if (!span) {
    bad_file(path_of(shard), "is damaged: tensor {} of shape {} and strides {} leaves its {} bytes",
             quote(*wanted.name), to_string(shape), to_string(strides), location.size_bytes);
  }
  if (product(shape) - *span > (kMaxRepeatedBytes - repeated_bytes_) / element_bytes) {
    bad_file(path_of(shard),
             "repeats elements to fill tensor {} of shape {}; the limit is {} bytes",
             quote(*wanted.name), to_string(shape), kMaxRepeatedBytes);
  }
  repeated_bytes_ += std::max<int64_t>(product(shape) - *span, 0) * element_bytes;
  shard.strides = intern(shape, strides);
  shard.file = file;
  shard.offset_bytes = location.offset_bytes + skipped.value_or(0) * element_bytes;
}

void Catalog::select(const std::string& prefix) {
  if (prefix.empty()) return;
  const std::string start = prefix.ends_with('.') ? prefix : prefix + ".";
  const auto first = tensors.lower_bound(start);
  if (first == tensors.end() || !first->first.starts_with(start)) {
    std::set<std::string> tops;
    for (const auto& [name, tensor] : tensors) tops.insert(name.substr(0, name.find('.')));
    fail("--select {} takes no tensor; the names start with {}", quote(prefix),
         quote_some(std::vector(tops.begin(), tops.end())));
  }
  keep_under(tensors, start);
  keep_under(items, start);
  keep_under(left_out, start);
  keep_under(keys, start);
  for (auto& [name, own] : keys) drop_start(own, start.size());
}

void Catalog::erase(const std::string& name) {
  keys.erase(name);
  tensors.erase(name);
}

void Catalog::check_unchanged() const {
  for (const CatalogFile& file : files) {
    if (!file.version.empty() && File(file.path, File::Mode::kRead).version() != file.version) {
      refuse_changed(file.path);
    }
  }
}

}  // namespace restride::checkpoint
