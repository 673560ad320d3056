#pragma once

// Files and folders, with errors that name the path and the cause. Those that are only read may be
// in any store.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/check.h"
#include "core/text.h"
#include "restride/checkpoint/store.h"

namespace restride::checkpoint {

/// Throws ValueError with one line: the file, then the cause.
template <class... Args>
[[noreturn]] void bad_file(const Path& path, fmt::format_string<Args...> format, Args&&... args) {
  fail("{}: {}", quote(path.native()), fmt::format(format, std::forward<Args>(args)...));
}

/// Throws OSError for `code`, an errno.
[[noreturn]] void system_failure(const Path& path, std::string_view action, int code);

/// A name that a file gives, as a relative path, unless it is none or leads out of its folder. It
/// goes by the name alone: a link inside the folder may lead anywhere, as in the hub's cache.
std::optional<Path> path_within(std::string_view name);

/// A folder's entries, sorted.
std::vector<Path> list_folder(const Path& folder);
std::vector<std::string> list_names(const Path& folder);

/// These three follow links, and are false where the system gives no answer.
bool path_exists(const Path& path);
bool is_folder(const Path& path);
bool is_file(const Path& path);

bool have_same_bytes(const Path& a, const Path& b);

/// An open file. Reads and writes are whole or throw, and several threads may do them at once.
class File {
 public:
  enum class Mode : uint8_t {
    kRead,    // a regular file; a pipe would hang
    kUpdate,  // read and write
    kCreate,  // the same, and it must not exist yet
    kFolder,
  };

  /// A new file gets `permissions`, less the umask.
  File(Path path, Mode mode, unsigned permissions = 0666);
  File(File&& other) noexcept
      : path_(std::move(other.path_)),
        fd_(std::exchange(other.fd_, -1)),
        stored_(std::move(other.stored_)) {}
  File& operator=(File&&) = delete;
  ~File();

  const Path& path() const { return path_; }
  int descriptor() const { return fd_; }
  int64_t size() const;
  unsigned permissions() const;
  /// Changes when the file is written or replaced.
  std::string version() const;
  bool is_remote() const { return stored_ && stored_->is_remote(); }
  void read(int64_t offset, std::span<std::byte> bytes) const;
  std::string read_text(int64_t offset, int64_t size) const;
  void write(int64_t offset, std::span<const std::byte> bytes) const;
  void write(int64_t offset, std::string_view text) const {
    write(offset, std::as_bytes(std::span(text)));
  }
  void resize(int64_t size) const;
  void sync() const;
  /// Reports what a network file system holds back until then, such as a full quota.
  void close();

 private:
  Path path_;
  int fd_ = -1;
  std::unique_ptr<StoredFile> stored_;
};

/// In any store. A local file is there from the start, so it belongs in a staging folder.
std::unique_ptr<FileWriter> create_file(const Path& path, int64_t size_bytes, int64_t memory_bytes,
                                        unsigned permissions = 0666);
void write_file(const Path& path, std::string_view text);

}  // namespace restride::checkpoint
