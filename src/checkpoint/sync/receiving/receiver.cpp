#include "checkpoint/sync/receiving/receiver.h"

#include <algorithm>
#include <thread>

#include "checkpoint/folder/borrowing.h"
#include "checkpoint/sync/catalogs.h"
#include "core/hash.h"
#include "distributed/bootstrap/connect.h"
#include "runtime/device/interrupt.h"
#include "runtime/device/thread_pool.h"

namespace restride::checkpoint::weight_sync {
namespace {

constexpr Seconds kRetryPeriod{0.02};

void check_apart(const Catalog& state) {
  std::vector<const std::string*> names(state.live.size());
  for (const auto& [name, tensor] : state.tensors) {
    for (const StoredShard& shard : tensor.pieces) names[shard.file] = &name;
  }
  const std::vector<const Tensor*> all = runtime::pointers_to(state.live);
  runtime::find_overlaps({all, all.size()}, [&](size_t one, size_t other) {
    fail("tensors {} and {} share memory; leave one out of the state", quote(*names[one]),
         quote(*names[other]));
  });
}

}  // namespace

std::shared_ptr<Receiver> Receiver::open(LiveState state, Venue venue, RankOfLayout where,
                                         const SourceOptions& source) try {
  mapping_options("WeightReceiver", where);
  Wish wish{LiveState("receive"), std::move(where), source.select};
  if (source.config)
    wish.config =
        std::make_shared<const ModelConfig>(config_folder_of(*source.config) / kConfigFileName);
  auto receiver = std::make_shared<Receiver>(std::move(wish), std::move(venue));
  receiver->adopt(std::move(state));
  runtime::start_thread([receiver] { receiver->attend(); });
  return {receiver.get(), [receiver](Receiver*) { receiver->close(); }};
} catch (...) {
  rethrow_within("WeightReceiver");
}

Receiver::Receiver(Wish wish, Venue venue) : venue_(std::move(venue)), wish_(std::move(wish)) {}

void Receiver::adopt(LiveState state) {
  if (parts_ && parts_->are_at(state.catalog.live) && state.ties == wish_.state.ties &&
      describe_parts(state.catalog) == describe_parts(wish_.state.catalog)) {
    return;
  }
  check_apart(state.catalog);
  end_session();
  parts_.emplace(state.catalog.live);
  wish_.state = std::move(state);
}

void Receiver::end_session() {
  std::unique_lock lock(mutex_);
  const std::vector<std::shared_ptr<Conversation>> ended = std::exchange(talks_, {});
  lock.unlock();
  for (const std::shared_ptr<Conversation>& talk : ended) talk->link.hang_up();
  session_.reset();
}

void Receiver::attend() {
  std::unique_lock lock(mutex_);
  while (!closing_.wait_for(lock, distributed::Link::kBeatPeriod, [&] { return is_closed_; })) {
    const std::vector<std::shared_ptr<Conversation>> talks = talks_;
    lock.unlock();
    if (const std::unique_lock idle(busy_, std::try_to_lock); !idle) {
      for (const std::shared_ptr<Conversation>& talk : talks) talk->link.beat();
    } else if (std::ranges::any_of(talks_,
                                   [](const auto& talk) { return talk->link.has_hung_up(); })) {
      end_session();
    }
    lock.lock();
  }
}

void Receiver::close() {
  if (fork_.has_forked()) return;
  {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
    for (const std::shared_ptr<Conversation>& talk : talks_)
      talk->link.hang_up();  // which ends a call
    closing_.notify_all();
  }
  const std::scoped_lock busy(busy_);
  end_session();
  parts_.reset();
  wish_.state = LiveState("receive");
}

std::string Receiver::transports() {
  const std::scoped_lock lock(mutex_);
  return transports_;
}

std::optional<int64_t> Receiver::attempt(std::optional<Seconds> left, Seconds patience) {
  bool is_mixed = false;
  try {
    if (!session_) {
      const std::string id = distributed::random_name();
      std::vector<std::shared_ptr<Conversation>> talks = join_sender(venue_, id, patience);
      if (talks.empty()) return std::nullopt;
      {
        const std::scoped_lock lock(mutex_);
        if (is_closed_) return std::nullopt;
        talks_ = talks;
      }
      session_ = std::make_unique<Session>(std::move(talks), wish_, venue_, hash_of(id) >> 8);
    }
    if (!session_->await_offer(left, patience)) return std::nullopt;
    const int64_t version = session_->take(is_mixed);
    is_mixed_ = false;
    const std::scoped_lock lock(mutex_);
    transports_ = session_->transports();
    return version;
  } catch (const PeerLostError& error) {
    end_session();
    if (!is_mixed) return std::nullopt;
    is_mixed_ = true;
    fail<PeerLostError>(
        "{}, so the state may have parts of two versions; receive again before using it",
        error.what());
  } catch (...) {
    end_session();
    is_mixed_ = is_mixed_ || is_mixed;
    throw;
  }
}

int64_t Receiver::receive(std::optional<Seconds> timeout, Refresh refresh) try {
  RESTRIDE_CHECK(!fork_.has_forked(),
                 "the receiver belongs to the process that this one was forked from");
  RESTRIDE_CHECK(!timeout || timeout->count() >= 0, "the timeout is {} s; it must not be negative",
                 timeout->count());
  const std::scoped_lock busy(busy_);
  const auto check_open = [&] {
    const std::scoped_lock lock(mutex_);
    RESTRIDE_CHECK(!is_closed_, "the receiver is closed");
  };
  check_open();
  if (std::optional<LiveState> state = refresh()) adopt(std::move(*state));
  // Now, so that the trainer does not wait for the server's work.
  for (const Stream& stream : parts_->current_streams()) {
    if (!is_known_idle(stream)) stream.synchronize();
  }
  distributed::Backoff backoff(Seconds(0));
  while (true) {
    const std::optional<Seconds> left =
        timeout ? std::optional(*timeout - backoff.waited()) : std::nullopt;
    if (const std::optional<int64_t> version = attempt(left, patience_within(timeout)))
      return *version;
    check_open();
    if (timeout && backoff.waited() >= *timeout) break;
    runtime::interrupt_check.load()();
    std::this_thread::sleep_for(kRetryPeriod);
  }
  fail<TimeoutError>("within {} s, {} {}{}", timeout->count(),
                     session_ ? "no version came from" : "no sender answered at",
                     quote(venue_.address),
                     is_mixed_ ? "; the state still has parts of two versions" : "");
} catch (...) {
  rethrow_within("receive");
}

}  // namespace restride::checkpoint::weight_sync
