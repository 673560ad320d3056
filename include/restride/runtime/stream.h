#pragma once

// Streams and events of every backend. Ops enqueue their work on the current stream of their
// tensors' device, which each thread has for itself. Copies of these objects name the same thing.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "restride/runtime/tensor.h"
#include "restride/runtime/where.h"

namespace restride::runtime {
struct StreamState;
}  // namespace restride::runtime

namespace restride {

class Event;

/// Gets CPU views of the tensors that were declared, and may not use a device.
using StreamFunction =
    std::function<void(std::span<const Tensor> reads, std::span<const Tensor> writes)>;

struct LaunchOptions {
  std::vector<Tensor> reads{};
  std::vector<Tensor> writes{};
  std::string name = "launch";
};

/// Runs its work in order. Different streams are unordered until one waits for the other.
class RESTRIDE_API Stream {
 public:
  /// Lower priorities are more urgent, and are clamped to [-1, 1]. Streams come from a pool of 32
  /// per device and priority, so the 33rd is the first again.
  explicit Stream(std::optional<Device> device = std::nullopt, int priority = 0);
  explicit Stream(std::shared_ptr<runtime::StreamState> state) : state_(std::move(state)) {}

  Device device() const;
  int priority() const;
  /// Distinct among a device's streams; 0 is its default stream.
  int64_t stream_id() const;
  uintptr_t native_handle() const;

  /// Later work waits for the event's latest record, as of this call, or for nothing if it has
  /// none. The host does not block.
  void wait_event(const Event& event) const;
  /// Later work waits for all that `other` has now.
  void wait_stream(const Stream& other) const;
  Event record_event() const;

  bool query() const;
  void synchronize() const;

  /// Calls `function` in its turn. What it throws surfaces as a DeviceError at the next
  /// synchronization; on the CPU it is called at once.
  void launch(StreamFunction function, const LaunchOptions& options = {},
              Where where = Where::current()) const;

  const std::shared_ptr<runtime::StreamState>& state() const { return state_; }
  friend bool operator==(const Stream&, const Stream&) = default;

 private:
  std::shared_ptr<runtime::StreamState> state_;
};

/// A point in a stream.
class RESTRIDE_API Event {
 public:
  explicit Event(bool enable_timing = false);

  /// By default on the accelerator's current stream. The first record fixes the event's device.
  void record(const std::optional<Stream>& stream = std::nullopt) const;
  void wait(const std::optional<Stream>& stream = std::nullopt) const;
  /// True before the first record.
  bool query() const;
  void synchronize() const;
  /// Milliseconds. Both events need timing, and must be recorded and complete.
  double elapsed_time(const Event& end) const;

  bool enable_timing() const;
  std::optional<Device> device() const;
  /// The native handle, or 0 before the first record.
  uintptr_t event_id() const;

 private:
  friend class Stream;
  struct State;
  std::shared_ptr<State> state_;
};

RESTRIDE_API Stream current_stream(std::optional<Device> device = std::nullopt);
RESTRIDE_API Stream default_stream(std::optional<Device> device = std::nullopt);
/// Also makes its device current.
RESTRIDE_API void set_stream(const Stream& stream);
/// Wraps a native stream, which the caller keeps alive.
RESTRIDE_API Stream get_stream_from_external(uintptr_t handle,
                                             std::optional<Device> device = std::nullopt);

/// Makes a stream and its device current while it lives. It then restores the device, and the
/// streams of both devices.
class RESTRIDE_API StreamGuard {
 public:
  explicit StreamGuard(const Stream& stream);
  ~StreamGuard();
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;

 private:
  Stream of_previous_device_;
  Stream of_own_device_;
};

}  // namespace restride
