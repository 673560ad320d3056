#include "distributed/transport/shm/lockstep.h"

#include <algorithm>
#include <cstring>

#include "core/small_buffer.h"
#include "distributed/transport/shm/relay.h"
#include "plan/schedule/rounds.h"
#include "runtime/device/runtime.h"

namespace restride::distributed {
namespace {

const plan::Transfer kNoTransfer;

/// What a cell holds in place of a message that may be read where it is.
struct Whereabouts {
  uint64_t address;
  int64_t heap_offset;
};

}  // namespace

class Lockstep::Run {
 public:
  Run(Lockstep& owner, std::string_view op, Digest digest)
      : owner_(owner),
        peers_(owner.peers_),
        segment_(peers_.segment()),
        own_(peers_.member_of(peers_.rank())),
        op_(op),
        digest_(digest) {}

  bool agree() {
    ++owner_.round_;
    meet(kNoTransfer, Digest::kNone);
    return agrees_;
  }

  bool run(const runtime::CompiledSchedule& schedule, std::span<std::byte* const> buffers,
           const std::shared_ptr<runtime::Storage>& scratch) {
    schedule_ = &schedule;
    buffers_ = buffers;
    // A native phase has no rounds if this rank's piece is empty, but then it is not the first.
    const std::vector<plan::RoundSteps>& first = schedule.phases[0].rounds;
    launch(0, first.empty() ? 0 : first[0].begin);
    return std::ranges::all_of(schedule.phases, [&](const plan::PhaseSteps& phase) {
      phase_ = &phase;
      return phase.is_native ? run_native(scratch) : run_rounds();
    });
  }

 private:
  const plan::Transfer& transfer_of(const plan::RoundSteps& round) const {
    return *std::get_if<plan::Transfer>(&schedule_->steps[round.transfer].action);
  }

  bool run_rounds() {
    if (phase_->single_copy || (phase_->mapped && owner_.heap_.is_used())) {
      const uint32_t offers = offer(transfer_of(*phase_->mapped));
      if (!agrees_) return false;
      if ((offers & Digest::kOffersHeap) != 0) return read_heaps(*phase_->mapped);
      if ((offers & Digest::kOffersAddresses) != 0 && read_directly(*phase_->single_copy))
        return true;
    }
    const std::vector<plan::RoundSteps>& rounds = phase_->rounds;
    for (size_t i = 0;;) {
      ++owner_.round_;
      const plan::RoundSteps* const round = i < rounds.size() ? &rounds[i] : nullptr;
      if (round != nullptr) pack(*round);
      const Verdict verdict = meet(round != nullptr ? transfer_of(*round) : kNoTransfer,
                                   i + 1 < rounds.size() ? Digest::kHasMore : Digest::kNone);
      if (!agrees_) return false;
      // Some rank's cells have not travelled, so all do the round again.
      if (verdict.any(Digest::kOffersAddresses) || verdict.any(Digest::kOffersHeap) ||
          verdict.any(Digest::kHoldsBack)) {
        continue;
      }
      if (round != nullptr) launch(round->transfer + 1, round->end);
      if (!verdict.any(Digest::kHasMore)) return true;
      ++i;
    }
  }

  bool run_native(const std::shared_ptr<runtime::Storage>& scratch) {
    if (is_first_ && !agree()) return false;
    for (const plan::RoundSteps& round : phase_->rounds) {
      std::unique_ptr<Transport::Summer>& summer = owner_.summers_[phase_->peers];
      if (!summer) summer = peers_.make_summer(phase_->peers);
      const auto& call = std::get<plan::NativeCollective>(schedule_->steps[round.transfer].action);
      launch(round.begin, round.transfer);
      const Tensor values =
          Tensor::wrap(address_of(call.input.begin), {call.input.size_bytes / itemsize(call.dtype)},
                       call.dtype, {.owner = scratch});
      const std::unique_ptr<Transport::Request> request = summer->sum(values);
      for (Backoff backoff(peers_.timeout()); !peers_.wait(op_, *request, -1, kPollPeriod);) {
        if (is_late(backoff)) peers_.time_out(op_, phase_->peers, /*is_one_of=*/true);
      }
      launch(round.transfer + 1, round.end);
    }
    return true;
  }

  std::byte* box(std::vector<std::optional<Tensor>>& boxes, int peer) const {
    if (!boxes[peer]) boxes[peer] = empty({kHeaderBytes + peers_.cell_bytes(false)}, DType::kUInt8);
    return static_cast<std::byte*>(boxes[peer]->data_ptr()) + kHeaderBytes;
  }

  bool is_shared() const { return phase_ != nullptr && phase_->is_shared; }

