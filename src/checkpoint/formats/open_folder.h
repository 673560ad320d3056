#pragma once

// A checkpoint's folder, as formats see it.

#include <map>
#include <mutex>

#include "checkpoint/catalog.h"

namespace restride::checkpoint {

/// Remembers each file's version from its first use, and refuses a file that has changed since.
class OpenFolder : public Folder {
 public:
  /// `names` are those that it shows of its own.
  OpenFolder(Path path, std::vector<std::string> names)
      : path_(std::move(path)), names_(std::move(names)) {}

  const Path& path() const override { return path_; }
  std::vector<std::string> names(const std::string& subfolder) override;
  int64_t size(const std::string& file) override { return describe(file).size_bytes; }
  std::string read(const std::string& file, int64_t offset, int64_t size_bytes) override;

  const CatalogFile& describe(const std::string& file);

 private:
  Path inside(const std::string& name) const;
  std::shared_ptr<const File> open(const std::string& name);

  Path path_;
  std::vector<std::string> names_;
  /// Never held over a call to the store, which may wait for Python.
  std::mutex mutex_;
  std::map<std::string, CatalogFile> seen_;
  std::map<std::string, std::shared_ptr<const File>> open_;
};

}  // namespace restride::checkpoint
