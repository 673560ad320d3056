#include "distributed/deadlock.h"

#include <fmt/ranges.h>

#include <thread>

#include "core/system/host.h"
#include "core/system/process_wide.h"
#include "core/text.h"
#include "distributed/communicator.h"
#include "runtime/device/interrupt.h"

namespace restride::distributed {
namespace {

using std::chrono::steady_clock;
using Groups = std::vector<std::shared_ptr<Communicator>>;

constexpr uint64_t kIdlePolls = 10;
/// A group that gives up sooner does so by itself, and its program may count on going on then.
constexpr Seconds kLeastTimeout{5};
constexpr size_t kMostCallsOfAGroup = 3;

/// A thread that has made a call on a group, and so may make the one that the others wait for.
struct Caller {
  steady_clock::time_point last_seen_blocked;
  runtime::CallSite site;
};

struct Sighting {
  uint64_t progress;
  uint64_t idle_polls;
};

struct Stalls {
  ForkSafeMutex mutex;
  std::vector<std::weak_ptr<Communicator>> groups;
  std::vector<std::weak_ptr<Caller>> callers;
  std::atomic<uint64_t> num_calls{0};
  steady_clock::time_point last_poll;
  /// Of each rank, since the last change of any.
  std::vector<Sighting> first_sightings;
};

Stalls& stalls() {
  return process_wide([] { return Stalls(); });
}

thread_local std::shared_ptr<Caller> this_caller;
thread_local int bounded_waits = 0;

template <class Value>
std::vector<std::shared_ptr<Value>> living(std::vector<std::weak_ptr<Value>>& entries) {
  std::erase_if(entries, [](const auto& entry) { return entry.expired(); });
  std::vector<std::shared_ptr<Value>> values;
  for (const std::weak_ptr<Value>& entry : entries) {
    if (std::shared_ptr<Value> value = entry.lock()) values.push_back(std::move(value));
  }
  return values;
}

/// A process's groups, of which the first has the ranks of all the others.
class Job {
 public:
  /// Nothing if there is no such group, or its ranks are not processes of this host.
  static std::optional<Job> of(Groups groups) {
    std::erase_if(groups, [](const auto& group) {
      return group->peers().has_forked() || group->peers().has_left();
    });
    std::ranges::stable_sort(groups, std::greater(),
                             [](const auto& group) { return group->peers().size(); });
    if (groups.empty()) return std::nullopt;
    Job job(std::move(groups));
    if (std::ssize(job.ranks_) < std::max(2, job.world().size())) return std::nullopt;
    const bool is_closed = std::ranges::all_of(job.groups_, [&](const auto& group) {
      const Peers& peers = group->peers();
      return !peers.spans_hosts() && peers.timeout() >= kLeastTimeout &&
             std::ranges::count(job.ranks_of(peers), -1) == 0;
    });
    return is_closed ? std::optional(std::move(job)) : std::nullopt;
  }

  Peers& world() const { return groups_.front()->peers(); }
  Segment::Stall& stall(int rank) const { return world().segment().stall(world().member_of(rank)); }

  /// Every message rings a doorbell, and every round of a collective raises a flag.
  uint64_t progress() const {
    uint64_t sum = 0;
    for (const auto& group : groups_) {
      const Segment& segment = group->peers().segment();
      const int own = group->peers().member_of(group->peers().rank());
      sum += uint64_t{segment.member(own).doorbell} + segment.flag(own, 0).round +
             segment.flag(own, 1).round;
    }
    return sum;
  }

  std::string describe(std::span<const std::shared_ptr<Caller>> callers) const {
    std::vector<std::string> lines;
    for (const auto& caller : callers) {
      const std::string_view op = caller->site.group_call;
      lines.push_back(fmt::format("waits {}{}at {}", op.empty() ? "" : "in ",
                                  op.empty() ? "" : quote(op) + " ", to_string(caller->site)));
    }
    std::multimap<steady_clock::time_point, std::string> calls;
    for (const auto& group : groups_) {
      const std::vector<int> ranks = ranks_of(group->peers());
      for (const Watchdog::Call& call : group->watchdog().unfinished(kMostCallsOfAGroup)) {
        const std::string others =
            call.peer ? fmt::format("{} rank {}", call.receives ? "from" : "to", ranks[*call.peer])
                      : "among " + name_ranks(ranks);
        calls.emplace(call.began, fmt::format("has begun {} {}, at {}", quote(call.op), others,
                                              to_string(call.site)));
      }
    }
    for (const auto& [began, line] : calls) lines.push_back(line);
    return fmt::format("{}", fmt::join(lines, "\n    and "));
  }

  std::vector<int> present_ranks() const {
    std::vector<int> ranks = world().members();
    std::erase_if(ranks, [&](int rank) { return world().is_gone(rank); });
    return ranks;
  }

  /// Ends all groups with a report, which is the same on every rank.
  [[noreturn]] void give_up(std::span<const int> ranks) const {
    stall(world().rank()).is_deadlocked = true;
    // A rank that saw this one leave would report only that.
    const auto knows = [&](int rank) { return stall(rank).is_deadlocked.load(); };
    for (uint64_t i = 0; i < 4 * kIdlePolls && !std::ranges::all_of(ranks, knows); ++i) {
      std::this_thread::sleep_for(kPollPeriod);
    }
    std::string report = "deadlock: the ranks wait for each other";
    for (const int rank : ranks) {
      report += fmt::format("\n  rank {} {}", rank, stall(rank).text.data());
    }
    report +=
        "\n  fix: make the calls in an order that all ranks share. Under NCCL a send also waits "
        "for "
        "its receive; batch_isend_irecv starts both";
    report_conflict(report);
    for (const auto& group : groups_) {
      group->watchdog().close();
      group->watchdog().fail(std::make_exception_ptr(TimeoutError(report)));
    }
    throw TimeoutError(report);
  }

