#pragma once

// NCCL as a DeviceTransport. It is loaded on first use; these throw DeviceError, saying what is
// missing.

#include <functional>
#include <memory>
#include <string>

#include "restride/core/error.h"
#include "runtime/exec/device_transport.h"

namespace restride::runtime {
class Runtime;
}  // namespace restride::runtime

namespace restride::distributed {

inline constexpr int64_t kNcclIdBytes = 128;

/// The text of the DeviceError that `work` throws, or nothing.
inline std::string device_failure_of(FunctionRef<void()> work) {
  try {
    work();
    return {};
  } catch (const DeviceError& error) {
    return error.what();
  }
}

std::string describe_nccl();
std::string make_nccl_id();

struct NcclOptions {
  std::shared_ptr<runtime::Runtime> runtime;
  int device = 0;
  /// All ranks pass the id that one of them made.
  std::string id;
  int rank = 0;
  int size = 1;
  /// It joins two of a group's ranks, so whatever number a peer has, it is the other one.
  bool is_pair = false;
  /// Waits for NCCL to connect or to launch, and throws if the peers never will.
  std::function<void(FunctionRef<bool()> is_done)> wait_until;
};

/// Returns once all ranks have connected.
std::shared_ptr<runtime::DeviceTransport> connect_nccl(NcclOptions options);

}  // namespace restride::distributed
