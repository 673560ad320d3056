#pragma once

// Checks that pinned memory does not change under an upload.

#include <list>
#include <memory>
#include <vector>

#include "backends/sim/check/access_log.h"
#include "core/function_ref.h"

namespace restride::sim {

/// Catches a host write that restride does not see, such as one through a NumPy view, to pinned
/// memory that a stream reads: the bytes must be the same when the host learns that the read is
/// over. It follows the first MiB of each of the latest 256 reads.
class UploadWatch {
 public:
  using Storages = std::vector<std::shared_ptr<runtime::Storage>>;

  /// No write to the box is in flight.
  void begin(int stream, const Record& read);
  /// Ends the watches that a declared write makes meaningless.
  void cancel_under(const Access& write);
  /// Ends those that `is_over`, and passes on those that changed. The memory that it looked at goes
  /// into `borrowed`, which the caller releases once it holds no lock.
  void end(FunctionRef<bool(int stream, const Record&)> is_over,
           FunctionRef<void(int stream, const Record&)> changed, Storages& borrowed);

 private:
  struct Watch {
    int stream = 0;
    Record read;
    uint64_t digest = 0;
  };

  std::list<Watch> watches_;
};

}  // namespace restride::sim
