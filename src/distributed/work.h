#pragma once

// What a Work waits for: a job in the background, or work that is enqueued on a device.

#include <functional>
#include <future>

#include "restride/distributed/group.h"

namespace restride::runtime {
class AsyncWork;
}  // namespace restride::runtime

namespace restride::distributed {

class PendingCall {
 public:
  virtual ~PendingCall() = default;
  virtual bool is_completed() = 0;
  virtual Tensor wait(std::optional<Seconds> timeout) = 0;
  virtual std::optional<int64_t> source() { return std::nullopt; }
  /// Whether `wait` would only make a stream wait, and not the host.
  virtual bool is_enqueued() { return false; }
};

/// What a rank gets from a call that gives it nothing.
const Tensor& no_result();

using CollectiveJob = std::function<Tensor(std::span<const Tensor> tensors)>;

/// Runs `job` in the background, in the order of the group's calls. It gets `tensors` as they are
/// after the work that their devices' current streams have now.
Work start_in_background(std::string_view op, Communicator& communicator,
                         std::vector<Tensor> tensors, CollectiveJob job);

/// Its `wait` throws `error`.
Work failed_work(const std::exception_ptr& error);

struct DeviceCall {
  /// Null if nothing is left to wait for.
  std::shared_ptr<runtime::AsyncWork> work{};
  /// Only if another thread enqueues the work.
  std::shared_future<void> enqueued{};
  Tensor result = no_result();
  std::optional<int64_t> source{};
  /// The call allocated its result.
  bool is_new = false;
};

std::shared_ptr<PendingCall> pending_on_device(std::string_view op, Communicator& communicator,
                                               DeviceCall call);

}  // namespace restride::distributed
