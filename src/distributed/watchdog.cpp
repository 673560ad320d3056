#include "distributed/watchdog.h"

#include <unistd.h>

#include <cstdio>
#include <thread>

#include "core/check.h"
#include "core/system/process_wide.h"
#include "runtime/device/thread_pool.h"

namespace restride::distributed {

struct Watchdog::Fault {
  std::exception_ptr error;
  std::atomic<bool> is_reported{false};
};

namespace {

constexpr Seconds kPatrolPeriod{0.01};

/// What the end of the process must look at.
struct Unfinished {
  ForkSafeMutex mutex;
  ForkDetector fork;
  std::vector<std::weak_ptr<Watchdog>> watchdogs;
  /// Each throws its fault if that is still news, also when its group is long gone.
  std::vector<std::function<void()>> faults;
  bool has_exit_handler = false;
};

Unfinished& left_for_exit() {
  Unfinished& all = process_wide([] { return Unfinished(); });
  const std::scoped_lock lock(all.mutex);
  if (all.fork.has_forked()) {
    all.fork = {};
    all.watchdogs.clear();
    all.faults.clear();
  }
  return all;
}

void finish_at_exit(int status, void* /*unused*/) {
  try {
    if (status == 0) finish_device_calls();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "restride: %s\n", error.what());
    std::fflush(nullptr);
    _exit(1);
  }
}

void note_unfinished(const std::shared_ptr<Watchdog>& watchdog) {
  Unfinished& all = left_for_exit();
  const std::scoped_lock lock(all.mutex);
  std::erase_if(all.watchdogs, [](const auto& entry) { return entry.expired(); });
  all.watchdogs.push_back(watchdog);
  // Only now, so that it runs before the handlers of the libraries that the call has loaded.
  if (!std::exchange(all.has_exit_handler, true)) on_exit(finish_at_exit, nullptr);
}

bool is_settled(const Watchdog::Call& call) { return !call.is_settled || *call.is_settled; }

void poll_until(FunctionRef<bool()> is_done) {
  for (Backoff backoff(Seconds::max()); !is_done();) {
    if (backoff.spin()) continue;
    std::this_thread::sleep_for(std::min(backoff.waited() / 16, kPatrolPeriod));
    backoff.has_run_out();
  }
}

}  // namespace

void Watchdog::watch(const std::shared_ptr<Watchdog>& self, Call call) {
  const std::scoped_lock lock(mutex_);
  if (std::ranges::count(runtime_ids_, call.runtime->id()) == 0) {
    if (runtime_ids_.empty()) note_unfinished(self);
    runtime_ids_.push_back(call.runtime->id());
    call.runtime->add_fault_source(self);
    std::erase_if(latest_, [](const auto& entry) { return !entry.second.runtime->is_usable(); });
  }
  if (call.is_settled) callers_.insert(std::this_thread::get_id());
  if (!call.peer && !call.done->is_captured()) latest_.insert_or_assign(call.queue, call);
  watched_.push_back({std::move(call)});
  if (!has_thread_) runtime::start_thread([self] { self->patrol(); });
  has_thread_ = true;
}

void Watchdog::guard(const std::shared_ptr<runtime::DeviceTransport>& transport) {
  const std::scoped_lock lock(mutex_);
  transports_.push_back(transport);
}

std::shared_ptr<void> Watchdog::expect_send() { return sends_; }

