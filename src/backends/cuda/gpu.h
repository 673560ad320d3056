#pragma once

// A GPU's context, and making it current.

#include <array>
#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "backends/cuda/driver.h"

namespace restride::cuda {

/// A physical device. It uses the primary context, as PyTorch, CuPy and JAX do, and starts it only
/// when needed. Thread-safe.
class Gpu {
 public:
  Gpu(const Driver& driver, int ordinal);

  const Driver& driver() const { return driver_; }
  int ordinal() const { return ordinal_; }
  const std::string& name() const { return name_; }
  /// 90 for 9.0.
  int capability() const { return capability_; }
  bool is_supported() const { return capability_ >= 80; }

  Handle context();
  /// Null unless some library has started it.
  Handle context_if_active() const;
  bool has_started() const { return context_.load() != nullptr; }

  /// Whether another GPU that has peer access to this one can read and write these bytes of it.
  bool is_open_to(int peer, const std::byte* data, int64_t size_bytes);

  /// Events are reused, because each op across streams needs several. The context is current.
  Handle take_event(bool timed);
  void give_back_event(Handle event, bool timed);

 private:
  const Driver& driver_;
  int ordinal_;
  std::string name_;
  int capability_ = 0;
  std::atomic<Handle> context_{nullptr};
  std::mutex events_mutex_;
  std::array<std::vector<Handle>, 2> events_;
};

/// Around calls to the driver. It restores the thread's context, which is also PyTorch's current
/// device, and lets housekeeping such as allocation go on while some stream is being captured.
class OnGpu {
 public:
  explicit OnGpu(Gpu& gpu);
  ~OnGpu();
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;

 private:
  const Driver& driver_;
  Handle own_;
  Handle previous_ = nullptr;
  int capture_mode_ = kRelaxedCapture;
};

}  // namespace restride::cuda
