#include "comm/host_exchange.h"

#include <algorithm>
#include <cstring>

#include "core/small_buffer.h"
#include "runtime/runtime.h"

namespace restride {
namespace {

constexpr int64_t kStampBytes = 64;
const CompiledStep kNoStep;

/// What the ranks' stamps of one step add up to.
struct Verdict {
  explicit Verdict(const Stamp& own) : sum(own), common_flags(own.flags) {}

  void add(const Stamp& other) {
    differs |= other.signature != sum.signature;
    sum.balance += other.balance;
    sum.flags |= other.flags;
    common_flags &= other.flags;
  }
  bool any(Stamp::Flag flag) const { return (sum.flags & flag) != 0; }
  bool agrees() const { return !differs && sum.balance == 0 && !any(Stamp::kRefuses); }

  Stamp sum;
  uint32_t common_flags;
  bool differs = false;
};

std::byte* bytes_of(const Tensor& buffer) { return static_cast<std::byte*>(buffer.data_ptr()); }

}  // namespace

class HostExchange::Run {
 public:
  Run(HostExchange& owner, std::string_view op, std::span<std::byte* const> tensors, Stamp stamp)
      : owner_(owner),
        peers_(owner.peers_),
        segment_(peers_.segment()),
        own_(peers_.member_of(peers_.rank())),
        op_(op),
        tensors_(tensors),
        stamp_(stamp) {}

  bool run(const CompiledPhase& phase) {
    phase_ = &phase;
    if (phase.single_copy) {
      const Verdict offers = offer(*phase.single_copy);
      if (!agrees_) return false;
      const bool all_offer = (offers.common_flags & Stamp::kOffersAddresses) != 0;
      if (all_offer && read_directly(*phase.single_copy)) return true;
    }
    for (size_t i = 0;;) {
      const CompiledStep& step = i < phase.steps.size() ? phase.steps[i] : kNoStep;
      ++owner_.step_;
      if (step.streamed_pack.empty()) {
        launch(step.pack);
      } else {
        owner_.stores_.run(step.packed_bytes,
                           [&](bool streams) { launch(streams ? step.streamed_pack : step.pack); });
      }
      const Verdict verdict =
          meet(step, i + 1 < phase.steps.size() ? Stamp::kHasMore : Stamp::kNone);
      if (!agrees_) return false;
      // Another rank hoped for a single copy, and packed nothing.
      if (verdict.any(Stamp::kOffersAddresses)) continue;
      launch(step.unpack);
      if (!verdict.any(Stamp::kHasMore)) return true;
      ++i;
    }
  }

 private:
  struct Flight {
    int peer;
    std::unique_ptr<Transport::Request> request;
  };

  const Tensor& box(std::vector<std::optional<Tensor>>& boxes, int peer) const {
    if (!boxes[peer]) boxes[peer] = zeros({kStampBytes + peers_.cell_bytes(false)}, DType::kUInt8);
    return *boxes[peer];
  }

  std::byte* cell_to(int peer) const {
    const int member = peers_.member_of(peer);
    if (member < 0) return bytes_of(box(owner_.outboxes_, peer)) + kStampBytes;
    return segment_.slot(own_, owner_.step_) + (phase_->is_shared ? 0 : peers_.cell_offset(member));
  }

  std::byte* cell_from(int peer) const {
    const int member = peers_.member_of(peer);
    if (member < 0) return bytes_of(box(owner_.inboxes_, peer)) + kStampBytes;
    return segment_.slot(member, owner_.step_) + (phase_->is_shared ? 0 : peers_.cell_offset(own_));
  }

  std::byte* address_of(int buffer) const {
    const int cell = buffer - static_cast<int>(tensors_.size());
    if (cell < 0) return tensors_[buffer];
    return cell % 2 == 0 ? cell_to(cell / 2) : cell_from(cell / 2);
  }

