#include "comm/pipe.h"

#include <array>

namespace restride {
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

  int64_t fragment_bytes() const override { return 16 * peers_.roster().tuning.fragment_bytes; }
  std::byte* reserve() override { return is_idle(out_[0]) ? bytes_of(out_[0]) : nullptr; }
  void commit(int64_t size_bytes) override {
    out_[0].request = peers_.send(out_[0].buffer->slice(0, 0, size_bytes), peer_, kChannel);
    std::swap(out_[0], out_[1]);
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

  struct Lane {
    std::optional<Tensor> buffer;
    std::unique_ptr<Transport::Request> request;
  };

  std::byte* bytes_of(Lane& lane) const {
    if (!lane.buffer) lane.buffer = empty({fragment_bytes()}, DType::kUInt8);
    return static_cast<std::byte*>(lane.buffer->data_ptr());
  }

  bool is_idle(Lane& lane) {
    const std::string_view op = &lane == &in_ ? "recv" : "send";
    if (lane.request && peers_.wait(op, *lane.request, peer_, Seconds(0))) lane.request.reset();
    return !lane.request;
  }

  Peers& peers_;
  int peer_;
  std::array<Lane, 2> out_;
  Lane in_;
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

}  // namespace restride
