#include "distributed/transport/peers.h"

#include <algorithm>
#include <bit>
#include <map>

#include "core/numbers/typed_elements.h"
#include "core/system/settings.h"

namespace restride::distributed {

using State = Segment::State;

namespace {

struct MessageHeader {
  uint64_t group_id = 0;
  /// Any other says that the sender has left, and the message has nothing else.
  State state = State::kPresent;
  int32_t culprit = 0;
};
static_assert(sizeof(MessageHeader) <= kHeaderBytes);

}  // namespace

Peers::Peers(std::string_view op, GroupLayout layout, FunctionRef<void(int rank)> check_coming)
    : layout_(std::move(layout)), member_of_(size(), -1) {
  std::map<int, int> numbers;
  for (int i = 0; i < size(); ++i) {
    const auto [host, is_new] = numbers.emplace(layout_.hosts[i], num_hosts());
    if (is_new) ranks_by_host_.emplace_back();
    ranks_by_host_[host_of_.emplace_back(host->second)].push_back(i);
    if (layout_.hosts[i] != layout_.hosts[rank()]) continue;
    member_of_[i] = static_cast<int>(members_.size());
    members_.push_back(i);
  }
  const int count = static_cast<int>(members_.size());
  RESTRIDE_CHECK(count <= kMaxRanksOnHost, "{}: {} ranks are on one host; the most is {}", op,
                 count, kMaxRanksOnHost);
  choose_cell_sizes();
  const Segment::Sizes sizes{count, std::max(cell_offset(count), shared_bytes_ + 320),
                             layout_.tuning.fragment_bytes / (count > 32 ? 8 : 1),
                             spans_hosts() ? num_hosts() : 0};
  attachment_ = attach({op, layout_.name, members_, member_of(rank()), sizes, layout_.timeout,
                        settings().single_copy && !spans_hosts(), check_coming});
}

void Peers::choose_cell_sizes() {
  const GroupTuning& tuning = layout_.tuning;
  const int64_t slot_bytes = spans_hosts() ? tuning.network_slot_bytes : tuning.slot_bytes;
  const auto share = std::bit_floor(static_cast<uint64_t>(slot_bytes / std::max(size() - 1, 1)));
  cell_bytes_ = std::clamp(static_cast<int64_t>(share), tuning.least_cell_bytes, kMiB);
  shared_bytes_ = slot_bytes;
  if (!spans_hosts()) return;
  // A bundle is one message: two headers, and a header and a cell for each rank or pair of ranks.
  const auto fitting = [](int64_t cells) {
    return ((kMaxMessageBytes - 2 * kHeaderBytes) / cells - kHeaderBytes) / 64 * 64;
  };
  const int64_t most = std::ssize(std::ranges::max(ranks_by_host_, {}, &std::vector<int>::size));
  shared_bytes_ = std::min({slot_bytes, kMiB, fitting(most)});
  relayed_bytes_ =
      most == 1 ? cell_bytes_ : std::min(tuning.relayed_cell_bytes, fitting(most * most));
  // In a large group cells are small, and one that is nearly small enough is better relayed.
  if (cell_bytes_ <= 2 * relayed_bytes_) cell_bytes_ = std::min(cell_bytes_, relayed_bytes_);
}

std::vector<int> Peers::other_hosts_of(std::span<const int> ranks) const {
  std::vector<int> hosts;
  for (const int other : ranks) {
    if (member_of(other) < 0) hosts.push_back(host_of(other));
  }
  std::ranges::sort(hosts);
  hosts.erase(std::ranges::unique(hosts).begin(), hosts.end());
  return hosts;
}

Tensor Peers::shared_bytes(std::byte* data, int64_t size_bytes) const {
  return Tensor::wrap(data, {size_bytes}, DType::kUInt8, {.owner = attachment_.segment});
}

NetworkRequest Peers::send(const Tensor& buffer, int peer, Channel channel) {
  const Segment::Member& self = segment().member(member_of(rank()));
  store_unaligned(static_cast<std::byte*>(buffer.data_ptr()),
                  MessageHeader{layout_.id, self.state, self.culprit});
  NetworkRequest request(buffer, peer);
  request.request_ = layout_.transport->send(buffer, layout_.transport_ranks[peer],
                                             layout_.first_tags[peer] + static_cast<int>(channel));
  return request;
}

NetworkRequest Peers::recv(const Tensor& buffer, int peer, Channel channel) {
  NetworkRequest request(buffer, peer);
  request.tag_ = layout_.first_tags[rank()] + static_cast<int>(channel);
  request.tags_ = layout_.own_tags.get();
  request.request_ = layout_.transport->recv(buffer, layout_.transport_ranks[peer], *request.tag_);
  return request;
}

bool Peers::wait(std::string_view op, NetworkRequest& request, Seconds most) {
  const int peer = request.peer_;
  while (request.request_ && wait(op, *request.request_, peer, most)) {
    request.request_.reset();
    if (!request.tag_) break;
    const auto header =
        load_unaligned<MessageHeader>(static_cast<std::byte*>(request.buffer_.data_ptr()));
    if (header.group_id != layout_.id) {
      request.request_ =
          layout_.transport->recv(request.buffer_, layout_.transport_ranks[peer], *request.tag_);
    } else if (header.state != State::kPresent) {
      lose(op, peer, header.state, header.culprit);
    }
  }
  return !request.request_;
}

void Peers::tell_other_hosts() {
  if (member_of(rank()) != 0 || fork_.has_forked()) return;
  std::vector<NetworkRequest> requests;
  try {
    for (int host = 0; host < num_hosts(); ++host) {
      if (host == host_of(rank())) continue;
      requests.push_back(
          send(zeros({kHeaderBytes}, DType::kUInt8), ranks_on(host)[0], Channel::kCollectives));
    }
  } catch (const std::exception&) {
    return;  // they will time out
  }
}

std::unique_ptr<Transport::Summer> Peers::make_summer(std::span<const int> ranks) {
  std::vector<int64_t> theirs;
  theirs.reserve(ranks.size());
  for (const int other : ranks) theirs.push_back(layout_.transport_ranks[other]);
  return layout_.transport->make_summer(theirs, layout_.id + ranks[0]);
}

bool Peers::wait(std::string_view op, Transport::Request& request, int peer, Seconds most) {
  try {
    return request.wait(most);
  } catch (const PeerLostError& error) {
    // It may only have left because it lost one of this host's ranks.
    if (const std::optional<int> gone = find_gone()) lose(op, *gone);
    if (peer < 0)
      give_up<PeerLostError>(op, rank(), fmt::format("a rank is lost ({})", error.what()));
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

std::optional<int> Peers::find_failed() const {
  const std::optional<int> gone = find_gone();
  return gone && has_closed(*gone) ? std::nullopt : gone;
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
  lose(op, gone, state, member.culprit);
}

void Peers::lose(std::string_view op, int gone, State state, int culprit) {
  if (state == State::kTimedOut && culprit != rank()) {
    give_up<TimeoutError>(
        op, culprit,
        fmt::format("rank {} did not arrive, and rank {} gave up on it after {} s", culprit, gone,
                    timeout().count()));
  }
  if (state == State::kLostPeer && culprit != rank() && culprit != gone) {
    give_up<PeerLostError>(op, culprit,
                           fmt::format("rank {} is lost, and rank {} has left", culprit, gone));
  }
  const char* const how = state == State::kPresent    ? "its process has ended"
                          : state == State::kTimedOut ? "it gave up waiting for this rank"
                                                      : "it has left the group";
  give_up<PeerLostError>(op, gone, fmt::format("rank {} is lost: {}", gone, how));
}

void Peers::time_out(std::string_view op, std::span<const int> missing, bool is_one_of) {
  give_up<TimeoutError>(op, missing[0],
                        fmt::format("{}{} did not arrive before the timeout of {} s",
                                    is_one_of && missing.size() > 1 ? "one of " : "",
                                    name_ranks(missing), timeout().count()));
}

void Peers::abandon(std::string_view op) {
  leave(State::kAbandoned, rank(), fmt::format("the group is unusable: {} was cut short", op));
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

}  // namespace restride::distributed