  void launch(const std::vector<Batch>& batches) const {
    for (const Batch& batch : batches) {
      SmallBuffer<std::byte*> addresses(batch.windows.size());
      std::ranges::transform(batch.windows, addresses.data(), [&](const Batch::Window& window) {
        return address_of(window.buffer) + window.offset_bytes;
      });
      owner_.queue_.launch({op_, batch.compiled, {}, addresses.span()});
    }
  }

  Verdict offer(const CompiledStep& step) {
    ++owner_.step_;
    for (const Stretch& send : step.sends) {
      const std::byte* const address = tensors_[send.buffer] + send.offset_bytes;
      std::memcpy(cell_to(send.peer), static_cast<const void*>(&address), sizeof(address));
    }
    return meet(kNoStep, Stamp::kOffersAddresses);
  }

  /// False on all ranks if one could not: the probe does not speak for pages that a driver maps.
  bool read_directly(const CompiledStep& step) {
    // First, because it leaves this rank's input in the cache for those that read it too.
    launch(step.unpack);
    // Each rank starts with its neighbour, so that they do not all lock one's page tables.
    const auto first = std::ranges::find_if(
        step.receives, [&](const Stretch& from) { return from.peer > peers_.rank(); });
    bool has_read = true;
    for (size_t i = 0; i < step.receives.size(); ++i) {
      const Stretch& from =
          step.receives[(first - step.receives.begin() + i) % step.receives.size()];
      uint64_t address = 0;
      std::memcpy(&address, cell_from(from.peer), sizeof(address));
      has_read &= segment_.read(peers_.member_of(from.peer), address,
                                tensors_[from.buffer] + from.offset_bytes, from.size_bytes);
    }
    // Nobody may change its input before this. It also shows that no sender had given up.
    ++owner_.step_;
    if (meet(kNoStep, has_read ? Stamp::kNone : Stamp::kRefuses).any(Stamp::kRefuses)) return false;
    ++owner_.num_single_copies_;
    return true;
  }

  Verdict meet(const CompiledStep& step, uint32_t flags) {
    Stamp stamp = stamp_;
    stamp.flags |= flags;
    Verdict verdict(stamp);
    // A rank that has beaten needs nothing more, so one that is gone before then is a fault.
    if (peers_.spans_hosts()) cross_hosts(step, stamp, verdict);
    Segment::Beat& own = segment_.beat(own_, owner_.step_);
    own.stamp = stamp;
    own.step = owner_.step_;
    segment_.on_beats().wake(own.step);

    Patience patience(peers_.timeout());
    const int count = segment_.sizes().members;
    for (int i = 0; i < count; ++i) __builtin_prefetch(&segment_.beat(i, owner_.step_));
    for (int i = 0; i < count; ++i) {
      if (i == own_) continue;
      Segment::Beat& beat = segment_.beat(i, owner_.step_);
      for (uint32_t seen = 0; (seen = beat.step.load(std::memory_order_acquire)) != owner_.step_;) {
        if (!patience.spin()) sleep_on(beat, seen, patience);
      }
      __builtin_prefetch(cell_from(peers_.members()[i]));
      verdict.add(beat.stamp);
    }
    if (is_first_) agrees_ = verdict.agrees();
    is_first_ = false;
    return verdict;
  }

  void sleep_on(Segment::Beat& beat, uint32_t seen, Patience& patience) {
    segment_.on_beats().sleep(beat.step, seen);
    if (beat.step == owner_.step_) return;
    const bool is_late = patience.has_run_out();
    peers_.check_usable(op_);
    // In this order: a rank may leave as soon as all have beaten.
    const std::optional<int> gone = peers_.find_gone();
    std::vector<int> missing;
    for (const int rank : peers_.members()) {
      if (segment_.beat(peers_.member_of(rank), owner_.step_).step != owner_.step_) {
        missing.push_back(rank);
      }
    }
    if (missing.empty()) return;
    if (gone) peers_.lose(op_, *gone);
    if (is_late) peers_.time_out(op_, missing);
  }

