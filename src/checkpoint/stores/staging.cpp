#include "checkpoint/stores/staging.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>

namespace restride {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kUniqueSuffix = "XXXXXX";
/// Inside the staging folder: an earlier output, moved aside where the two cannot be swapped.
constexpr const char* kPrevious = "previous";

Path resolved(const Path& path) {
  std::error_code error;
  Path result = fs::absolute(path, error);
  if (!error) result = fs::weakly_canonical(result, error);
  if (error) system_failure(path, "resolve", error.value());
  return result.has_filename() ? result : result.parent_path();
}

/// Whether replacing `destination` would take away `input`, or a link on the way to it.
bool leads_through(const Path& input, const Path& destination, int links_left = 40) {
  std::error_code error;
  const Path absolute = fs::absolute(input, error);
  Path walked;
  for (auto step = absolute.begin(); step != absolute.end(); ++step) {
    const Path next = walked / *step;
    if (fs::equivalent(next, destination, error)) return true;
    if (links_left > 0 && fs::is_symlink(next, error) &&
        leads_through(walked / fs::read_symlink(next, error), destination, links_left - 1)) {
      return true;
    }
    walked = next;
  }
  return false;
}

void check_replaceable(const Path& requested, const Path& folder,
                       const std::vector<Path>& entries) {
  std::error_code error;
  const bool has_weights =
      std::ranges::any_of(entries, [](const Path& p) { return p.extension() == ".safetensors"; });
  const bool has_folders = std::ranges::any_of(
      entries, [&](const Path& p) { return fs::is_directory(fs::symlink_status(p, error)); });
  if (has_folders && !has_weights) {
    bad_file(requested, "holds other folders and no checkpoint; --force will not delete it");
  }
  if (leads_through(fs::current_path(error), folder)) {
    bad_file(requested, "holds the current folder, and cannot be replaced from inside");
  }
}

bool is_mount_point(const Path& path) {
  struct stat self{};
  struct stat parent{};
  return stat(path.c_str(), &self) == 0 && S_ISDIR(self.st_mode) &&
         stat(path.parent_path().c_str(), &parent) == 0 && self.st_dev != parent.st_dev;
}

std::string staging_prefix(const Path& destination) {
  // Cut, so that the name stays within the file system's limit.
  return fmt::format(".{}.restride-", destination.filename().native().substr(0, 200));
}

/// Removes the staging folders that no living process has locked.
void remove_abandoned(const Path& destination) {
  const std::string prefix = staging_prefix(destination);
  for (const Path& entry : list_folder(destination.parent_path())) {
    const std::string name = entry.filename();
    std::error_code error;
    if (!name.starts_with(prefix) || name.size() != prefix.size() + kUniqueSuffix.size()) continue;
    const int lock = open((entry / "lock").c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    if (lock < 0) continue;
    if (flock(lock, LOCK_EX | LOCK_NB) == 0) {
      if (!fs::exists(destination, error)) fs::rename(entry / kPrevious, destination, error);
      fs::remove_all(entry, error);
    }
    close(lock);
  }
}

}  // namespace

Destination Destination::check(const Path& requested, const std::vector<Path>& inputs, bool force) {
  RESTRIDE_CHECK(!requested.empty(), "the destination's name is empty");
  Destination destination{resolved(requested)};
  const Path& path = destination.path;
  std::error_code error;
  const fs::file_status status = fs::symlink_status(path, error);
  if (!fs::exists(status)) return destination;
  for (const Path& input : inputs) {
    if (leads_through(input, path)) {
      bad_file(requested, "is or holds the source {}, which is never overwritten",
               quote(input.native()));
    }
  }
  if (!fs::is_directory(status) && !fs::is_regular_file(status)) {
    bad_file(requested, "is neither a folder nor a file, or is a link to nothing");
  }
  if (is_mount_point(path)) {
    bad_file(requested,
             "is a mount point, which cannot be replaced in one step; name a folder inside it");
  }
  const std::vector<Path> entries =
      fs::is_directory(status) ? list_folder(path) : std::vector<Path>();
  destination.replaces = !fs::is_directory(status) || !entries.empty();
  if (destination.replaces && !force)
    bad_file(requested, "already exists; add --force to replace it");
  if (fs::is_directory(status)) check_replaceable(requested, path, entries);
  return destination;
}

StagingFolder::StagingFolder(Destination destination) : destination_(std::move(destination)) {
  const Path parent = destination_.path.parent_path();
  std::error_code error;
  fs::create_directories(parent, error);
  if (error) system_failure(parent, "create", error.value());
  remove_abandoned(destination_.path);

  std::string name = parent / (staging_prefix(destination_.path) + std::string(kUniqueSuffix));
  if (mkdtemp(name.data()) == nullptr) system_failure(parent, "write in", errno);
  root_ = name;
  // A folder of its own, because mkdtemp's ignores the umask.
  output_ = root_ / "output";
  try {
    // Locked before it has its name, so that no other run can take this one for abandoned.
    lock_.emplace(root_ / "unlocked", File::Mode::kCreate);
    if (flock(lock_->descriptor(), LOCK_EX | LOCK_NB) == 0)
      fs::rename(lock_->path(), root_ / "lock", error);
    if (mkdir(output_.c_str(), 0777) != 0) system_failure(parent, "write in", errno);
  } catch (...) {
    fs::remove_all(root_, error);
    throw;
  }
}

StagingFolder::~StagingFolder() {
  std::error_code ignored;
  // The data goes first: while the lock is there, a later run can finish the job.
  if (!fs::exists(destination_.path, ignored))
    fs::rename(root_ / kPrevious, destination_.path, ignored);
  fs::remove_all(output_, ignored);
  lock_.reset();
  fs::remove_all(root_, ignored);
}

void StagingFolder::check_space(int64_t size_bytes) const {
  std::error_code error;
  const fs::space_info space = fs::space(output_, error);
  // Some file systems report no size at all.
  const uintmax_t room = geteuid() == 0 ? space.free : space.available;
  if (!error && space.capacity > 0 && std::cmp_less(room, size_bytes)) {
    system_failure(destination_.path,
                   fmt::format("write {} bytes where {} are free", size_bytes, room), ENOSPC);
  }
}

void StagingFolder::commit() {
  if (destination_.replaces) {
    // The earlier output is about to go, so the new one must first be safe from a power cut.
    for (const Path& entry : list_folder(output_)) File(entry, File::Mode::kUpdate).sync();
    File(output_, File::Mode::kFolder).sync();
    swap_in();
  } else if (std::rename(output_.c_str(), destination_.path.c_str()) != 0) {
    // This also fails, as it should, if something has appeared there meanwhile.
    system_failure(destination_.path, "create", errno);
  }
}

void StagingFolder::swap_in() {
  const char* destination = destination_.path.c_str();
  if (renameat2(AT_FDCWD, output_.c_str(), AT_FDCWD, destination, RENAME_EXCHANGE) == 0) return;
  // NFS cannot exchange. Between these two renames the earlier output is in the staging folder,
  // from where the destructor or the next run puts it back.
  const bool unsupported = errno == EINVAL || errno == ENOSYS || errno == EOPNOTSUPP;
  if (!unsupported || std::rename(destination, (root_ / kPrevious).c_str()) != 0 ||
      std::rename(output_.c_str(), destination) != 0) {
    system_failure(destination_.path, "replace", errno);
  }
}

}  // namespace restride
