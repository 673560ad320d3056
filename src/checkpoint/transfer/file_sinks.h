#pragma once

// Writes the elements of an output's files from many threads.

#include <memory>
#include <span>

#include "checkpoint/catalog.h"

namespace restride::checkpoint {

class FileSink {
 public:
  virtual ~FileSink() = default;

  virtual void write(size_t file, int64_t offset, std::span<const std::byte> bytes) = 0;
  /// A thread has failed, so nothing may wait for it.
  virtual void abandon() {}
  virtual void close() = 0;
};

/// Gives a local file its literals and its full size, and drops the former from memory.
void create_with_literals(CatalogFile& file, const Path& folder);

/// Waits until those of the files that are local are on the disk. Only the host that wrote can.
void sync_files(const std::vector<CatalogFile>& files, std::span<const size_t> numbers,
                const ProgressFn& progress);

/// For `numbers` of the files, which are local and have been created. Writes come in any order.
std::unique_ptr<FileSink> open_local_files(const std::vector<CatalogFile>& files,
                                           std::span<const size_t> numbers, WorkBudget budget,
                                           const ProgressFn& progress);

/// For a store, which takes each file from its start to its end. A write waits until all the bytes
/// before it have come.
std::unique_ptr<FileSink> open_stored_files(const std::vector<CatalogFile>& files,
                                            std::span<const size_t> numbers, int64_t memory_bytes);

}  // namespace restride::checkpoint
