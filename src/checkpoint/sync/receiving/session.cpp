#include "checkpoint/sync/receiving/session.h"

#include <algorithm>

#include "checkpoint/models/shapes.h"
#include "distributed/transport/waiting.h"

namespace restride::checkpoint::weight_sync {

Session::Session(std::vector<std::shared_ptr<Conversation>> talks, const Wish& wish,
                 const Venue& venue, uint64_t spread)
    : venue_(venue), spread_(spread) {
  std::vector<Message> catalogs;
  for (std::shared_ptr<Conversation>& talk : talks) {
    catalogs.push_back(talk->expect("catalog"));
    sources_.emplace_back(std::move(talk), catalogs.back());
  }
  try {
    plan(wish, catalogs);
  } catch (const ValueError& error) {
    tell_failure(error);
    throw;
  }
}

/// For the sender's own message, when it has waited in vain.
void Session::tell_failure(const std::exception& error) {
  std::string why = std::string(error.what()).substr(0, 1000);
  std::ranges::replace(why, '\n', ' ');
  try {
    sources_[0].talk->say("failed", {{"why", why}});
  } catch (const PeerLostError&) {  // NOLINT(bugprone-empty-catch): ours is the news
  }
}

void Session::plan(const Wish& wish, std::span<const Message> catalogs) {
  std::vector<bool> is_near;
  is_near.reserve(sources_.size());
  for (const Source& source : sources_) is_near.push_back(source.talk->is_local);
  sender_ = merge_catalogs(catalogs, is_near, spread_, venue_.address);
  sender_.catalog.select(wish.select);
  const ModelConfig theirs("the sender's config", wish.config ? "" : catalogs[0].text("config"));
  const ModelConfig& config = wish.config ? *wish.config : theirs;
  if (wish.config) check_shapes(sender_.catalog, config);
  const Mapping mapping(sender_.catalog, config, mapping_options("receive", wish.where));
  LiveState state("receive");
  state.catalog = wish.state.catalog.copy();
  state.plain = wish.state.plain;
  state.ties = wish.state.ties;
  match_state(state, mapping, config, wish.where.rank, venue_.address);
  waves_ = plan_pull(sender_, mapping.catalog(), state.catalog, streams_);
  range_check_.emplace(mapping.catalog(), state.catalog, streams_);
}

bool Session::await_offer(std::optional<Seconds> timeout, Seconds patience) {
  Conversation& first = *sources_[0].talk;
  for (const Source& source : sources_) source.talk->link.set_patience(std::nullopt);
  first.say("ready");
  distributed::Backoff backoff(Seconds(0));
  first.spin(std::min(timeout.value_or(kSpinForPeer), kSpinForPeer));
  std::optional<Message> offer;
  while (!offer && (!timeout || backoff.waited() < *timeout)) {
    offer = first.listen(
        timeout ? std::clamp(*timeout - backoff.waited(), Seconds(0), distributed::kPollPeriod)
                : distributed::kPollPeriod);
  }
  first.link.set_patience(patience);
  if (!offer) {
    // The sender may have counted on us already, and then answers with its offer.
    first.say("withdraw");
    offer = first.next();
    if (offer->is("withdrawn")) return false;
  }
  if (!offer->is("offer")) offer->refuse(member(offer->body, "is"));
  bool has_moved = sources_[0].take_offer(std::move(*offer));
  for (Source& source : std::span(sources_).subspan(1)) {
    source.talk->link.set_patience(patience);
    has_moved |= source.take_offer(source.talk->expect("offer"));
    if (source.version != sources_[0].version)
      fail<Error>("the sender's ranks offer different versions");
  }
  if (has_moved) pull_.reset();
  return true;
}

int64_t Session::take(bool& is_mixed) {
  if (!pull_) {
    for (size_t rank = 0; rank < sources_.size(); ++rank)
      sources_[rank].locate_parts(sender_.num_parts[rank]);
    pull_.emplace(waves_, sender_, sources_, venue_, streams_);
  }
  const auto before_writing = [&] {
    // After a stall, the offer may be long gone. The state then keeps the version that it has.
    for (const Source& source : sources_) {
      if (source.talk->link.has_hung_up()) source.talk->check();
    }
    is_mixed = true;
  };
  try {
    pull_->run(spread_, before_writing);
    range_check_->enqueue(streams_);
    // It wakes the threads that will answer.
    for (const Source& source : sources_) source.talk->link.beat();
  } catch (...) {
    streams_.wait();
    throw;
  }
  streams_.wait();
  // A rank says "whole" only if its trainer cannot have written since the offer.
  for (const Source& source : sources_) source.talk->say("done");
  for (Source& source : sources_) {
    source.talk->expect("whole");
    source.own_offer.reset();
  }
  is_mixed = false;
  range_check_->judge();
  return sources_[0].version;
}

}  // namespace restride::checkpoint::weight_sync
