#pragma once

// Work that leaves its caller's stream for another, and joins a caller's stream later.

#include <memory>
#include <optional>
#include <vector>

#include "runtime/device/backend.h"

namespace restride::runtime {

class Runtime;

/// It holds its tensors until `join`, as ProcessGroupNCCL does. Their memory then returns to its
/// own stream at once, where recording the other stream on it would make it wait for the host.
class AsyncWork {
 public:
  /// The work comes after what the streams of these tensors have now. They are on one device.
  explicit AsyncWork(std::vector<Tensor> tensors);
  /// Unless the stream that started it has joined it, the memory is not reused before it is done.
  ~AsyncWork();
  AsyncWork(const AsyncWork&) = delete;
  AsyncWork& operator=(const AsyncWork&) = delete;

  /// Once, on any thread: calls `work` with `stream` current. Ops on the views that it gets go on
  /// that stream, also where the tensors are a framework's.
  void enqueue(const Stream& stream, FunctionRef<void(std::span<const Tensor> views)> work);
  /// After `enqueue`: whether it is done. Work that is captured in a graph never is.
  bool query();

  /// The calling thread's stream waits for the work. The host does not. It may be called again.
  void join();

 private:
  void hold_until_done();

  std::shared_ptr<Runtime> runtime_;
  std::vector<Tensor> held_;
  /// Empty tensors with the device and frameworks of those, which say what streams to use.
  std::vector<Tensor> stand_ins_;
  const Queue* origin_ = nullptr;
  std::shared_ptr<NativeEvent> began_;
  std::optional<Stream> stream_;
  std::shared_ptr<NativeEvent> done_;
};

}  // namespace restride::runtime
