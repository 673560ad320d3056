#pragma once

// Running on another library's streams, with results in its memory.

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "restride/runtime/tensor.h"

namespace restride::runtime {

class Runtime;
struct StreamState;

/// Another library, with streams and an allocator of its own. An op on its tensors runs on its
/// current streams, and gets the memory for results from it. Any thread may call it.
class Framework {
 public:
  /// A native handle.
  virtual uintptr_t current_stream(Device device) const = 0;
  /// Row-major, with a storage of Kind::kFramework. Throws MemoryError.
  virtual Tensor empty(const Dims& shape, DType dtype, Device device) const = 0;
  /// The same in a layout without an offset or a negative stride.
  virtual Tensor empty_strided(const Layout& layout, DType dtype, Device device) const;

 protected:
  /// Trivial, so that a framework can be a constant that outlives every thread.
  ~Framework() = default;
};

/// The first device on the same hardware, which is the only one that other libraries know.
Device hardware_device(Device device);

/// Row-major memory for a result of `op`, from the framework of `like` if it has one.
Tensor new_result(std::string_view op, const Dims& shape, DType dtype, Device device,
                  const Tensor& like);

/// The same on the device of `like`, in a layout without an offset or a negative stride.
Tensor new_strided_result(std::string_view op, const Layout& layout, DType dtype,
                          const Tensor& like);

/// The stream that ops on this device tensor alone go on.
Stream working_stream(const Tensor& tensor);

/// The same memory without a framework. The current stream waits for the framework's.
Tensor take_over(const Tensor& tensor);

/// While it lives, the current streams are those of the tensors' framework, if they have one. Where
/// other tensors take part, the op also comes in its turn on the streams that they would use.
class FrameworkStreams {
 public:
  FrameworkStreams(Runtime& runtime, std::span<const Tensor* const> tensors);
  ~FrameworkStreams();
  FrameworkStreams(const FrameworkStreams&) = delete;
  FrameworkStreams& operator=(const FrameworkStreams&) = delete;

  /// After the op's work has been enqueued.
  void join();

 private:
  struct Swap {
    int device;
    StreamState* own;
    StreamState* used;
    std::vector<StreamState*> others;
  };

  Runtime& runtime_;
  std::vector<Swap> swaps_;
};

}  // namespace restride::runtime
