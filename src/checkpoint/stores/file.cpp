#include "checkpoint/stores/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace restride {
namespace {

int open_flags(File::Mode mode) {
  switch (mode) {
    case File::Mode::kRead:
      return O_RDONLY | O_NONBLOCK;
    case File::Mode::kUpdate:
      return O_RDWR;
    case File::Mode::kCreate:
      return O_RDWR | O_CREAT | O_EXCL;
    default:
      return O_RDONLY | O_DIRECTORY;
  }
}

}  // namespace

void system_failure(const Path& path, std::string_view action, int code) {
  throw OSError(code, fmt::format("{}: cannot {}: {}", quote(path.native()), action,
                                  std::generic_category().message(code)));
}

std::vector<Path> list_folder(const Path& folder) {
  std::vector<Path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  if (error) system_failure(folder, "list", error.value());
  std::ranges::sort(entries);
  return entries;
}

File::File(Path path, Mode mode)
    : path_(std::move(path)), fd_(open(path_.c_str(), open_flags(mode) | O_CLOEXEC, 0666)) {
  if (fd_ < 0) system_failure(path_, mode == Mode::kCreate ? "create" : "open", errno);
  struct stat status{};
  if (mode == Mode::kRead && (fstat(fd_, &status) != 0 || !S_ISREG(status.st_mode))) {
    ::close(fd_);
    bad_file(path_, "is not a regular file");
  }
}

File::~File() {
  if (fd_ >= 0) ::close(fd_);
}

int64_t File::size() const {
  struct stat status{};
  if (fstat(fd_, &status) != 0) system_failure(path_, "measure", errno);
  return status.st_size;
}

void File::read(int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(fd_, bytes.data(), bytes.size(), offset);
    if (count == 0) bad_file(path_, "is truncated: it ends before byte {}", offset);
    if (count < 0 && errno != EINTR) system_failure(path_, "read", errno);
    if (count < 0) continue;
    bytes = bytes.subspan(count);
    offset += count;
  }
}

std::string File::read_text(int64_t offset, int64_t size) const {
  std::string text(size, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void File::write(int64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(fd_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) system_failure(path_, "write", count == 0 ? ENOSPC : errno);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void File::resize(int64_t size) const {
  if (ftruncate(fd_, size) != 0) system_failure(path_, "write", errno);
}

void File::sync() const {
  // EINVAL: this file system has nothing to flush.
  if (fsync(fd_) != 0 && errno != EINVAL) system_failure(path_, "write", errno);
}

void File::close() {
  if (::close(std::exchange(fd_, -1)) != 0 && errno != EINTR) system_failure(path_, "write", errno);
}

}  // namespace restride