  /// In the first step every rank hears from every other, and later only from those with data.
  void cross_hosts(const CompiledStep& step, const Stamp& stamp, Verdict& verdict) {
    std::vector<int64_t> sent(peers_.size(), 0);
    std::vector<bool> hears(peers_.size(), is_first_);
    for (const Stretch& receive : step.receives) hears[receive.peer] = true;
    for (const Stretch& send : step.sends) {
      sent[send.peer] = send.size_bytes;
      if (!phase_->is_shared) continue;
      for (const int reader : phase_->readers) sent[reader] = send.size_bytes;
      std::memcpy(bytes_of(box(owner_.outboxes_, send.peer)) + kStampBytes, cell_to(send.peer),
                  send.size_bytes);
    }
    std::memcpy(bytes_of(box(owner_.outboxes_, peers_.rank())), &stamp, sizeof(stamp));
    std::vector<Flight> flights;
    constexpr auto kChannel = Peers::Channel::kCollectives;
    for (int peer = 0; peer < peers_.size(); ++peer) {
      if (peers_.member_of(peer) >= 0) continue;
      if (hears[peer])
        flights.push_back({peer, peers_.recv(box(owner_.inboxes_, peer), peer, kChannel)});
      if (sent[peer] == 0 && !is_first_) continue;
      const Tensor& outbox = box(owner_.outboxes_, phase_->is_shared ? peers_.rank() : peer);
      if (!phase_->is_shared) std::memcpy(bytes_of(outbox), &stamp, sizeof(stamp));
      flights.push_back(
          {peer, peers_.send(outbox.slice(0, 0, kStampBytes + sent[peer]), peer, kChannel)});
    }
    land(flights);
    for (int peer = 0; is_first_ && peer < peers_.size(); ++peer) {
      if (peers_.member_of(peer) >= 0) continue;
      Stamp other;
      std::memcpy(&other, bytes_of(*owner_.inboxes_[peer]), sizeof(other));
      other.flags &= ~Stamp::kHasMore;
      verdict.add(other);
    }
  }

  void land(std::vector<Flight>& flights) {
    Patience patience(peers_.timeout());
    while (!flights.empty()) {
      if (peers_.wait(op_, *flights.back().request, flights.back().peer, kNap)) {
        flights.pop_back();
        continue;
      }
      const bool is_late = patience.has_run_out();
      peers_.check_usable(op_);
      if (const std::optional<int> gone = peers_.find_gone()) peers_.lose(op_, *gone);
      std::erase_if(flights, [&](const Flight& flight) {
        return peers_.wait(op_, *flight.request, flight.peer, Seconds(0));
      });
      std::vector<int> missing;
      for (const Flight& flight : flights) {
        if (missing.empty() || missing.back() != flight.peer) missing.push_back(flight.peer);
      }
      if (is_late && !missing.empty()) peers_.time_out(op_, missing);
    }
  }

  HostExchange& owner_;
  Peers& peers_;
  const Segment& segment_;
  int own_;
  std::string_view op_;
  std::span<std::byte* const> tensors_;
  Stamp stamp_;
  const CompiledPhase* phase_ = nullptr;
  bool is_first_ = true;
  bool agrees_ = true;
};

HostExchange::HostExchange(Peers& peers)
    : peers_(peers),
      queue_(Runtime::cpu().default_stream(0).queue),
      outboxes_(peers.spans_hosts() ? peers.size() : 0),
      inboxes_(outboxes_.size()) {}

bool HostExchange::run(std::string_view op, const ExchangeProgram& program,
                       std::span<std::byte* const> tensors, Stamp stamp) {
  peers_.check_usable(op);
  try {
    Run run(*this, op, tensors, stamp);
    return std::ranges::all_of(program.phases,
                               [&](const CompiledPhase& phase) { return run.run(phase); });
  } catch (...) {
    peers_.abandon(op);
    throw;
  }
}

}  // namespace restride
