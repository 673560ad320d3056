#pragma once

// Makes an output appear whole or not at all.

#include <optional>
#include <vector>

#include "checkpoint/stores/file.h"
#include "core/function_ref.h"

namespace restride::checkpoint {

/// Where an output will go, checked. Links are resolved, so the output lands where they point.
struct Destination {
  Path path;
  /// Something other than an empty folder is there.
  bool replaces = false;

  /// Refuses to replace any of `inputs`.
  static Destination check(const Path& requested, const std::vector<Path>& inputs);
};

/// A hidden folder beside the destination that takes its place in one step, or else disappears.
/// One that a killed process left is removed by the next run for that destination.
class StagingFolder {
 public:
  /// It takes the permissions of a folder that is there. With `sync`, commit() returns only once
  /// the output is on the disk.
  StagingFolder(Destination destination, bool sync);
  ~StagingFolder();
  StagingFolder(const StagingFolder&) = delete;
  StagingFolder& operator=(const StagingFolder&) = delete;

  /// Where to write.
  const Path& path() const { return output_; }
  /// No more open to others than the folder `like`.
  void add_folder(const Path& relative, const Path& like) const;
  /// Fails early if the file system lacks the room.
  void check_space(int64_t size_bytes) const;
  /// `last_check` runs just before something is replaced, and may throw.
  void commit(FunctionRef<void()> last_check);

 private:
  void swap_in();

  Destination destination_;
  bool sync_;
  /// The innermost folder above the destination that was there before this run.
  Path existing_;
  std::optional<unsigned> mode_;
  Path root_;
  Path output_;
  std::optional<File> lock_;
};

}  // namespace restride::checkpoint
