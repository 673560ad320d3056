#pragma once

// Sends a live model's weights to other processes of this host, into another sharding, dtype and
// naming. The two sides start in either order, and each outlives the other.
// docs/reference/weight-sync.md has the rules.

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "restride/checkpoint/checkpoint.h"
#include "restride/distributed/dist_tensor.h"

namespace restride::checkpoint::weight_sync {
class Receiver;
class Sender;
}  // namespace restride::checkpoint::weight_sync

namespace restride {

/// A DistTensor says which part it is, and a Tensor is the whole.
using ModelState = std::map<std::string, std::variant<Tensor, DistTensor>>;

/// What one `send` did, as this rank saw it.
struct Delivery {
  /// Each sender counts from 1.
  int64_t version = 0;
  /// How many got it.
  int64_t receivers = 0;
  /// Why each of the others was dropped.
  std::vector<std::string> failures{};
};

struct SenderOptions {
  /// How many processes `send` waits for.
  int64_t receivers = 1;
  /// The processes that send together. By default, that of the tensors' meshes, or this one alone.
  std::optional<Group> group{};
};

/// It keeps the tensors alive. All ranks of the group make the same calls.
class RESTRIDE_API WeightSender {
 public:
  /// `address` is a path at which only this user may connect.
  WeightSender(const ModelState& state, const Path& address, const SenderOptions& options = {});

  /// Sends what the tensors hold after the work on their current streams, to all receivers that are
  /// waiting. Once it returns, they may be written again. After a TimeoutError it is still usable.
  Delivery send(Seconds timeout = Seconds(600)) const;
  /// Frees the address. The last copy does that too.
  void close() const;

 private:
  std::shared_ptr<checkpoint::weight_sync::Sender> sender_;
};

/// With a layout, plain tensors are what `reshard` would write for that rank with these options.
struct ReceiverOptions {
  std::string layout = "full";
  int64_t rank = 0;
  std::string format = "safetensors";
  std::optional<Path> rules{};
  bool invert = false;
  std::optional<std::string> quantize{};
  std::string select{};
  std::optional<Path> config{};
};

/// One for each receiving process. It keeps the tensors alive.
class RESTRIDE_API WeightReceiver {
 public:
  WeightReceiver(const ModelState& state, const Path& address, const ReceiverOptions& options = {});

  /// Fills the tensors in place with the next version, and gives its number. After a PeerLostError
  /// they may have parts of two, until a later call succeeds.
  int64_t receive(std::optional<Seconds> timeout = std::nullopt) const;
  /// What carried the latest version, such as "CUDA IPC".
  std::string transports() const;
  /// The last copy does it too. Any thread may call it, to end a `receive`.
  void close() const;

 private:
  std::shared_ptr<checkpoint::weight_sync::Receiver> receiver_;
};

}  // namespace restride