void Watchdog::patrol() {
  for (bool is_needed = true; is_needed;) {
    std::this_thread::sleep_for(kPatrolPeriod);
    std::list<Watched> over;
    std::exception_ptr symptom;
    {
      const std::scoped_lock lock(mutex_);
      for (auto entry = watched_.begin(); entry != watched_.end();) {
        const auto watched = entry++;
        if (fault_ || (is_settled(watched->call) && watched->call.done->has_passed())) {
          over.splice(over.end(), watched_, watched);
          continue;
        }
        try {
          if (!symptom) inspect(*watched);
        } catch (...) {
          symptom = std::current_exception();
        }
      }
    }
    if (symptom) suspect(symptom);
    inspect_transports();
    if (has_news_ && num_comparisons_ == 0) adopt_suspect();
    std::unique_lock lock(mutex_);
    has_thread_ = is_needed = !watched_.empty() || (has_news_ && !fault_);
    lock.unlock();
    // Nothing else would let go of the tensors of a last call that nobody has waited for.
    if (!is_needed && !over.empty() && over.back().call.runtime->is_usable()) {
      over.back().call.runtime->executor().release_finished();
    }
  }
}

void Watchdog::inspect(Watched& watched) {
  const Call& call = watched.call;
  // The comparison looks for faults itself.
  if (!call.peer && !is_settled(call)) return;
  // A graph may be replayed after the group is closed, for as long as the peers replay theirs.
  if (call.done->is_captured() && is_closed_) return;
  call.runtime->checked(call.op);
  peers_.check_usable(call.op);
  if (!call.peer) {
    if (const std::optional<int> gone = peers_.find_failed()) peers_.lose(call.op, *gone);
  } else if (peers_.is_gone(*call.peer) && !peers_.has_closed(*call.peer)) {
    peers_.lose(call.op, *call.peer);
  }
  const Time now = std::chrono::steady_clock::now();
  if (!watched.since) watched.since = now;
  if (call.done->is_captured() || now - *watched.since <= peers_.timeout()) return;
  if (call.peer) peers_.time_out(call.op, {&*call.peer, 1});
  restride::fail<TimeoutError>("{}: all ranks began, but their devices did not finish within {} s",
                               call.op, peers_.timeout().count());
}

void Watchdog::inspect_transports() {
  std::unique_lock lock(mutex_);
  const std::vector<std::shared_ptr<runtime::DeviceTransport>> transports = transports_;
  lock.unlock();
  try {
    for (const auto& transport : transports) transport->check();
  } catch (...) {
    suspect(std::current_exception());
  }
}

void Watchdog::suspect(const std::exception_ptr& error) {
  const std::scoped_lock lock(mutex_);
  if (!suspect_) suspect_ = error;
  has_news_ = true;
}

void Watchdog::adopt_suspect() {
  std::unique_lock lock(mutex_);
  if (fault_) return;
  std::exception_ptr error = suspect_;
  lock.unlock();
  try {
    // A rank's sockets may close a moment before its death shows.
    std::this_thread::sleep_for(kPatrolPeriod);
    const std::optional<int> gone = peers_.has_left() ? std::nullopt : peers_.find_failed();
    if (gone) peers_.lose("a call on a device", *gone);
  } catch (const Error&) {
    error = std::current_exception();
  }
  fail(error);
}

void Watchdog::fail(const std::exception_ptr& error) {
  std::unique_lock lock(mutex_);
  if (fault_) return;
  const auto fault = fault_ = std::make_shared<Fault>(error, is_closed_.load());
  // Before the abort, so that whoever sees a stream finish also sees this.
  has_news_ = true;
  const std::vector<std::shared_ptr<runtime::DeviceTransport>> transports =
      std::exchange(transports_, {});
  lock.unlock();
  {
    Unfinished& all = left_for_exit();
    const std::scoped_lock listed(all.mutex);
    all.faults.emplace_back([fault] {
      if (!fault->is_reported.exchange(true)) std::rethrow_exception(fault->error);
    });
  }
  peers_.abandon("a call on a device");
  for (const auto& transport : transports) {
    runtime::start_thread([transport] { transport->abort(); });
  }
}

void Watchdog::raise() {
  if (peers_.has_forked()) peers_.check_usable("a call on a device");
  const auto has_fault = [&] {
    const std::scoped_lock lock(mutex_);
    return fault_ != nullptr;
  };
  if (!queue_.is_held()) poll_until([&] { return num_comparisons_ == 0 || has_fault(); });
  adopt_suspect();
  fault_->is_reported = true;
  std::rethrow_exception(fault_->error);
}

