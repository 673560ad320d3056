#pragma once

// Makes an output appear whole or not at all, in any store.

#include <memory>
#include <span>
#include <vector>

#include "checkpoint/stores/file.h"
#include "core/function_ref.h"

namespace restride::checkpoint {

/// Where an output will go, checked. Links are resolved, so the output lands where they point.
struct Destination {
  Path path;
  /// Something other than an empty folder is there.
  bool replaces = false;

  /// Refuses to replace any of `inputs`, and anything at all in an object store.
  static Destination check(const Path& requested, const std::vector<Path>& inputs);
};

/// A folder that is being written. Unless it is committed, it goes with this object; one that a
/// killed process left is removed by the next run for that destination.
class OutputFolder {
 public:
  virtual ~OutputFolder() = default;

  /// Where to write. Other processes may too.
  virtual const Path& path() const = 0;
  /// No more open to others than the folder `like`.
  virtual void add_folder(const Path& /*relative*/, const Path& /*like*/) {}
  /// Before any data is written, with the names of all the files. Fails if there is no room.
  virtual void announce(std::span<const std::string> files, int64_t size_bytes) = 0;
  /// `last_check` runs just before something is replaced, and may throw.
  virtual void commit(FunctionRef<void()> last_check) = 0;
};

/// With `sync`, commit() returns only once the output is on the disk. `is_shared` says that other
/// processes write to it.
std::unique_ptr<OutputFolder> begin_output(const Destination& destination, bool sync,
                                           bool is_shared);

/// An object store cannot rename a folder. There a file of this name, with a list of the others,
/// says that the output is not whole yet.
inline constexpr const char* kIncompleteName = ".restride-incomplete";

}  // namespace restride::checkpoint