  std::byte* cell_to(int peer) const {
    const int member = peers_.member_of(peer);
    if (member < 0) return box(owner_.outboxes_, peer);
    return segment_.slot(own_, owner_.round_) + (is_shared() ? 0 : peers_.cell_offset(member));
  }

  std::byte* cell_from(int peer) const {
    const int member = peers_.member_of(peer);
    if (member < 0 || reads_heaps_) return owner_.remote_cells_[peer];
    return segment_.slot(member, owner_.round_) + (is_shared() ? 0 : peers_.cell_offset(own_));
  }

  std::byte* address_of(plan::Address address) const {
    const plan::Cells cells{static_cast<int>(buffers_.size())};
    if (!cells.contains(address.buffer)) return buffers_[address.buffer] + address.offset_bytes;
    const int peer = cells.peer_of(address.buffer);
    return (cells.is_outgoing(address.buffer) ? cell_to(peer) : cell_from(peer)) +
           address.offset_bytes;
  }

  void launch(size_t begin, size_t end, bool is_non_temporal = false) const {
    for (size_t i = begin; i < end; ++i) {
      const plan::RunPlan& run = *std::get_if<plan::RunPlan>(&schedule_->steps[i].action);
      SmallBuffer<std::byte*> addresses(run.bases.size());
      std::ranges::transform(run.bases, addresses.data(),
                             [&](plan::Address a) { return address_of(a); });
      const int plan = is_non_temporal ? *run.non_temporal_plan : run.plan;
      owner_.queue_.launch({op_, schedule_->plans[plan], {}, addresses.span()});
    }
  }

  void pack(const plan::RoundSteps& round) {
    const auto* const first = std::get_if<plan::RunPlan>(&schedule_->steps[round.begin].action);
    if (first == nullptr || !first->non_temporal_plan) return launch(round.begin, round.transfer);
    int64_t size_bytes = 0;
    for (const plan::Message& send : transfer_of(round).sends) size_bytes += send.bytes.size_bytes;
    owner_.stores_.run(size_bytes, [&](bool is_non_temporal) {
      launch(round.begin, round.transfer, is_non_temporal);
    });
  }

  /// Says where this rank's messages are, and gives the ways to read them that all ranks offer.
  uint32_t offer(const plan::Transfer& transfer) {
    const SharedHeap& heap = owner_.heap_;
    bool is_in_heap = heap.is_used();
    for (const auto& [peer, bytes] : transfer.sends) {
      is_in_heap = is_in_heap && heap.offset_of(address_of(bytes.begin), bytes.size_bytes);
    }
    if (!is_in_heap && !phase_->single_copy) return Digest::kNone;
    ++owner_.round_;
    for (const auto& [peer, bytes] : transfer.sends) {
      const std::byte* const address = address_of(bytes.begin);
      const Whereabouts message{reinterpret_cast<uintptr_t>(address),
                                is_in_heap ? *heap.offset_of(address, bytes.size_bytes) : 0};
      std::memcpy(cell_to(peer), &message, sizeof(message));
    }
    return meet(kNoTransfer, (is_in_heap ? Digest::kOffersHeap : Digest::kNone) |
                                 (phase_->single_copy ? Digest::kOffersAddresses : Digest::kNone))
        .common_flags;
  }

  Whereabouts offered_by(int peer) const {
    Whereabouts message{};
    std::memcpy(&message, cell_from(peer), sizeof(message));
    return message;
  }

  bool read_heaps(const plan::RoundSteps& round) {
    for (const auto& [peer, bytes] : transfer_of(round).receives) {
      owner_.remote_cells_[peer] =
          owner_.heap_.map(peers_.member_of(peer), offered_by(peer).heap_offset, bytes.size_bytes);
    }
    reads_heaps_ = true;
    launch(round.transfer + 1, round.end);
    reads_heaps_ = false;
    // Nobody may change its input before this. It also shows that no sender had given up.
    ++owner_.round_;
    meet(kNoTransfer, Digest::kNone);
    ++owner_.num_heap_reads_;
    return true;
  }

  /// The kernel's copy writes through the cache, which first reads each line of the destination. So
  /// a long message goes by way of a buffer that stays in the cache, and is stored past it.
  bool read_message(int peer, const plan::ByteRange& bytes) {
    const int member = peers_.member_of(peer);
    const uint64_t from = offered_by(peer).address;
    std::byte* const to = address_of(bytes.begin);
    const int64_t chunk_bytes = peers_.layout().tuning.bounce_bytes;
    const bool is_long = bytes.size_bytes >= 16 * chunk_bytes;
    int64_t done = 0;
    for (; is_long && done + chunk_bytes <= bytes.size_bytes; done += chunk_bytes) {
      const Bounce& bounce = owner_.bounce();
      const std::array addresses = {to + done, bounce.memory->data};
      if (!segment_.read(member, from + done, addresses[1], chunk_bytes)) return false;
      owner_.queue_.launch({op_, bounce.store, {}, addresses});
    }
    return segment_.read(member, from + done, to + done, bytes.size_bytes - done);
  }