bool Watchdog::has_reported() {
  const std::scoped_lock lock(mutex_);
  return fault_ && fault_->is_reported;
}

void Watchdog::settle_finished() {
  std::vector<Settled> open;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [call, since] : watched_) {
      if (call.receives && !is_settled(call) && call.done->has_passed()) {
        open.push_back(call.is_settled);
      }
    }
  }
  // The peers' data has come, so their arguments are on the way.
  for (const Settled& flag : open) {
    if (!queue_.is_held()) poll_until([&] { return *flag || has_news_; });
  }
  inspect_transports();
}

void Watchdog::check_finished() {
  settle_finished();
  check();
}

void Watchdog::report() {
  if (peers_.has_forked() || is_closed_ || has_reported()) return;
  std::unique_lock lock(mutex_);
  const bool is_caller = callers_.contains(std::this_thread::get_id());
  lock.unlock();
  // Any other thread must not wait for the ranks: where ranks are threads, it may be one of them.
  is_caller ? settle_finished() : inspect_transports();
  check();
}

std::vector<Watchdog::Call> Watchdog::unfinished(size_t most) {
  std::vector<Call> calls;
  const std::scoped_lock lock(mutex_);
  for (const auto& [call, since] : watched_) {
    if (calls.size() < most && !call.done->has_passed()) calls.push_back(call);
  }
  return calls;
}

Watchdog::Marks Watchdog::marks() {
  Marks marks;
  const std::scoped_lock lock(mutex_);
  for (const auto& [queue, call] : latest_) marks.push_back(call);
  return marks;
}

void Watchdog::wait_for(const Marks& marks) {
  for (const Call& call : marks) {
    poll_until([&] {
      return has_news_ || !call.runtime->is_usable() || (call.done->query() && is_settled(call));
    });
  }
  if (!marks.empty()) check_finished();
}

void Watchdog::finish() {
  if (peers_.has_forked() || is_closed_ || has_reported()) return;
  if (sends_.use_count() > 1) {
    wait_until("send", [&] { return sends_.use_count() == 1; });
  }
  Marks calls;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [call, since] : watched_) {
      if (!call.done->is_captured() && !(call.peer && call.receives)) calls.push_back(call);
    }
  }
  wait_for(calls);
  check_finished();
}

void Watchdog::close() { is_closed_ = true; }

void Watchdog::wait_until(std::string_view op, FunctionRef<bool()> is_done) {
  Backoff backoff(peers_.timeout());
  Seconds next_check = kPollPeriod;
  poll_until([&] {
    if (is_done()) return true;
    check();
    if (backoff.waited() < next_check) return false;
    next_check += kPollPeriod;
    // While the ranks compare their arguments, that finds the faults, and names them better.
    if (num_comparisons_ > 0 && !queue_.is_held()) return false;
    peers_.check_usable(op);
    if (const std::optional<int> gone = peers_.find_failed()) peers_.lose(op, *gone);
    if (backoff.waited() > peers_.timeout()) {
      restride::fail<TimeoutError>("{}: the other ranks' devices did not take part within {} s", op,
                                   peers_.timeout().count());
    }
    return false;
  });
}

void finish_device_calls() {
  Unfinished& all = left_for_exit();
  std::unique_lock lock(all.mutex);
  const std::vector<std::weak_ptr<Watchdog>> watchdogs = all.watchdogs;
  lock.unlock();
  for (const std::weak_ptr<Watchdog>& entry : watchdogs) {
    if (const std::shared_ptr<Watchdog> watchdog = entry.lock()) watchdog->finish();
  }
  lock.lock();
  for (const std::function<void()>& raise : all.faults) raise();
}

void abandon_device_calls() {
  Unfinished& all = left_for_exit();
  const std::scoped_lock lock(all.mutex);
  all.watchdogs.clear();
  all.faults.clear();
}

}  // namespace restride::distributed
