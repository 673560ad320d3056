#include "checkpoint/stores/output.h"

#include <random>
#include <set>

#include "checkpoint/stores/registry.h"
#include "checkpoint/stores/staging.h"

namespace restride::checkpoint {
namespace {

std::string read_marker(const Path& folder) {
  constexpr int64_t kLongest = 100'000'000;
  const File file(folder / kIncompleteName, File::Mode::kRead);
  return file.read_text(0, std::min(file.size(), kLongest));
}

/// A marker is its run's id and then the names of its files, with zero bytes between them.
std::vector<std::string> files_of_marker(const std::string& marker) {
  std::vector<std::string> files;
  const std::vector<std::string_view> fields = split(marker, '\0');
  for (const std::string_view field : std::span(fields).subspan(1)) {
    if (const std::optional<Path> name = path_within(field)) files.push_back(*name);
  }
  return files;
}

/// Writes in place, under a marker.
class MarkedPrefix : public OutputFolder {
 public:
  MarkedPrefix(std::shared_ptr<Store> store, Path path, bool is_shared)
      : store_(std::move(store)), path_(std::move(path)), is_shared_(is_shared) {}

  ~MarkedPrefix() override {
    try {
      if (marker_.empty() || read_marker(path_) != marker_) return;
      remove_files(marker_);
      // A rank that is out of reach may yet finish a file, which the next run must know of.
      if (!is_shared_) store_->remove(path_ / kIncompleteName);
    } catch (...) {  // NOLINT(bugprone-empty-catch): the marker stays, for the next run
    }
  }

  const Path& path() const override { return path_; }

  void announce(std::span<const std::string> files, int64_t /*size_bytes*/) override {
    if (path_exists(path_ / kIncompleteName)) remove_files(read_marker(path_));
    std::random_device random;
    std::string marker = fmt::format("{:08x}{:08x}", random(), random());
    for (const std::string& file : files) marker.append(1, '\0').append(file);
    write_file(path_ / kIncompleteName, marker);
    marker_ = std::move(marker);
  }

  void commit(FunctionRef<void()> /*last_check*/) override {
    if (read_marker(path_) != marker_) bad_file(path_, "has been taken over by another run");
    store_->remove(path_ / kIncompleteName);
    marker_.clear();
  }

 private:
  void remove_files(const std::string& marker) const {
    // Backwards, since the files that make it look whole were written last.
    const std::vector<std::string> files = files_of_marker(marker);
    for (auto file = files.rbegin(); file != files.rend(); ++file) store_->remove(path_ / *file);
  }

  std::shared_ptr<Store> store_;
  Path path_;
  bool is_shared_;
  std::string marker_;
};

void check_unused_prefix(const Path& path) {
  const ListingCache cache;
  if (!path_exists(path)) return;
  std::set<std::string> abandoned = {kIncompleteName};
  if (path_exists(path / kIncompleteName)) {
    for (const Path file : files_of_marker(read_marker(path))) abandoned.insert(*file.begin());
  }
  const auto is_abandoned = [&](const std::string& name) { return abandoned.contains(name); };
  if (!is_folder(path) || !std::ranges::all_of(list_names(path), is_abandoned)) {
    bad_file(path,
             "already exists, and an object store cannot replace a checkpoint in one step; name a "
             "new prefix, or delete this one first");
  }
}

}  // namespace

Destination Destination::check(const Path& requested, const std::vector<Path>& inputs) {
  RESTRIDE_CHECK(!requested.empty(), "the destination's name is empty");
  if (!store_of(requested)) return check_local_destination(requested, inputs);
  check_unused_prefix(requested);
  return {requested.has_filename() ? requested : requested.parent_path()};
}

std::unique_ptr<OutputFolder> begin_output(const Destination& destination, bool sync,
                                           bool is_shared) {
  if (std::shared_ptr<Store> store = store_of(destination.path)) {
    return std::make_unique<MarkedPrefix>(std::move(store), destination.path, is_shared);
  }
  return std::make_unique<StagingFolder>(destination, sync);
}

}  // namespace restride::checkpoint
