#pragma once

// Collectives between processes. All ranks of a group make the same calls in the same order; if
// they disagree, all throw MismatchError, on the CPU before anything is written. After a
// PeerLostError, a TimeoutError or an interruption of a collective, outputs are undefined and the
// group is unusable.
//
// Tensors have any strides, and `out` may share memory with the input. New results are row-major.
//
// On a CUDA or simulated device a call is enqueued on the current stream, and returns. Its faults,
// a disagreement among them, end the group, and come from its next call or the next
// synchronization.

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "restride/distributed/transport.h"
#include "restride/ops/ops.h"

namespace restride::distributed {
class Communicator;
class PendingCall;
}  // namespace restride::distributed

namespace restride {

using Seconds = std::chrono::duration<double>;

/// A call that goes on in the background. Until it is complete, its inputs must not be written and
/// its outputs not used.
class RESTRIDE_API Work {
 public:
  explicit Work(std::shared_ptr<distributed::PendingCall> call) : call_(std::move(call)) {}

  /// Also true once it has failed.
  bool is_completed() const;
  /// Whether it is on a device's stream by now, so that `wait` does not block.
  bool is_enqueued() const;
  /// Its result, or its error. For a call that is enqueued, it makes the current stream wait, and
  /// the host only if there is a timeout. After that it throws TimeoutError, and the call goes on.
  Tensor wait(std::optional<Seconds> timeout = std::nullopt) const;
  /// The sender, for a receive that is complete.
  std::optional<int64_t> source() const;

 private:
  std::shared_ptr<distributed::PendingCall> call_;
};

struct PieceOptions {
  /// The extent of each rank's piece. Without them a tensor is cut as Shard cuts it, and tensors
  /// that are joined have one shape.
  std::vector<int64_t> sizes{};
  const Tensor* out = nullptr;
};

/// `Result` is Tensor or Work. A rank that gets nothing from a call has a tensor of shape (0,).
/// `out` has the result's shape and dtype, and such a rank ignores it.
template <class Result>
class RESTRIDE_API Collectives {
 public:
  using Nothing = std::conditional_t<std::is_same_v<Result, Work>, Work, void>;

  explicit Collectives(std::shared_ptr<distributed::Communicator> communicator)
      : communicator_(std::move(communicator)) {}

  /// Every rank gets the same bits.
  Result all_reduce(const Tensor& x, Reduction op = ReduceOp::kSum,
                    const OutOptions& options = {}) const;
  Result reduce(const Tensor& x, int64_t root, Reduction op = ReduceOp::kSum,
                const OutOptions& options = {}) const;
  Result reduce_scatter(const Tensor& x, int64_t dim = 0, Reduction op = ReduceOp::kSum,
                        const PieceOptions& options = {}) const;
  Result all_gather(const Tensor& x, int64_t dim = 0, const PieceOptions& options = {}) const;
  Result gather(const Tensor& x, int64_t root, int64_t dim = 0,
                const PieceOptions& options = {}) const;
  /// Only the root needs an `x`. On the others, it says on which device the result goes.
  Result scatter(const std::optional<Tensor>& x, int64_t root, int64_t dim = 0,
                 const PieceOptions& options = {}) const;
  /// Rank r gets piece r along `split_dim` of every tensor, joined along `concat_dim`. With sizes,
  /// the tensors may differ in `concat_dim`; if the two are one, each rank has sizes of its own.
  Result all_to_all(const Tensor& x, int64_t split_dim, int64_t concat_dim,
                    const PieceOptions& options = {}) const;
  /// Without `out`, the result is `x` itself, overwritten on all ranks but the root.
  Result broadcast(const Tensor& x, int64_t root, const OutOptions& options = {}) const;
  /// The host also waits for this rank's earlier collectives on devices.
  Nothing barrier() const;

  /// Messages with one sender and tag arrive in order, whatever collectives go on meanwhile. A
  /// large one may wait for its receiver.
  Nothing send(const Tensor& x, int64_t dst, int64_t tag = 0) const;
  /// Into `out`, from any rank if there is no `src`. A message of another shape or dtype is
  /// dropped, with a MismatchError.
  Result recv(const Tensor& out, std::optional<int64_t> src = std::nullopt, int64_t tag = 0) const;

  const std::shared_ptr<distributed::Communicator>& communicator() const { return communicator_; }

 private:
  std::shared_ptr<distributed::Communicator> communicator_;
};

extern template class Collectives<Tensor>;
extern template class Collectives<Work>;

/// Copies name the same group, which this rank leaves when the last one is gone. Thread-safe, but
/// of no use in a forked child.
class RESTRIDE_API Group : public Collectives<Tensor> {
 public:
  using Collectives::Collectives;

  int64_t rank() const;
  int64_t size() const;
  /// What carries its data, such as "shared memory, MPI".
  std::string transports() const;

  /// Row-major host memory that the group's other ranks on this host can read in place. A large
  /// collective whose inputs all come from here skips the copy into shared memory. It is not a
  /// collective itself, and the tensor may outlive the group.
  Tensor empty(const Dims& shape, DType dtype = DType::kFloat32) const;

  /// The same calls in the background, or on the group's own stream: `g.async().all_reduce(x)`.
  /// Collectives still run in the order of all calls, and their errors come from `wait`.
  Collectives<Work> async() const { return Collectives<Work>(communicator()); }

  /// A collective. Ranks with one color form a group, in the order of their keys and then of their
  /// ranks. Those with no color get none.
  std::optional<Group> split(std::optional<int64_t> color, int64_t key = 0) const;

  /// Waits for the collectives and sends that are enqueued on devices, and leaves. Other calls that
  /// are under way fail. Throws a fault that no call or synchronization has thrown.
  void close() const;

  friend bool operator==(const Group& a, const Group& b) {
    return a.communicator() == b.communicator();
  }
};

struct InitOptions {
  /// The longest that a call waits for another rank.
  Seconds timeout{600};
  /// If given, it says who the ranks are, and carries what goes between hosts.
  std::shared_ptr<Transport> transport{};
};

/// The processes that torchrun, mpirun or srun started; without a launcher, this one alone. Each
/// call makes a new group. Between hosts it uses MPI, so under torchrun it needs a transport there.
RESTRIDE_API Group init(const InitOptions& options = {});

/// Runs `function` in `count` forked processes, and waits for them. If any fails, it throws an
/// Error with the first cause.
RESTRIDE_API void spawn(const std::function<void(const Group&)>& function, int64_t count,
                        Seconds timeout = Seconds(600));

}  // namespace restride
