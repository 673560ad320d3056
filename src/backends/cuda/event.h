#pragma once

// CUDA events, also inside a graph capture.

#include <atomic>
#include <memory>

#include "backends/cuda/gpu.h"
#include "core/system/fork.h"
#include "runtime/device/backend.h"

namespace restride::cuda {

/// The graph that `stream` is being captured into, or null. The context is current.
Handle capturing_graph(const Driver& driver, Handle stream);

/// In a stream that is being captured, an event stands for every replay of the graph, and so counts
/// as past only when the graph is destroyed.
class CudaEvent final : public runtime::NativeEvent {
 public:
  /// Records it. The context is current.
  CudaEvent(Gpu& gpu, Handle stream, bool timed);
  ~CudaEvent() override;
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  bool query() override;
  bool poll() override;
  void synchronize() override;
  double milliseconds_to(const runtime::NativeEvent& end) const override;
  uintptr_t handle() const override { return reinterpret_cast<uintptr_t>(event_); }
  bool is_captured() const override { return graph_is_gone_ != nullptr; }

  Handle native() const { return event_; }

 private:
  void refuse_if_captured() const;

  Gpu& gpu_;
  bool timed_;
  Handle event_;
  std::shared_ptr<std::atomic<bool>> graph_is_gone_;
  ForkDetector fork_;
};

}  // namespace restride::cuda
