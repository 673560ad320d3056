#include "checkpoint/sync/sending/sender.h"

#include "checkpoint/sync/catalogs.h"
#include "distributed/bootstrap/connect.h"
#include "distributed/communicator.h"
#include "distributed/transport/nccl/nccl.h"
#include "runtime/device/interrupt.h"

namespace restride::checkpoint::weight_sync {

Sender::Sender(FunctionRef<LiveState()> collect, Venue venue, int64_t receivers,
               const std::string& config, const std::optional<Group>& group) try
    : ranks_("WeightSender", group), receivers_(receivers), probe_(distributed::random_name()) {
  ranks_.step([&] {
    RESTRIDE_CHECK(receivers >= 0, "receivers is {}; it must not be negative", receivers);
    LiveState state = collect();
    parts_ = describe_parts(state.catalog);
    holdings_ = std::make_shared<const Holdings>(LocalParts(std::move(state.catalog.live)), 1);
  });
  Json greeting = parts_;
  greeting["config"] = ranks_.is_root() ? config : "";
  greeting["probe"] = probe_;
  greeting["probe_at"] = reinterpret_cast<uintptr_t>(probe_.data());
  const bool spans_hosts = group && group->communicator()->peers().spans_hosts();
  server_ = std::make_shared<Server>(std::move(venue), ranks_, spans_hosts,
                                     encode_message("catalog", std::move(greeting)));
  server_->start();
} catch (...) {
  rethrow_within("WeightSender");
}

void Sender::close() {
  if (fork_.has_forked()) {
    // The child has none of its threads, and must not wait for them or free what they use.
    static_cast<void>(new std::shared_ptr(std::move(server_)));
    return;
  }
  const std::scoped_lock lock(mutex_);
  if (server_) std::exchange(server_, {})->stop();
  shared_events_.clear();
  holdings_.reset();
}

void Sender::update(std::optional<LiveState> state) {
  if (state) check_same_parts(parts_, describe_parts(state->catalog));
  const std::vector<Tensor>& now = state ? state->catalog.live : holdings_->parts.tensors;
  if ((!state || holdings_->parts.are_at(now)) && holdings_->are_allocated()) return;
  holdings_ = std::make_shared<const Holdings>(LocalParts(now), holdings_->generation + 1);
  shared_events_.clear();  // the parts may be on other devices now
}

Delivery Sender::send(Seconds timeout, Refresh refresh) try {
  RESTRIDE_CHECK(!fork_.has_forked(),
                 "the sender belongs to the process that this one was forked from");
  const std::scoped_lock lock(mutex_);
  RESTRIDE_CHECK(server_ != nullptr, "the sender is closed");
  try {
    ranks_.step([&] {
      RESTRIDE_CHECK(timeout.count() >= 0, "the timeout is {} s; it must not be negative",
                     timeout.count());
      update(refresh());
      holdings_->parts.current_streams();
    });
    const std::vector<std::string> ids = await_receivers(timeout);
    ++version_;
    Delivery delivery = ids.empty() ? Delivery{version_} : deliver(ids, timeout);
    server_->drop_chosen();
    return delivery;
  } catch (...) {
    server_->drop_chosen();
    throw;
  }
} catch (...) {
  rethrow_within("send");
}

std::vector<std::string> Sender::await_receivers(Seconds timeout) {
  std::string verdict;
  ranks_.step_on_root([&] {
    const auto ids = server_->choose(receivers_, timeout, [&] {
      runtime::interrupt_check.load()();
      ranks_.heartbeat();
    });
    verdict = ids ? Json(*ids).dump()
                  : fmt::format("within {} s, {}", timeout.count(),
                                server_->describe_absence(receivers_));
  });
  verdict = ranks_.broadcast(verdict);
  if (!verdict.starts_with('[')) throw TimeoutError(verdict);
  return Json::parse(verdict).get<std::vector<std::string>>();
}

Json Sender::record_events(Offer& offer) {
  const std::vector<Stream> streams = holdings_->parts.current_streams();
  Json handles = Json::array();
  if (std::ranges::all_of(streams, is_known_idle)) return handles;
  bool has_all = true;
  for (const Stream& stream : streams) {
    runtime::Queue& queue = stream.state()->queue;
    runtime::Interprocess* const ipc = interprocess_of(stream.device());
    has_all = has_all && ipc != nullptr &&
              distributed::device_failure_of([&] {
                const size_t number = handles.size();
                if (number == shared_events_.size())
                  shared_events_.push_back(ipc->make_event(stream.device().index));
                shared_events_[number]->record(queue);
                handles.push_back({{"bytes", bytes_json(shared_events_[number]->handle())}});
              }).empty();
    offer.events.push_back(queue.record(/*timed=*/false));
  }
  return has_all ? handles : Json();
}

Delivery Sender::deliver(std::span<const std::string> ids, Seconds timeout) {
  const std::shared_ptr<Offer> offer = Offer::make(version_, holdings_);
  const std::unique_ptr<Offer, void (*)(Offer*)> closing(offer.get(),
                                                         [](Offer* own) { own->close(); });
  const Json body = {{"version", version_},
                     {"generation", holdings_->generation},
                     {"name", offer->name},
                     {"events", record_events(*offer)}};
  return server_->serve(offer, encode_message("offer", body), ids, timeout);
}

}  // namespace restride::checkpoint::weight_sync
