#pragma once

#include <optional>
#include <vector>

#include "checkpoint/stores/file.h"

namespace restride {

/// Where an output will go, checked. Links are resolved, so the output lands where they point.
struct Destination {
  Path path;
  /// Something other than an empty folder is there.
  bool replaces = false;

  /// Refuses to replace anything without `force`, and to replace any of `inputs` at all.
  static Destination check(const Path& requested, const std::vector<Path>& inputs, bool force);
};

/// A hidden folder beside the destination that takes its place in one step, or else disappears.
/// One that a killed process left is removed by the next run for that destination.
class StagingFolder {
 public:
  explicit StagingFolder(Destination destination);
  ~StagingFolder();
  StagingFolder(const StagingFolder&) = delete;
  StagingFolder& operator=(const StagingFolder&) = delete;

  /// Where to write.
  const Path& path() const { return output_; }
  /// Fails early if the file system lacks the room.
  void check_space(int64_t size_bytes) const;
  void commit();

 private:
  void swap_in();

  Destination destination_;
  Path root_;
  Path output_;
  std::optional<File> lock_;
};

}  // namespace restride
