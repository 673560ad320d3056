#pragma once

// Sorts the tasks that a carrier takes into chunks.

#include "checkpoint/sync/catalogs.h"
#include "checkpoint/sync/receiving/source.h"

namespace restride::checkpoint::weight_sync {

/// One task, or the codes and the scales of a box, which are made in one pass over it.
struct Bundle {
  /// A task that reads the box as it is, into `bytes` from that offset on.
  Task unconverted(const Tensor& bytes, int64_t offset_bytes) const;
  /// The bytes that this takes there.
  int64_t unconverted_room() const;

  std::vector<Task> tasks;
  /// The receiver could read the box out of the sender's memory, and convert it itself.
  bool is_readable = false;
};

std::vector<Bundle> cut_into_bundles(std::span<const Task* const> tasks, int64_t most_task_bytes);

/// In a slot.
inline int64_t room_for(const Task& task) {
  return room_for(task.to.shape(), task.dtype_in_transit());
}
int64_t room_for(std::span<const Bundle> bundles);

/// A chunk is from one device, and for one. Readable bundles come last.
std::vector<std::vector<Bundle>> cut_into_chunks(std::span<const Task* const> tasks,
                                                 const Source& source, const SenderCatalog& sender);

}  // namespace restride::checkpoint::weight_sync
