#pragma once

#include <functional>

#include "restride/comm/group.h"

namespace restride {

/// What a Work waits for.
class PendingCall {
 public:
  virtual ~PendingCall() = default;
  virtual bool is_completed() = 0;
  virtual Tensor wait(std::optional<Seconds> timeout) = 0;
  virtual std::optional<int64_t> source() { return std::nullopt; }
};

using CollectiveJob = std::function<Tensor(std::span<const Tensor> tensors)>;

/// Runs `job` in the group's turn, in the background. It gets `tensors` as they are after the work
/// that their devices' current streams have now.
Work start_collective(std::string_view op, const std::shared_ptr<Communicator>& communicator,
                      std::vector<Tensor> tensors, CollectiveJob job);

/// What a rank gets from a call that gives it nothing.
const Tensor& no_result();

}  // namespace restride
