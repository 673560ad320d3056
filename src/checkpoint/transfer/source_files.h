#pragma once

// Reads strided views of a catalog's files.

#include <deque>
#include <mutex>

#include "checkpoint/catalog.h"

namespace restride::checkpoint {

/// How many files a job keeps open, so that any number of ranks fits in the process's limit.
size_t max_open_files();

/// Thread-safe. A file is opened when it is first read, so make this after locating.
class SourceFiles {
 public:
  explicit SourceFiles(const Catalog& catalog)
      : files_(catalog.files), open_(std::min(files_.size(), max_open_files())) {}

  void read(size_t file, int64_t offset, std::span<std::byte> bytes) const;

  /// Reads a view of a shard's elements into the start of `bytes`, packed in the order in which
  /// they are stored, and returns their layout there. Short gaps are read too, through `window`.
  Layout read(const StoredShard& shard, const Layout& view, int64_t element_bytes,
              std::span<std::byte> bytes, ByteBuffer& window) const;

 private:
  struct OpenFile {
    std::mutex mutex;
    std::optional<File> file;
  };

  File open(size_t file) const;

  const std::vector<CatalogFile>& files_;
  mutable std::deque<OpenFile> open_;
};

}  // namespace restride::checkpoint
