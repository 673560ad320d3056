#pragma once

// Writes the live state of a group of processes as one checkpoint in DCP's format.

#include "checkpoint/coordinator.h"
#include "checkpoint/formats/chunked.h"
#include "checkpoint/live/live_state.h"
#include "checkpoint/stores/output.h"

namespace restride::checkpoint {

/// Every rank of the group makes one, and calls `write`. The checkpoint appears whole or not at
/// all. In a folder that exists it replaces an earlier one, and leaves other files alone.
class Save {
 public:
  /// The ranks agree who writes what. If `collect` throws on one, this does on all.
  Save(FunctionRef<LiveState()> collect, Path path, std::optional<Group> group);

  /// Copies what this rank will write to the host, after which the state may change. The process
  /// keeps that memory for the next save. `write` reports any failure.
  void stage();
  /// On any thread.
  void write(const ProgressFn& progress);

 private:
  /// These three are rank 0's.
  std::vector<std::string> divide(const std::vector<std::string>& described);
  /// Returns the number that new files start from.
  int64_t open_output();
  void commit();

  void take_share(const std::string& message);

  Path path_;
  Coordinator ranks_;
  std::unique_ptr<ChunkWriter> writer_;
  Catalog source_;
  Catalog target_;
  std::exception_ptr staging_failure_;

  std::unique_ptr<OutputFolder> output_;
  std::vector<IndexEntry> index_;
};

}  // namespace restride::checkpoint
