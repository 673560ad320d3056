#pragma once

// Carries slabs between the host and live tensors.

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/transfer/workers.h"
#include "restride/runtime/stream.h"

namespace restride::checkpoint {

/// Waits for the work on the tensors' current streams. It replaces those on GPUs by views that any
/// thread may use on a stream of its own; the caller keeps their memory in place.
void prepare_for_threads(std::vector<Tensor>& tensors);
/// A simulated device's tensors are left to the calling thread, whose streams the checker follows.
bool needs_calling_thread(const Tensor& tensor);
bool is_on_gpu(const Tensor& tensor);

/// One thread's. For a GPU it has a stream and two pinned buffers, so that one is filled while the
/// other crosses the bus.
class DeviceBuffers {
 public:
  DeviceBuffers() = default;
  DeviceBuffers(DeviceBuffers&&) = default;
  DeviceBuffers& operator=(DeviceBuffers&&) = delete;
  ~DeviceBuffers();

  /// The view's packed elements, until the next call. They may be its own memory.
  std::span<std::byte> download(const Tensor& view);
  /// Where to put the view's packed elements before `upload`. That may be its own memory.
  std::span<std::byte> reserve(const Tensor& view);
  void upload(const Tensor& view);
  /// Calls `work` with the stream of the uploads current on the view's GPU. `finish` waits for it.
  void run_on_stream(const Tensor& view, FunctionRef<void()> work);
  /// Waits for the uploads.
  void finish();

 private:
  struct Pinned {
    std::shared_ptr<runtime::Storage> memory;
    /// Recorded after the upload that reads it.
    std::optional<Event> is_free;
  };

  Tensor on_host(const Tensor& view);
  const Stream& stream_of(const Tensor& view);

  ByteBuffer pageable_;
  std::array<Pinned, 2> pinned_;
  std::optional<Stream> stream_;
  bool has_other_work_ = false;
};

}  // namespace restride::checkpoint
