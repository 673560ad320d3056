#include "distributed/transport/pipe.h"

#include <array>

namespace restride::distributed {
namespace {

class SharedPipe final : public Pipe {
 public:
  SharedPipe(const Segment& segment, int own, int other)
      : segment_(segment),
        own_(own),
        other_(other),
        out_(segment.ring(own, other)),
        in_(segment.ring(other, own)) {}

  int64_t fragment_bytes() const override { return segment_.sizes().fragment_bytes; }
  std::byte* reserve() override {
    const bool is_full = out_.written - out_.taken == Segment::kFragments;
    return is_full ? nullptr : segment_.fragment(own_, other_, out_.written);
  }
  void commit(int64_t /*size_bytes*/) override { advance(out_.written); }
  bool is_flushed() override { return true; }
  const std::byte* peek() override {
    return in_.written == in_.taken ? nullptr : segment_.fragment(other_, own_, in_.taken);
  }
  void release() override { advance(in_.taken); }

 private:
  void advance(std::atomic<uint64_t>& count) const {
    ++count;
    ring_doorbell(segment_.member(other_));
  }

  const Segment& segment_;
  int own_;
  int other_;
  Segment::Ring& out_;
  Segment::Ring& in_;
};

class NetworkPipe final : public Pipe {
 public:
  NetworkPipe(Peers& peers, int peer) : peers_(peers), peer_(peer) {}

  int64_t fragment_bytes() const override { return 16 * peers_.layout().tuning.fragment_bytes; }
  std::byte* reserve() override { return is_idle(out_[next_]) ? bytes_of(out_[next_]) : nullptr; }
  void commit(int64_t size_bytes) override {
    out_[next_].request =
        peers_.send(out_[next_].buffer->slice(0, 0, kHeaderBytes + size_bytes), peer_, kChannel);
    next_ = 1 - next_;
  }
  bool is_flushed() override { return is_idle(out_[0]) && is_idle(out_[1]); }
  const std::byte* peek() override {
    const std::byte* const bytes = bytes_of(in_);
    if (!is_receiving_) in_.request = peers_.recv(*in_.buffer, peer_, kChannel);
    is_receiving_ = true;
    return is_idle(in_) ? bytes : nullptr;
  }
  void release() override { is_receiving_ = false; }

 private:
  static constexpr auto kChannel = Peers::Channel::kMessages;

  struct Slot {
    std::optional<Tensor> buffer;
    std::optional<NetworkRequest> request;
  };

  std::byte* bytes_of(Slot& slot) const {
    if (!slot.buffer) slot.buffer = empty({kHeaderBytes + fragment_bytes()}, DType::kUInt8);
    return static_cast<std::byte*>(slot.buffer->data_ptr()) + kHeaderBytes;
  }

  bool is_idle(Slot& slot) {
    const std::string_view op = &slot == &in_ ? "recv" : "send";
    if (slot.request && peers_.wait(op, *slot.request, Seconds(0))) slot.request.reset();
    return !slot.request;
  }

  Peers& peers_;
  int peer_;
  std::array<Slot, 2> out_;
  size_t next_ = 0;
  Slot in_;
  bool is_receiving_ = false;
};

}  // namespace

std::unique_ptr<Pipe> make_pipe(Peers& peers, int peer) {
  if (peers.member_of(peer) < 0) return std::make_unique<NetworkPipe>(peers, peer);
  return std::make_unique<SharedPipe>(peers.segment(), peers.member_of(peers.rank()),
                                      peers.member_of(peer));
}

void ring_doorbell(Segment::Member& member) {
  ++member.doorbell;
  member.on_doorbell.wake(member.doorbell);
}

}  // namespace restride::distributed
