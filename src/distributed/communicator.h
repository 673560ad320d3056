#pragma once

// One rank's end of a group: it has the ranks agree on each call, and hands its schedule to the
// lockstep runner on the host, or to the executor on a device.

#include <mutex>

#include "distributed/channels.h"
#include "distributed/signature.h"
#include "distributed/transport/shm/lockstep.h"
#include "distributed/watchdog.h"
#include "plan/schedule/exchange_schedule.h"
#include "runtime/exec/async_work.h"

namespace restride::distributed {

/// A schedule, with what the ranks must agree on.
struct PreparedCall {
  Signature signature{};
  Digest digest{};
  /// None for host memory.
  std::optional<Device> device{};
  runtime::CompiledSchedule schedule{};
  /// Other ranks' data reaches its outputs.
  bool receives = false;
  /// For a collective that was given no output.
  std::optional<Dims> new_result{};

  int64_t size_bytes() const {
    return int64_t{sizeof(PreparedCall)} + signature.size_bytes() + schedule.size_bytes();
  }
};

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(std::string_view op, GroupLayout layout, FunctionRef<void(int rank)> check_coming);

  Peers& peers() { return peers_; }
  SerialQueue& queue() { return queue_; }
  Mailbox& mailbox() { return mailbox_; }
  Channels& channels() { return channels_; }
  Watchdog& watchdog() { return watchdog_; }
  GroupStreams& streams() { return streams_; }
  runtime::LruCache<PreparedCall>& cache() { return cache_; }
  Lockstep& lockstep() { return lockstep_; }
  std::string transports();

  /// Throws if the group has failed or is closed.
  void check_usable(std::string_view op) {
    watchdog_.check();
    peers_.check_usable(op);
  }
  /// Waits for this rank's calls on devices, and leaves. Throws a fault that nobody has heard of.
  void close();
  void abort();

  /// The device of these tensors, if they share one that a transport reaches. All others go through
  /// host memory. The first time on a GPU, this is a collective.
  std::optional<Device> reached_device(std::string_view op, std::span<const Tensor> inputs,
                                       std::span<const Tensor> outputs);
  /// Whether a transport may reach it, as far as this rank knows alone.
  bool may_reach(Device device);
  /// For a result of `reached_device`.
  bool has_native_collectives(std::optional<Device> device);

  PreparedCall prepare(Signature signature, plan::Exchange exchange, plan::ExchangeOptions options,
                       std::optional<Device> device);
  /// On the host it is complete on return, or throws MismatchError if the ranks disagree. On a
  /// device it is enqueued on the tensors' stream.
  void run(std::string_view op, const std::shared_ptr<const PreparedCall>& call,
           std::span<const Tensor* const> tensors);
  /// Enqueues a schedule on the tensors' stream, and has the watchdog look after it.
  void enqueue(const runtime::ScheduleLaunch& launch, Watchdog::Call call);
  /// In a catch block, for an error in this rank's arguments. The others hear of it, so that they
  /// do not wait. Throws the error again, or MismatchError if it comes of a disagreement.
  [[noreturn]] void refuse(std::string_view op, Signature signature, bool is_on_device);

  /// Under a GroupLock: every rank's text. `line` is what they must agree on.
  std::vector<std::string> share(std::string_view op, const std::string& line,
                                 const std::string& text);

  /// While the result lives, a job in the background may still enqueue a collective, and later ones
  /// must not overtake it.
  std::shared_ptr<void> expect_late_launch() { return late_launches_; }

 private:
  void run_on_host(std::string_view op, const PreparedCall& call,
                   std::span<const Tensor* const> tensors);
  void run_on_device(std::string_view op, const std::shared_ptr<const PreparedCall>& call,
                     std::span<const Tensor* const> tensors);
  Watchdog::Settled agree_later(std::string_view op, std::shared_ptr<const PreparedCall> call);
  std::vector<Signature> all_signatures(std::string_view op, Signature own);
  [[noreturn]] void explain_mismatch(std::string_view op, const Signature& own);
  void connect_gpu(std::string_view op, Device device);

  Peers peers_;
  SerialQueue queue_;
  Mailbox mailbox_;
  Lockstep lockstep_;
  Watchdog watchdog_;
  GroupStreams streams_;
  Channels channels_;
  runtime::LruCache<PreparedCall> cache_;
  std::shared_ptr<void> late_launches_ = std::make_shared<int>();
  /// Launches come in the order of their comparisons.
  std::mutex launch_mutex_;
  std::shared_ptr<runtime::DeviceTransport> simulated_;

  std::mutex mutex_;  // for the rest
  bool has_tried_gpu_ = false;
  std::optional<Device> gpu_;
  std::shared_ptr<runtime::DeviceTransport> gpu_transport_;
  std::string gpu_note_;
};

/// Waits for the earlier calls in the background, in a group that is usable.
class GroupLock {
 public:
  GroupLock(std::string_view op, Communicator& communicator) : lock_(usable(op, communicator)) {
    communicator.watchdog().check();
  }

 private:
  static SerialQueue& usable(std::string_view op, Communicator& communicator) {
    communicator.check_usable(op);
    return communicator.queue();
  }

  SerialQueue::Lock lock_;
};

}  // namespace restride::distributed
