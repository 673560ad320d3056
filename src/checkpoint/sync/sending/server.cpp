#include "checkpoint/sync/sending/server.h"

#include <algorithm>

#include "checkpoint/sync/sending/service.h"
#include "distributed/transport/waiting.h"
#include "runtime/device/interrupt.h"
#include "runtime/device/thread_pool.h"

namespace restride::checkpoint::weight_sync {
namespace {

/// Connections that have not shown the token yet. Further ones wait in the kernel.
constexpr int64_t kMostStrangers = 64;

void spin_until(std::unique_lock<std::mutex>& lock, Seconds most, FunctionRef<bool()> is_done) {
  for (distributed::Backoff backoff(most); !is_done() && backoff.waited() < most;) {
    lock.unlock();
    sched_yield();
    lock.lock();
  }
}

}  // namespace

Server::Server(Venue venue, Coordinator& ranks, bool spans_hosts, std::string catalog)
    : venue_(std::move(venue)),
      listeners_(venue_, ranks, spans_hosts),
      catalog_(std::move(catalog)) {}

void Server::start() {
  runtime::start_thread([self = shared_from_this()] { self->accept_clients(); });
}

void Server::stop() {
  std::unique_lock lock(mutex_);
  is_stopped_ = true;
  listeners_.close();
  for (const std::shared_ptr<Client>& client : clients_) client->talk.link.hang_up();
  changed_.notify_all();
  changed_.wait_for(lock, Seconds(5), [&] { return num_threads_ == 0; });
}

int64_t Server::count_in(State state) const {
  return std::ranges::count(clients_, state, &Client::state);
}

void Server::accept_clients() {
  while (true) {
    Descriptor socket = listeners_.accept();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return is_stopped_ || count_in(State::kUnknown) < kMostStrangers; });
    if (is_stopped_) return;
    if (!socket) continue;
    try {
      auto client = std::make_shared<Client>(std::move(socket));
      runtime::start_thread([self = shared_from_this(), client] { self->attend(client); });
      clients_.push_back(std::move(client));
      ++num_threads_;
    } catch (const std::exception& error) {
      latest_failure_ = error.what();
    }
  }
}