  /// False on all ranks if one could not: the probe does not speak for pages that a driver maps.
  bool read_directly(const plan::RoundSteps& round) {
    // First, because it leaves this rank's input in the cache for those that read it too.
    launch(round.transfer + 1, round.end);
    const std::vector<plan::Message>& receives = transfer_of(round).receives;
    // Each rank starts with its neighbour, so that they do not all lock one's page tables.
    const auto first = std::ranges::find_if(
        receives, [&](const plan::Message& from) { return from.peer > peers_.rank(); });
    bool has_read = true;
    for (size_t i = 0; i < receives.size(); ++i) {
      const auto& [peer, bytes] = receives[(first - receives.begin() + i) % receives.size()];
      has_read &= read_message(peer, bytes);
    }
    // As after reading the heaps.
    ++owner_.round_;
    if (meet(kNoTransfer, has_read ? Digest::kNone : Digest::kRefuses).any(Digest::kRefuses)) {
      return false;
    }
    ++owner_.num_single_copies_;
    return true;
  }

  Verdict meet(const plan::Transfer& transfer, uint32_t flags) {
    Digest digest = digest_;
    digest.flags |= flags;
    // Before the flag: a rank that has raised it may leave, so one that is gone before is a fault.
    if (peers_.spans_hosts() && !send_to_other_hosts(transfer)) digest.flags |= Digest::kHoldsBack;
    segment_.flag(own_, owner_.round_).digest = digest;
    raise_flag(own_);

    Verdict verdict(digest);
    Backoff backoff(peers_.timeout());
    const int count = segment_.sizes().members;
    for (int i = 0; i < count; ++i) __builtin_prefetch(&segment_.flag(i, owner_.round_));
    for (int i = 0; i < count; ++i) {
      if (i == own_) continue;
      const Digest& other = await_flag(i, backoff);
      __builtin_prefetch(cell_from(peers_.members()[i]));
      verdict.add(Verdict(other));
    }
    if (peers_.spans_hosts()) relay(verdict);
    if (is_first_) agrees_ = verdict.agrees();
    is_first_ = false;
    return verdict;
  }

  void raise_flag(int i) const {
    Segment::SequenceFlag& flag = segment_.flag(i, owner_.round_);
    flag.round = owner_.round_;
    segment_.on_flags().wake(flag.round);
  }

  const Digest& await_flag(int i, Backoff& backoff) {
    Segment::SequenceFlag& flag = segment_.flag(i, owner_.round_);
    for (uint32_t seen = 0; (seen = flag.round.load(std::memory_order_acquire)) != owner_.round_;) {
      if (!backoff.spin()) sleep_on(flag, seen, backoff);
    }
    return flag.digest;
  }

  void sleep_on(Segment::SequenceFlag& flag, uint32_t seen, Backoff& backoff) {
    segment_.on_flags().sleep(flag.round, seen);
    if (flag.round == owner_.round_) return;
    const bool has_run_out = backoff.has_run_out();
    owner_.mailbox_.move_without_thread();
    peers_.check_usable(op_);
    // In this order: a rank may leave as soon as all flags are up.
    const std::optional<int> gone = peers_.find_gone();
    if (flag.round == owner_.round_) return;
    if (gone) peers_.lose(op_, *gone);
    if (!has_run_out) return;
    std::vector<int> missing;
    for (const int rank : peers_.members()) {
      if (segment_.flag(peers_.member_of(rank), owner_.round_).round != owner_.round_) {
        missing.push_back(rank);
      }
    }
    // With all flags up, it is the leader's relay that is missing.
    peers_.time_out(op_, missing.empty() ? std::vector{peers_.members()[0]} : missing);
  }

  /// False if it sent nothing, because its large cells must wait until the ranks have agreed.
  bool send_to_other_hosts(const plan::Transfer& transfer) {
    const auto is_direct = [&](const plan::Message& message) {
      return !is_shared() && peers_.member_of(message.peer) < 0 &&
             message.bytes.size_bytes > peers_.relayed_cell_bytes();
    };
    if (is_first_ && (std::ranges::any_of(transfer.sends, is_direct) ||
                      std::ranges::any_of(transfer.receives, is_direct))) {
      return false;
    }
    constexpr auto kChannel = Peers::Channel::kCollectives;
    Relay relay(peers_);
    std::vector<NetworkRequest> requests;
    for (const plan::Message& message : transfer.receives) {
      const int peer = message.peer;
      if (is_direct(message)) {
        owner_.remote_cells_[peer] = box(owner_.inboxes_, peer);
        requests.push_back(peers_.recv(*owner_.inboxes_[peer], peer, kChannel));
      } else if (peers_.member_of(peer) < 0) {
        relay.expect(peers_.host_of(peer));
      }
    }
    for (const plan::Message& message : transfer.sends) {
      const int peer = message.peer;
      const std::span cell(cell_to(peer), message.bytes.size_bytes);
      if (is_shared()) {
        for (const int host : peers_.other_hosts_of(phase_->peers)) {
          relay.put(host, Relay::kAllReaders, cell);
        }
      } else if (is_direct(message)) {
        const Tensor used = owner_.outboxes_[peer]->slice(0, 0, kHeaderBytes + std::ssize(cell));
        requests.push_back(peers_.send(used, peer, kChannel));
      } else if (peers_.member_of(peer) < 0) {
        relay.put(peers_.host_of(peer), peer, cell);
      }
    }
    complete(requests, /*is_between_leaders=*/false);
    return true;
  }