 private:
  explicit Job(Groups groups) : groups_(std::move(groups)) {
    for (const int rank : world().members()) ranks_.emplace(pid_of(world(), rank), rank);
  }

  static int pid_of(const Peers& peers, int rank) {
    return peers.segment().member(peers.member_of(rank)).pid;
  }

  /// A group's ranks as the world numbers them, with -1 for a stranger.
  std::vector<int> ranks_of(const Peers& peers) const {
    std::vector<int> ranks;
    for (const int rank : peers.members()) {
      const auto found = ranks_.find(pid_of(peers, rank));
      ranks.push_back(found == ranks_.end() ? -1 : found->second);
    }
    return ranks;
  }

  Groups groups_;
  std::map<int, int> ranks_;  // by pid
};

bool have_all_stood_still(const Job& job, std::span<const int> ranks,
                          std::vector<Sighting>& first_sightings) {
  std::vector<Sighting> now;
  now.reserve(ranks.size());
  for (const int rank : ranks)
    now.push_back({job.stall(rank).progress, job.stall(rank).idle_polls});
  if (!std::ranges::equal(now, first_sightings, {}, &Sighting::progress, &Sighting::progress)) {
    first_sightings = now;
  }
  return ranks.size() > 1 &&
         std::ranges::equal(now, first_sightings, [](Sighting latest, Sighting first) {
           return latest.idle_polls >= first.idle_polls + kIdlePolls;
         });
}

void look_for_deadlock() {
  if (!this_caller || bounded_waits > 0) return;
  const std::shared_ptr<runtime::Runtime> simulation = runtime::find_observer();
  if (!simulation) return;
  Stalls& all = stalls();
  Groups groups;  // released after the lock
  std::unique_lock lock(all.mutex);
  const steady_clock::time_point now = steady_clock::now();
  *this_caller = {now, runtime::CallScope::current()};
  if (now - all.last_poll < kPollPeriod / 2) return;
  all.last_poll = now;
  groups = living(all.groups);
  const std::optional<Job> job = Job::of(groups);
  if (!job) return;

  const std::vector<std::shared_ptr<Caller>> callers = living(all.callers);
  const bool are_blocked = std::ranges::all_of(callers, [&](const auto& caller) {
    return now - caller->last_seen_blocked < 2 * kPollPeriod;
  });
  const std::optional<int64_t> commands = simulation->backend().observer()->progress();
  if (are_blocked && commands && !has_other_busy_threads()) {
    Segment::Stall& own = job->stall(job->world().rank());
    const uint64_t progress = job->progress() + *commands + all.num_calls;
    if (progress != own.progress) {
      own.text[job->describe(callers).copy(own.text.data(), own.text.size() - 1)] = 0;
      own.progress = progress;
    }
    ++own.idle_polls;
  }
  const std::vector<int> ranks = job->present_ranks();
  if (have_all_stood_still(*job, ranks, all.first_sightings) ||
      std::ranges::any_of(ranks, [&](int rank) { return job->stall(rank).is_deadlocked.load(); })) {
    lock.unlock();
    job->give_up(ranks);
  }
}

}  // namespace

void watch_for_deadlock(const std::shared_ptr<Communicator>& communicator) {
  if (const std::shared_ptr<runtime::Runtime> simulation = runtime::find_observer()) {
    const Peers& peers = communicator->peers();
    simulation->backend().observer()->observe_rank(peers.rank(), peers.size());
  }
  const std::scoped_lock lock(stalls().mutex);
  std::erase_if(stalls().groups, [](const auto& entry) { return entry.expired(); });
  stalls().groups.push_back(communicator);
  runtime::deadlock_check = look_for_deadlock;
}

void note_caller(bool is_in_background) {
  Stalls& all = stalls();
  all.num_calls.fetch_add(1, std::memory_order_relaxed);
  if (this_caller || is_in_background) return;
  this_caller = std::make_shared<Caller>();
  const std::scoped_lock lock(all.mutex);
  std::erase_if(all.callers, [](const auto& entry) { return entry.expired(); });
  all.callers.push_back(this_caller);
}

void note_wait_for_group(bool has_just_begun) {
  if (!runtime::find_observer()) return;
  runtime::CallScope::name_group_call("new_group");
  if (has_just_begun) note_caller(/*is_in_background=*/false);
  look_for_deadlock();
}

BoundedWait::BoundedWait() { ++bounded_waits; }
BoundedWait::~BoundedWait() { --bounded_waits; }

void report_conflict(const std::string& report) {
  if (const std::shared_ptr<runtime::Runtime> simulation = runtime::find_observer()) {
    simulation->backend().observer()->observe_conflict(report);
  }
}

std::string checked_line() {
  return runtime::Runtime::has_devices() && runtime::find_observer()
             ? to_string(runtime::CallScope::current())
             : "";
}

}  // namespace restride::distributed