void Server::attend(const std::shared_ptr<Client>& client) {
  std::string failure;
  std::exception_ptr race;
  bool is_lost = false;
  try {
    converse(*client);
  } catch (const PeerLostError& error) {
    failure = error.what();
    is_lost = true;
  } catch (const RaceError& error) {
    failure = error.what();
    race = std::current_exception();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  std::unique_lock lock(mutex_);
  const bool is_known = client->state != State::kUnknown;
  lock.unlock();
  try {
    if (is_known && !is_lost) client->talk.say("failed", {{"why", failure}});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it has gone already
  }
  client->talk.link.hang_up();
  lock.lock();
  if (race && client->offer) client->offer->note_fault(race);
  if (!is_lost) latest_failure_ = failure;
  client->failure = failure;
  client->offer.reset();
  clients_.remove(client);
  --num_threads_;
  changed_.notify_all();
}

void Server::converse(Client& client) {
  std::string id = listeners_.admit(client.talk);
  {
    const std::scoped_lock lock(mutex_);
    client.id = std::move(id);
    client.state = State::kIdle;
    changed_.notify_all();
  }
  client.talk.link.send(catalog_);
  Service service(client.talk, venue_);
  while (true) {
    const std::optional<Message> message = client.talk.listen(distributed::Link::kBeatPeriod);
    if (message && change_state(client, *message)) continue;
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Offer> offer = client.offer;
    lock.unlock();
    if (!message) {
      if (offer && !offer->holdings->runs.empty()) client.talk.spin(kSpinForGpu);
      continue;
    }
    if (!offer) message->refuse(member(message->body, "is"));
    if (!message->is("done")) {
      service.answer(*message, *offer);
      continue;
    }
    client.talk.link.set_patience(std::nullopt);
    {
      const auto held = offer->hold();
      client.talk.say("whole");
    }
    lock.lock();
    client.offer.reset();
    client.state = State::kIdle;
    changed_.notify_all();
  }
}

bool Server::change_state(Client& client, const Message& message) {
  if (!message.is("ready") && !message.is("withdraw")) return false;
  std::unique_lock lock(mutex_);
  if (client.state == State::kChosen) return true;  // its offer is on the way
  client.state = message.is("ready") ? State::kWaiting : State::kIdle;
  try_choosing();
  lock.unlock();
  if (message.is("withdraw")) client.talk.say("withdrawn");
  return true;
}

void Server::try_choosing() {
  if (!wanted_ || count_in(State::kWaiting) < *wanted_) return;
  for (const std::shared_ptr<Client>& client : clients_) {
    if (client->state != State::kWaiting) continue;
    client->state = State::kChosen;
    chosen_.push_back(client->id);
  }
  wanted_.reset();
  changed_.notify_all();
}

std::optional<std::vector<std::string>> Server::choose(int64_t count, Seconds timeout,
                                                       FunctionRef<void()> meanwhile) {
  distributed::Backoff backoff(timeout);
  std::unique_lock lock(mutex_);
  chosen_.clear();
  wanted_ = count;
  try_choosing();
  spin_until(lock, std::min(timeout, kSpinForPeer), [&] { return !wanted_; });
  while (wanted_ && backoff.waited() < timeout) {
    if (changed_.wait_for(lock, std::min(timeout, distributed::kPollPeriod),
                          [&] { return !wanted_; }))
      break;
    lock.unlock();
    meanwhile();
    lock.lock();
  }
  return std::exchange(wanted_, {}) ? std::nullopt : std::optional(chosen_);
}

std::string Server::describe_absence(int64_t count) {
  const std::scoped_lock lock(mutex_);
  const int64_t others = count_in(State::kIdle);
  const std::string failure = std::exchange(latest_failure_, {});
  return fmt::format(
      "{} of {} receivers came to {}{}{}", count_in(State::kWaiting), count, quote(venue_.address),
      others > 0 ? fmt::format(", and {} more are connected but not in receive()", others) : "",
      failure.empty() ? "" : "; " + failure);
}

void Server::drop_chosen() {
  const std::scoped_lock lock(mutex_);
  wanted_.reset();
  for (const std::shared_ptr<Client>& client : clients_) {
    if (client->state == State::kChosen) client->talk.link.hang_up();
  }
}

Delivery Server::serve(const std::shared_ptr<Offer>& offer, const std::string& message,
                       std::span<const std::string> ids, Seconds timeout) {
  const std::set<std::string> wanted(ids.begin(), ids.end());
  std::vector<std::shared_ptr<Client>> chosen;
  std::unique_lock lock(mutex_);
  for (const std::shared_ptr<Client>& client : clients_) {
    if (!wanted.contains(client->id)) continue;
    client->state = State::kChosen;
    client->offer = offer;
    client->talk.link.set_patience(patience_within(timeout));
    chosen.push_back(client);
  }
  lock.unlock();
  for (const std::shared_ptr<Client>& client : chosen) {
    try {
      client->talk.link.send(message);
    } catch (const PeerLostError&) {  // NOLINT(bugprone-empty-catch): its thread finds that too
    }
  }
  const Seconds limit = std::max(timeout, kLeastTransferTime);
  distributed::Backoff backoff(limit);
  const auto is_over = [&] {
    return std::ranges::none_of(chosen, [](const auto& own) { return own->offer != nullptr; });
  };
  lock.lock();
  if (!offer->holdings->runs.empty()) spin_until(lock, kSpinForGpu, is_over);
  while (backoff.waited() < limit &&
         !changed_.wait_for(lock, distributed::Link::kBeatPeriod, is_over)) {
    lock.unlock();
    for (const std::shared_ptr<Client>& client : chosen) client->talk.link.beat();
    runtime::interrupt_check.load()();
    lock.lock();
  }
  offer->throw_fault();
  Delivery delivery{.version = offer->version};
  delivery.failures.resize(wanted.size() - std::min(wanted.size(), chosen.size()),
                           "a receiver has ended or left");
  for (const std::shared_ptr<Client>& client : chosen) {
    if (client->state != State::kChosen) {
      ++delivery.receivers;
    } else {
      delivery.failures.push_back(client->offer
                                      ? fmt::format("a receiver took over {} s", limit.count())
                                      : client->failure);
    }
  }
  return delivery;
}

}  // namespace restride::checkpoint::weight_sync
