#pragma once

// Where checkpoints lie. A path is a local one, or a URL whose scheme has a registered store.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "restride/core/export.h"

namespace restride {

using Path = std::filesystem::path;

namespace checkpoint {

/// A file that is open for reading. Several threads may read at once.
class StoredFile {
 public:
  virtual ~StoredFile() = default;

  virtual int64_t size() const = 0;
  /// Differs after the file has been written or replaced.
  virtual std::string version() const = 0;
  /// Fills `bytes`, or throws.
  virtual void read(int64_t offset, std::span<std::byte> bytes) const = 0;
  /// Whether each read waits for a network. Reads are then larger, and more run at once.
  virtual bool is_remote() const { return true; }
};

/// A new file, written from its start to its end. It appears at `commit`, or never.
class FileWriter {
 public:
  virtual ~FileWriter() = default;

  virtual void write(std::span<const std::byte> bytes) = 0;
  virtual void commit() = 0;
};

struct FolderEntry {
  std::string name;
  bool is_folder = false;
};

/// Any thread may call it. Failures are OSError, with ENOENT for a file that is absent.
class RESTRIDE_API Store {
 public:
  virtual ~Store() = default;

  /// Empty where there is no such folder.
  virtual std::vector<FolderEntry> list(const Path& folder) = 0;
  virtual std::unique_ptr<StoredFile> open(const Path& file) = 0;

  // A store that is only read leaves these two out.

  /// The writer should hold about `memory_bytes` at most.
  virtual std::unique_ptr<FileWriter> create(const Path& file, int64_t size_bytes,
                                             int64_t memory_bytes);
  /// It is no fault if the file is absent.
  virtual void remove(const Path& file);
};

/// Serves the paths that start with "`scheme`://", in place of any earlier store.
RESTRIDE_API void register_store(const std::string& scheme, std::shared_ptr<Store> store);

/// Of any store, or local.
RESTRIDE_API std::unique_ptr<StoredFile> open_file(const Path& file);

}  // namespace checkpoint
}  // namespace restride
