#pragma once

// Reads and writes byte ranges of a checkpoint's files.

#include <atomic>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/catalog.h"
#include "checkpoint/workers.h"

namespace restride::checkpoint {

/// A catalog's files, for reading or writing from many threads. Only the first few hundred stay
/// open, so that any number of ranks fits in the process's limit.
class DataFiles {
 public:
  DataFiles(const std::vector<CatalogFile>& files, File::Mode mode);
  ~DataFiles();
  DataFiles(const DataFiles&) = delete;
  DataFiles& operator=(const DataFiles&) = delete;

  void read(size_t file, int64_t offset, std::span<std::byte> bytes) const;
  /// The file already has its full size.
  void write(size_t file, int64_t offset, std::span<const std::byte> bytes);
  /// On tmpfs, backs the empty files with huge pages where the kernel can. Adding small pages to
  /// one file does not scale beyond a few threads.
  void use_huge_pages(WorkBudget budget, const ProgressFn& progress);
  void close();

 private:
  struct OpenFile {
    explicit OpenFile(File opened) : file(std::move(opened)) {}

    File file;
    std::atomic<bool> busy{false};
    std::span<std::byte> mapping;  // only on tmpfs
  };

  const std::vector<CatalogFile>& files_;
  std::deque<OpenFile> open_;
};

}  // namespace restride::checkpoint
