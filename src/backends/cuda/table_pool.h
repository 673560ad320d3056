#pragma once

// Uploads launch tables, and reuses their memory once their kernels have run.

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "backends/cuda/event.h"
#include "core/function_ref.h"

namespace restride::cuda {

/// One GPU's memory for the tables that are too large to be a launch's argument. It keeps what it
/// has once needed. Thread-safe, and the context is current in every call.
class TablePool {
 public:
  struct Memory {
    std::byte* on_host;
    std::byte* on_device;
  };

  struct Table {
    Memory memory{};
    int64_t size_bytes = 0;
    /// Follows the first upload outside a graph.
    std::shared_ptr<CudaEvent> uploaded{};
    bool has_arrived = false;
  };

  explicit TablePool(Gpu& gpu) : gpu_(gpu) {}

  /// The caller fills its host side.
  std::shared_ptr<Table> take(int64_t size_bytes);

  /// Calls `launch` once the table is on its way to the device, and keeps it for that launch.
  void use(const std::shared_ptr<Table>& table, Handle stream, FunctionRef<void()> launch);

 private:
  using Use = std::pair<std::shared_ptr<CudaEvent>, std::shared_ptr<Table>>;

  void add_memory(int64_t class_bytes);
  void release_finished();

  Gpu& gpu_;
  std::mutex spare_mutex_;
  std::map<int64_t, std::vector<Memory>> spare_;  // by size, a power of two
  std::mutex uses_mutex_;
  std::list<Use> uses_;
  std::list<Use> captured_uses_;
};

}  // namespace restride::cuda