  /// The leader has a second flag, after the members' own, which says that the bundles are in.
  void relay(Verdict& verdict) {
    Relay relay(peers_);
    if (own_ == 0) {
      relay.swap(owner_.round_, verdict, is_first_, [&](std::vector<NetworkRequest>& requests) {
        complete(requests, /*is_between_leaders=*/true);
      });
      raise_flag(segment_.sizes().members);
    } else {
      Backoff backoff(peers_.timeout() + 2 * kGracePeriod);
      await_flag(segment_.sizes().members, backoff);
    }
    if (is_first_) relay.add_verdicts(verdict);
    relay.find_cells(owner_.round_, owner_.remote_cells_);
  }

  void complete(std::vector<NetworkRequest>& requests, bool is_between_leaders) {
    // Another host's leader gets time to say which of its ranks it has given up on.
    Backoff backoff(peers_.timeout() + (is_between_leaders ? kGracePeriod : Seconds(0)));
    for (NetworkRequest& request : requests) {
      while (!peers_.wait(op_, request, kPollPeriod)) {
        if (!is_late(backoff)) continue;
        const int peer = request.peer();
        peers_.time_out(
            op_, is_between_leaders ? peers_.ranks_on(peers_.host_of(peer)) : std::span(&peer, 1),
            /*is_one_of=*/true);
      }
    }
  }

  /// During a wait for the network. Throws if there is a reason to stop it.
  bool is_late(Backoff& backoff) {
    const bool has_run_out = backoff.has_run_out();
    owner_.mailbox_.move_without_thread();
    peers_.check_usable(op_);
    if (const std::optional<int> gone = peers_.find_failed()) peers_.lose(op_, *gone);
    return has_run_out;
  }

  static constexpr Seconds kGracePeriod{0.5};

  Lockstep& owner_;
  Peers& peers_;
  const Segment& segment_;
  int own_;
  std::string_view op_;
  Digest digest_;
  const runtime::CompiledSchedule* schedule_ = nullptr;
  std::span<std::byte* const> buffers_;
  const plan::PhaseSteps* phase_ = nullptr;
  bool is_first_ = true;
  bool agrees_ = true;
  bool reads_heaps_ = false;
};

Lockstep::Lockstep(Peers& peers, Mailbox& mailbox)
    : peers_(peers),
      mailbox_(mailbox),
      queue_(runtime::Runtime::cpu().default_stream(0).queue),
      outboxes_(peers.spans_hosts() ? peers.size() : 0),
      inboxes_(outboxes_.size()),
      remote_cells_(peers.size()),
      heap_(peers.segment(), peers.member_of(peers.rank())) {}

const Lockstep::Bounce& Lockstep::bounce() {
  if (!bounce_.store) {
    const Tensor memory = empty({peers_.layout().tuning.bounce_bytes}, DType::kUInt8);
    const auto bytes = [&](int buffer) {
      return plan::Operand::of(buffer, memory.dtype(), memory.layout());
    };
    const plan::Plan store({{memory.shape(), bytes(0), {bytes(1)}, plan::Expr()}},
                           plan::Context{0, INT64_MAX});
    bounce_ = {memory.storage(), runtime::Runtime::cpu().executor().compile(store)};
  }
  return bounce_;
}

bool Lockstep::run(std::string_view op, const runtime::CompiledSchedule& schedule,
                   std::span<std::byte* const> buffers,
                   const std::shared_ptr<runtime::Storage>& scratch, Digest digest) {
  peers_.check_usable(op);
  try {
    Run run(*this, op, digest);
    return schedule.phases.empty() ? run.agree() : run.run(schedule, buffers, scratch);
  } catch (...) {
    peers_.abandon(op);
    peers_.tell_other_hosts();
    throw;
  }
}

bool Lockstep::agree(std::string_view op, Digest digest) { return run(op, {}, {}, {}, digest); }

}  // namespace restride::distributed
