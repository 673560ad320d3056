#include "checkpoint/stores/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "checkpoint/stores/registry.h"
#include "core/arithmetic.h"

namespace restride::checkpoint {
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

struct stat status_of(const File& file) {
  struct stat status{};
  if (fstat(file.descriptor(), &status) != 0) system_failure(file.path(), "measure", errno);
  return status;
}

class FileForReading : public StoredFile {
 public:
  explicit FileForReading(const Path& path) : file_(path, File::Mode::kRead) {}

  int64_t size() const override { return file_.size(); }
  std::string version() const override { return file_.version(); }
  void read(int64_t offset, std::span<std::byte> bytes) const override {
    file_.read(offset, bytes);
  }
  bool is_remote() const override { return file_.is_remote(); }

 private:
  File file_;
};

class LocalWriter : public FileWriter {
 public:
  LocalWriter(const Path& path, unsigned permissions)
      : file_(path, File::Mode::kCreate, permissions) {}

  void write(std::span<const std::byte> bytes) override {
    file_.write(end_, bytes);
    end_ += std::ssize(bytes);
  }
  void commit() override { file_.close(); }

 private:
  File file_;
  int64_t end_ = 0;
};

}  // namespace

void system_failure(const Path& path, std::string_view action, int code) {
  throw OSError(code, fmt::format("{}: cannot {}: {}", quote(path.native()), action,
                                  std::generic_category().message(code)));
}

std::optional<Path> path_within(std::string_view name) {
  if (name.empty() || name.find('\0') != std::string_view::npos) return std::nullopt;
  Path path = Path(name).lexically_normal();
  if (path.is_absolute() || *path.begin() == "..") return std::nullopt;
  return path;
}

std::vector<Path> list_folder(const Path& folder) {
  std::vector<Path> entries;
  if (const std::shared_ptr<Store> store = store_of(folder)) {
    for (const std::string& name : stored_names(*store, folder)) entries.push_back(folder / name);
    return entries;
  }
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  if (error) system_failure(folder, "list", error.value());
  std::ranges::sort(entries);
  return entries;
}

std::vector<std::string> list_names(const Path& folder) {
  std::vector<std::string> names;
  for (const Path& entry : list_folder(folder)) names.push_back(entry.filename());
  return names;
}

bool path_exists(const Path& path) {
  if (const auto store = store_of(path)) return find_stored(*store, path).has_value();
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

bool is_folder(const Path& path) {
  if (const auto store = store_of(path)) {
    return find_stored(*store, path).value_or(FolderEntry()).is_folder;
  }
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

bool is_file(const Path& path) {
  if (store_of(path)) return path_exists(path) && !is_folder(path);
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

bool have_same_bytes(const Path& a, const Path& b) {
  const File first(a, File::Mode::kRead);
  const File second(b, File::Mode::kRead);
  const int64_t size = first.size();
  if (second.size() != size) return false;
  for (int64_t offset = 0; offset < size; offset += kMiB) {
    const int64_t count = std::min(kMiB, size - offset);
    if (first.read_text(offset, count) != second.read_text(offset, count)) return false;
  }
  return true;
}

std::unique_ptr<StoredFile> open_file(const Path& file) {
  return std::make_unique<FileForReading>(file);
}

std::unique_ptr<FileWriter> create_file(const Path& path, int64_t size_bytes, int64_t memory_bytes,
                                        unsigned permissions) {
  if (const auto store = store_of(path)) return store->create(path, size_bytes, memory_bytes);
  return std::make_unique<LocalWriter>(path, permissions);
}

void write_file(const Path& path, std::string_view text) {
  const std::unique_ptr<FileWriter> writer = create_file(path, std::ssize(text), 0);
  writer->write(std::as_bytes(std::span(text)));
  writer->commit();
}

File::File(Path path, Mode mode, unsigned permissions) : path_(std::move(path)) {
  if (const std::shared_ptr<Store> store = mode == Mode::kRead ? store_of(path_) : nullptr) {
    stored_ = store->open(path_);
    return;
  }
  fd_ = open(path_.c_str(), open_flags(mode) | O_CLOEXEC, permissions);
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

int64_t File::size() const { return stored_ ? stored_->size() : status_of(*this).st_size; }

unsigned File::permissions() const { return stored_ ? 0666 : status_of(*this).st_mode & 0777; }

std::string File::version() const {
  if (stored_) return stored_->version();
  const struct stat status = status_of(*this);
  return fmt::format("{}.{} {}", status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_size);
}

void File::read(int64_t offset, std::span<std::byte> bytes) const {
  if (stored_ && !bytes.empty()) {
    if (offset > size() - std::ssize(bytes)) {
      bad_file(path_, "is truncated: it ends before byte {}", offset + std::ssize(bytes));
    }
    return stored_->read(offset, bytes);
  }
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

}  // namespace restride::checkpoint
