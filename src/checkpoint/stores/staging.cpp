#include "checkpoint/stores/staging.h"

#include <fcntl.h>
#include <linux/limits.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "checkpoint/stores/registry.h"

namespace restride::checkpoint {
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

/// Gives `to` the owner, mode and access lists of the folder `from`, and returns that mode. Until
/// the end, the owner may also write.
unsigned copy_permissions(const Path& from, const Path& to) {
  struct stat status{};
  if (stat(from.c_str(), &status) != 0) system_failure(from, "measure", errno);
  // Only root can give a folder away. In another group, the group's rights would go to others.
  if (chown(to.c_str(), status.st_uid, status.st_gid) != 0 &&
      chown(to.c_str(), static_cast<uid_t>(-1), status.st_gid) != 0) {
    status.st_mode &= ~S_IRWXG | (status.st_mode & S_IRWXO) << 3;
  }
  for (const char* name : {"system.posix_acl_access", "system.posix_acl_default"}) {
    std::string list(XATTR_SIZE_MAX, '\0');
    const ssize_t size = getxattr(from.c_str(), name, list.data(), list.size());
    size > 0 ? setxattr(to.c_str(), name, list.data(), size, 0) : removexattr(to.c_str(), name);
  }
  chmod(to.c_str(), (status.st_mode & ALLPERMS) | S_IRWXU);  // some file systems have no modes
  return status.st_mode & ALLPERMS;
}

void sync_tree(const Path& folder) {
  for (const Path& entry : list_folder(folder)) {
    is_folder(entry) ? sync_tree(entry) : File(entry, File::Mode::kRead).sync();
  }
  File(folder, File::Mode::kFolder).sync();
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

class FilesBesideIndex : public OutputFolder {
 public:
  FilesBesideIndex(Path index, std::vector<std::string> obsolete)
      : index_(std::move(index)),
        obsolete_(std::move(obsolete)),
        staging_({index_}, /*sync=*/true) {}

  const Path& path() const override { return staging_.path(); }
  void announce(std::span<const std::string> files, int64_t size_bytes) override {
    staging_.announce(files, size_bytes);
  }

  void commit(FunctionRef<void()> last_check) override {
    const File folder(index_.parent_path(), File::Mode::kFolder);
    const auto move_in = [&](const Path& name) {
      if (std::rename((path() / name).c_str(), (folder.path() / name).c_str()) != 0) {
        system_failure(folder.path() / name, "create", errno);
      }
    };
    sync_tree(path());
    last_check();
    for (const std::string& name : list_names(path())) {
      if (name != index_.filename()) move_in(name);
    }
    folder.sync();
    move_in(index_.filename());
    folder.sync();
    std::error_code ignored;
    for (const std::string& name : obsolete_) fs::remove(folder.path() / name, ignored);
  }

 private:
  Path index_;
  std::vector<std::string> obsolete_;
  StagingFolder staging_;
};

}  // namespace

std::unique_ptr<OutputFolder> begin_beside_index(const Path& index,
                                                 std::vector<std::string> obsolete) {
  // Absolute, since the program may change its folder meanwhile.
  return std::make_unique<FilesBesideIndex>(fs::absolute(index), std::move(obsolete));
}

Destination check_local_destination(const Path& requested, const std::vector<Path>& inputs) {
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
  if (leads_through(fs::current_path(error), path)) {
    bad_file(requested, "holds the current folder, and cannot be replaced from inside");
  }
  destination.replaces = !fs::is_directory(status) || !list_folder(path).empty();
  return destination;
}

StagingFolder::StagingFolder(Destination destination, bool sync)
    : destination_(std::move(destination)), sync_(sync) {
  const Path parent = destination_.path.parent_path();
  for (existing_ = parent; !path_exists(existing_);) existing_ = existing_.parent_path();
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
    if (is_folder(destination_.path)) mode_ = copy_permissions(destination_.path, output_);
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
  // After a failure, the folders that were made for it are still empty.
  for (Path made = root_.parent_path(); made != existing_ && rmdir(made.c_str()) == 0;) {
    made = made.parent_path();
  }
}

void StagingFolder::add_folder(const Path& relative, const Path& like) {
  const unsigned mode =
      store_of(like) ? ACCESSPERMS : File(like, File::Mode::kFolder).permissions() | S_IRWXU;
  if (mkdir((output_ / relative).c_str(), mode) != 0) system_failure(relative, "create", errno);
}

void StagingFolder::announce(std::span<const std::string> /*files*/, int64_t size_bytes) {
  std::error_code error;
  const fs::space_info space = fs::space(output_, error);
  // Some file systems report no size at all.
  const uintmax_t room = geteuid() == 0 ? space.free : space.available;
  if (!error && space.capacity > 0 && std::cmp_less(room, size_bytes)) {
    system_failure(destination_.path,
                   fmt::format("write {} bytes where {} are free", size_bytes, room), ENOSPC);
  }
}

void StagingFolder::commit(FunctionRef<void()> last_check) {
  if (sync_) sync_tree(output_);
  if (destination_.replaces) {
    last_check();
    swap_in();
  } else if (std::rename(output_.c_str(), destination_.path.c_str()) != 0) {
    // This also fails, as it should, if something has appeared there meanwhile.
    system_failure(destination_.path, "create", errno);
  }
  if (mode_) chmod(destination_.path.c_str(), *mode_);
  // The new names must be on the disk too, and before the earlier output goes.
  for (Path folder = destination_.path; sync_ && folder != existing_;) {
    folder = folder.parent_path();
    if (access(folder.c_str(), R_OK) == 0) File(folder, File::Mode::kFolder).sync();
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

}  // namespace restride::checkpoint
