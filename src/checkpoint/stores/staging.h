#pragma once

// An output on a file system.

#include <optional>
#include <vector>

#include "checkpoint/stores/output.h"

namespace restride::checkpoint {

Destination check_local_destination(const Path& requested, const std::vector<Path>& inputs);

/// A hidden folder beside the destination that takes its place in one step.
class StagingFolder : public OutputFolder {
 public:
  /// It takes the permissions of a folder that is there.
  StagingFolder(Destination destination, bool sync);
  ~StagingFolder() override;
  StagingFolder(const StagingFolder&) = delete;
  StagingFolder& operator=(const StagingFolder&) = delete;

  const Path& path() const override { return output_; }
  void add_folder(const Path& relative, const Path& like) override;
  void announce(std::span<const std::string> files, int64_t size_bytes) override;
  void commit(FunctionRef<void()> last_check) override;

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

/// For files that join others in a folder that exists. They move in beside `index`, the file of its
/// name replaces that in one step, and then the `obsolete` ones go. It waits for the disk.
std::unique_ptr<OutputFolder> begin_beside_index(const Path& index,
                                                 std::vector<std::string> obsolete);

}  // namespace restride::checkpoint
