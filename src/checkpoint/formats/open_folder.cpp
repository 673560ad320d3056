#include "checkpoint/formats/open_folder.h"

#include "checkpoint/transfer/source_files.h"

namespace restride::checkpoint {

std::vector<std::string> OpenFolder::names(const std::string& subfolder) {
  return subfolder.empty() ? names_ : list_names(inside(subfolder));
}

std::string OpenFolder::read(const std::string& file, int64_t offset, int64_t size_bytes) {
  if (offset < 0 || size_bytes < 0 || size_bytes > size(file) - offset) {
    bad_file(inside(file), "is truncated or damaged: it has {} bytes, not {} from byte {} on",
             size(file), size_bytes, offset);
  }
  return open(file)->read_text(offset, size_bytes);
}

const CatalogFile& OpenFolder::describe(const std::string& file) {
  std::unique_lock lock(mutex_);
  if (const auto found = seen_.find(file); found != seen_.end()) return found->second;
  lock.unlock();
  open(file);
  lock.lock();
  return seen_.at(file);
}

Path OpenFolder::inside(const std::string& name) const {
  const std::optional<Path> relative = path_within(name);
  if (!relative) bad_file(path_, "refers to {}, which is outside it or no file name", quote(name));
  return path_ / *relative;
}

std::shared_ptr<const File> OpenFolder::open(const std::string& name) {
  std::unique_lock lock(mutex_);
  if (const auto found = open_.find(name); found != open_.end()) return found->second;
  lock.unlock();
  auto file = std::make_shared<const File>(inside(name), File::Mode::kRead);
  const CatalogFile now{file->path(), file->size(), file->version(), file->is_remote()};
  decltype(open_) closed;
  const std::scoped_lock relock(mutex_);
  if (seen_.try_emplace(name, now).first->second.version != now.version) refuse_changed(now.path);
  if (open_.size() >= max_open_files() / 4) closed.swap(open_);
  open_.emplace(name, file);
  return file;
}

}  // namespace restride::checkpoint
