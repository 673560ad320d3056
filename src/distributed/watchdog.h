#pragma once

// Finds the faults of a group's calls on devices, which have returned by then.

#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "distributed/transport/peers.h"
#include "distributed/transport/serial_queue.h"
#include "runtime/device/call_site.h"
#include "runtime/device/runtime.h"

namespace restride::distributed {

/// A thread watches the calls that are under way. At the first fault it ends the group and aborts
/// the transports, so that no stream hangs. The group's next call throws that fault, and so does
/// the next synchronization if it comes first. Thread-safe.
class Watchdog final : public runtime::FaultSource {
 public:
  /// Set once the ranks have compared their arguments, with whatever outcome.
  using Settled = std::shared_ptr<std::atomic<bool>>;

  struct Call {
    std::string op;
    std::shared_ptr<runtime::Runtime> runtime{};
    const runtime::Queue* queue = nullptr;
    std::shared_ptr<runtime::NativeEvent> done{};
    /// Null if they did so before it was enqueued.
    Settled is_settled{};
    /// Its outputs are wrong if the ranks disagree.
    bool receives = false;
    /// For a send or a receive.
    std::optional<int> peer{};
    /// Released when it is over.
    std::shared_ptr<void> token{};
    runtime::CallSite site = runtime::CallScope::current();
    std::chrono::steady_clock::time_point began = std::chrono::steady_clock::now();
  };
  using Marks = std::vector<Call>;

  /// `queue` is where the ranks compare the arguments of collectives.
  Watchdog(Peers& peers, SerialQueue& queue) : peers_(peers), queue_(queue) {}

  /// `self` is this object, which stays alive while a call is under way.
  void watch(const std::shared_ptr<Watchdog>& self, Call call);
  void guard(const std::shared_ptr<runtime::DeviceTransport>& transport);
  /// Around a collective's comparison in the background. A disagreement explains other faults, so
  /// they wait for it.
  void begin_comparison() { ++num_comparisons_; }
  void end_comparison() { --num_comparisons_; }
  /// `finish` waits for as long as the result lives, which stands for a send that is not enqueued.
  std::shared_ptr<void> expect_send();

  /// Ends the group, unless an earlier fault has.
  void fail(const std::exception_ptr& error);
  /// The same for an error that may only be a symptom.
  void suspect(const std::exception_ptr& error);

  /// Throws the fault, if there is one.
  void check() {
    if (has_news_.load(std::memory_order_acquire)) raise();
  }
  /// The same, once it is known for all calls that their devices have finished.
  void check_finished();
  void report() override;
  bool has_failed() const { return has_news_; }

  /// The oldest calls that their devices have not finished.
  std::vector<Call> unfinished(size_t most);
  /// The latest collective of each stream.
  Marks marks();
  /// The host waits for them.
  void wait_for(const Marks& marks);
  /// Waits for all collectives and sends, and throws a fault that nobody has heard of.
  void finish();
  /// The program leaves the group, so what fails from now on is no news.
  void close();

  /// Polls, and throws if the group fails or its timeout passes.
  void wait_until(std::string_view op, FunctionRef<bool()> is_done);

 private:
  using Time = std::chrono::steady_clock::time_point;
  struct Watched {
    Call call;
    /// When it was first seen waiting for nothing but devices.
    std::optional<Time> since{};
  };
  struct Fault;

  void patrol();
  void inspect(Watched& watched);
  void inspect_transports();
  void adopt_suspect();
  [[noreturn]] void raise();
  bool has_reported();
  void settle_finished();

  Peers& peers_;
  SerialQueue& queue_;
  std::mutex mutex_;
  std::list<Watched> watched_;
  std::map<const runtime::Queue*, Call> latest_;
  std::vector<std::shared_ptr<runtime::DeviceTransport>> transports_;
  std::vector<uint64_t> runtime_ids_;
  std::set<std::thread::id> callers_;
  bool has_thread_ = false;
  std::atomic<int64_t> num_comparisons_{0};
  std::shared_ptr<void> sends_ = std::make_shared<int>();
  std::atomic<bool> has_news_{false};
  std::atomic<bool> is_closed_{false};
  std::exception_ptr suspect_;
  std::shared_ptr<Fault> fault_;
};

/// Waits for the device calls of all this process's groups, whose peers may still need them, and
/// throws a fault that nobody has heard of. It also runs at exit.
void finish_device_calls();
/// For a process that is failing anyway: makes that do nothing.
void abandon_device_calls();

}  // namespace restride::distributed
