#include "comm/peers.h"

#include <algorithm>
#include <bit>

#include "core/settings.h"

namespace restride {

using State = Segment::State;

Peers::Peers(std::string_view op, Roster roster, FunctionRef<void(int rank)> check_coming)
    : roster_(std::move(roster)), member_of_(size(), -1) {
  for (int i = 0; i < size(); ++i) {
    if (roster_.hosts[i] != roster_.hosts[rank()]) continue;
    member_of_[i] = static_cast<int>(members_.size());
    members_.push_back(i);
  }
  const int count = static_cast<int>(members_.size());
  RESTRIDE_CHECK(count <= kMaxRanksOnHost, "{}: {} ranks are on one host; the most is {}", op,
                 count, kMaxRanksOnHost);
  const GroupTuning& tuning = roster_.tuning;
  const int64_t slot_bytes = spans_hosts() ? tuning.network_slot_bytes : tuning.slot_bytes;
  const auto share = std::bit_floor(static_cast<uint64_t>(slot_bytes / std::max(size() - 1, 1)));
  cell_bytes_ = std::clamp(static_cast<int64_t>(share), tuning.least_cell_bytes, kMiB);
  shared_bytes_ = spans_hosts() ? cell_bytes_ : slot_bytes;
  const Segment::Sizes sizes{count, std::max(cell_offset(count), shared_bytes_ + 320),
                             tuning.fragment_bytes / (count > 32 ? 8 : 1)};
  attachment_ = attach({op, roster_.name, members_, member_of(rank()), sizes, roster_.timeout,
                        settings().single_copy && !spans_hosts(), check_coming});
}

std::unique_ptr<Transport::Request> Peers::send(const Tensor& buffer, int peer, Channel channel) {
  return roster_.transport->send(buffer, roster_.transport_ranks[peer],
                                 roster_.first_tags[peer] + static_cast<int>(channel));
}

std::unique_ptr<Transport::Request> Peers::recv(const Tensor& buffer, int peer, Channel channel) {
  return roster_.transport->recv(buffer, roster_.transport_ranks[peer],
                                 roster_.first_tags[rank()] + static_cast<int>(channel));
}

bool Peers::wait(std::string_view op, Transport::Request& request, int peer, Seconds most) {
  try {
    return request.wait(most);
  } catch (const PeerLostError& error) {
    // It may only have left because it lost one of this host's ranks.
    if (const std::optional<int> gone = find_gone()) lose(op, *gone);
    give_up<PeerLostError>(op, peer, fmt::format("rank {} is lost ({})", peer, error.what()));
  }
}

bool Peers::is_gone(int rank) const {
  const int i = member_of(rank);
  return i >= 0 && (segment().member(i).state != State::kPresent || !segment().is_alive(i));
}

bool Peers::has_closed(int rank) const {
  return member_of(rank) >= 0 && segment().member(member_of(rank)).state == State::kClosed;
}

std::optional<int> Peers::find_gone() const {
  std::optional<int> gone;
  for (const int other : members_) {
    if (other == rank() || !is_gone(other)) continue;
    // One that had no time to say why is the cause of the others' leaving.
    if (segment().member(member_of(other)).state == State::kPresent) return other;
    if (!gone || has_closed(*gone)) gone = other;
  }
  return gone;
}

template <class Exception>
void Peers::give_up(std::string_view op, int culprit, const std::string& reason) {
  leave(std::is_same_v<Exception, TimeoutError> ? State::kTimedOut : State::kLostPeer, culprit,
        reason);
  fail<Exception>("{}: {}", op, reason);
}

void Peers::lose(std::string_view op, int gone) {
  const Segment::Member& member = segment().member(member_of(gone));
  const State state = member.state;
  const int culprit = member.culprit;
  if (state == State::kTimedOut && culprit != rank()) {
    give_up<TimeoutError>(
        op, culprit,
        fmt::format("rank {} did not arrive, and rank {} gave up on it after {} s", culprit, gone,
                    timeout().count()));
  }
  if (state == State::kLostPeer && culprit != rank()) {
    give_up<PeerLostError>(op, culprit,
                           fmt::format("rank {} is lost, and rank {} has left", culprit, gone));
  }
  const char* const how = state == State::kPresent    ? "its process has ended"
                          : state == State::kTimedOut ? "it gave up waiting for this rank"
                                                      : "it has left the group";
  give_up<PeerLostError>(op, gone, fmt::format("rank {} is lost: {}", gone, how));
}

void Peers::time_out(std::string_view op, std::span<const int> missing) {
  give_up<TimeoutError>(op, missing[0],
                        fmt::format("{} did not arrive before the timeout of {} s",
                                    name_ranks(missing), timeout().count()));
}

void Peers::abandon(std::string_view op) {
  leave(State::kClosed, rank(), fmt::format("the group is unusable: {} was cut short", op));
}

void Peers::close() {
  if (!fork_.has_forked()) leave(State::kClosed, rank(), "the group is closed");
}

void Peers::leave(State state, int culprit, std::string reason) {
  const std::scoped_lock lock(mutex_);
  if (has_failed_.exchange(true)) return;
  reason_ = std::move(reason);
  Segment::Member& self = segment().member(member_of(rank()));
  self.culprit = culprit;
  self.state = state;
}

void Peers::throw_unusable(std::string_view op) const {
  if (fork_.has_forked()) fail<Error>("{}: the group belongs to the parent of this fork", op);
  const std::scoped_lock lock(mutex_);
  const State state = segment().member(member_of(rank())).state;
  if (state == State::kLostPeer) fail<PeerLostError>("{}: {}", op, reason_);
  if (state == State::kTimedOut) fail<TimeoutError>("{}: in an earlier call, {}", op, reason_);
  fail<Error>("{}: {}", op, reason_);
}

}  // namespace restride
