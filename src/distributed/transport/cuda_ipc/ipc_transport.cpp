#include "distributed/transport/cuda_ipc/ipc_transport.h"

#include <map>

#include "distributed/transport/nccl/nccl.h"
#include "runtime/device/interprocess.h"
#include "runtime/device/runtime.h"

namespace restride::distributed {
namespace {

/// Processes that share a GPU take turns on it, and each filling of an outbox costs a turn.
constexpr int64_t kGroupOutboxBytes = 64 * kMiB;
constexpr int64_t kChannelOutboxBytes = 32 * kMiB;

class OutboxTransport : public runtime::DeviceTransport {
 public:
  explicit OutboxTransport(Device device)
      : runtime_(runtime::Runtime::of(device)),
        device_(device.index),
        ipc_(*runtime_->backend().interprocess()) {}

  std::string name() const override { return "CUDA IPC"; }
  bool has_collectives() const override { return false; }
  void run(std::string_view op, const plan::NativeCollective& /*call*/, const Tensor& /*input*/,
           const Tensor& /*output*/, runtime::Queue& /*queue*/) override {
    fail<Error>("{}: CUDA IPC has no collectives of its own", op);
  }
  void check() override {}

  /// Gives its handle.
  std::string make_outbox(int64_t size_bytes) {
    outbox_ = runtime_->backend().allocate(device_, size_bytes);
    return ipc_.export_memory(device_, {.data = outbox_->data}).bytes;
  }

  void open_outbox(int peer, const std::string& handle, int64_t size_bytes) {
    theirs_[peer] = ipc_.import_memory(device_, {&size_bytes, 1},
                                       [&] { return runtime::MemoryHandle{handle}; });
  }

 protected:
  static std::vector<std::span<std::byte>> pieces_of(const Tensor& bytes, int64_t most_bytes) {
    std::vector<std::span<std::byte>> pieces;
    for (int64_t at = 0; at < bytes.numel(); at += most_bytes) {
      pieces.emplace_back(static_cast<std::byte*>(bytes.data_ptr()) + at,
                          std::min(most_bytes, bytes.numel() - at));
    }
    return pieces;
  }

  std::shared_ptr<runtime::Runtime> runtime_;
  int device_;
  runtime::Interprocess& ipc_;
  std::shared_ptr<runtime::Storage> outbox_;
  std::map<int, std::shared_ptr<runtime::Storage>> theirs_;
};

/// An outbox has a cell for each peer. Flags are cleared as they are taken, so a graph can replay.
class GroupIpcTransport final : public OutboxTransport {
 public:
  GroupIpcTransport(Peers& peers, Device device)
      : OutboxTransport(device),
        rank_(peers.rank()),
        size_(peers.size()),
        cell_bytes_(kGroupOutboxBytes / std::max(size_ - 1, 1) / 256 * 256),
        flags_(peers.shared_bytes(peers.segment().stream_flags().data(),
                                  std::ssize(peers.segment().stream_flags()))),
        registration_(ipc_.register_flags(device_, peers.segment().stream_flags())) {}

  ~GroupIpcTransport() override {
    if (fork_.has_forked()) return;
    GroupIpcTransport::abort();
    while (latest_ && !latest_->poll()) usleep(100);
  }
  GroupIpcTransport(const GroupIpcTransport&) = delete;
  GroupIpcTransport& operator=(const GroupIpcTransport&) = delete;

  void transfer(std::string_view /*op*/, std::span<const Buffer> sends,
                std::span<const Buffer> receives, runtime::Queue& queue) override {
    const Pieces outgoing = cut(sends);
    const Pieces incoming = cut(receives);
    // Calls on different streams use the same cells. A graph's user orders its replays.
    const bool is_captured = queue.is_capturing();
    if (latest_ && !is_captured) queue.wait(*latest_);
    runtime_->backend().call_on(device_, [&] {
      for (size_t round = 0; enqueue_round(outgoing, incoming, round, queue);) ++round;
    });
    if (!is_captured) latest_ = queue.record(/*timed=*/false);
  }

  void abort() override {
    for (int peer = 0; peer < size_; ++peer) {
      is_full(peer, rank_).is_broken = 1;
      is_read(rank_, peer).is_broken = 1;
    }
  }

 private:
  using Pieces = std::map<int, std::vector<std::span<std::byte>>>;

  Pieces cut(std::span<const Buffer> buffers) const {
    Pieces by_peer;
    for (const auto& [peer, bytes] : buffers) {
      std::ranges::copy(pieces_of(bytes, cell_bytes_), std::back_inserter(by_peer[peer]));
    }
    return by_peer;
  }

  /// False if no piece was left.
  bool enqueue_round(const Pieces& outgoing, const Pieces& incoming, size_t round,
                     runtime::Queue& queue) {
    bool has_any = false;
    const auto for_each_piece = [&](const Pieces& by_peer, const auto& visit) {
      for (const auto& [peer, pieces] : by_peer) {
        if (round >= pieces.size()) continue;
        visit(peer, pieces[round]);
        has_any = true;
      }
    };
    for_each_piece(outgoing, [&](int peer, std::span<std::byte> piece) {
      ipc_.copy(queue, outbox_->data + cell_at(rank_, peer), piece.data(), std::ssize(piece));
      ipc_.set_flag(queue, is_full(rank_, peer));
    });
    for_each_piece(incoming, [&](int peer, std::span<std::byte> piece) {
      ipc_.take_flag(queue, is_full(peer, rank_));
      ipc_.copy(queue, piece.data(), theirs_.at(peer)->data + cell_at(peer, rank_),
                std::ssize(piece));
      ipc_.set_flag(queue, is_read(peer, rank_));
    });
    for_each_piece(outgoing, [&](int peer, auto) { ipc_.take_flag(queue, is_read(rank_, peer)); });
    return has_any;
  }

  int64_t cell_at(int from, int to) const { return (to < from ? to : to - 1) * cell_bytes_; }
  runtime::StreamFlag& is_full(int from, int to) const { return flag(from * size_ + to); }
  runtime::StreamFlag& is_read(int from, int to) const { return flag((size_ + from) * size_ + to); }
  runtime::StreamFlag& flag(int number) const {
    return static_cast<runtime::StreamFlag*>(flags_.data_ptr())[number];
  }

  int rank_;
  int size_;
  int64_t cell_bytes_;
  Tensor flags_;
  std::shared_ptr<void> registration_;
  std::shared_ptr<runtime::NativeEvent> latest_;
  ForkDetector fork_;
};

class ChannelIpcTransport final : public OutboxTransport {
 public:
  ChannelIpcTransport(Device device, ChannelSwap swap)
      : OutboxTransport(device), swap_(std::move(swap)) {}

  void transfer(std::string_view /*op*/, std::span<const Buffer> sends,
                std::span<const Buffer> receives, runtime::Queue& queue) override {
    const auto copy = [&](std::byte* to, const std::byte* from, int64_t size_bytes) {
      runtime_->backend().call_on(device_, [&] { ipc_.copy(queue, to, from, size_bytes); });
      queue.record(/*timed=*/false)->synchronize();
    };
    for (const Buffer& message : sends.empty() ? receives : sends) {
      for (const std::span<std::byte> piece : pieces_of(message.bytes, kChannelOutboxBytes)) {
        if (outbox_) copy(outbox_->data, piece.data(), std::ssize(piece));
        swap_(true, "");
        if (!outbox_) copy(piece.data(), theirs_.at(0)->data, std::ssize(piece));
        swap_(true, "");
      }
    }
  }

  /// The mailbox ends every wait once the group has failed.
  void abort() override {}

 private:
  ChannelSwap swap_;
};

/// Whether it worked. A GPU may also lack the memory.
bool succeeds(FunctionRef<void()> work) {
  try {
    return device_failure_of(work).empty();
  } catch (const MemoryError&) {
    return false;
  }
}

}  // namespace

std::shared_ptr<runtime::DeviceTransport> connect_ipc_group(
    Peers& peers, Device device, FunctionRef<std::vector<std::string>(const std::string&)> share) {
  std::shared_ptr<GroupIpcTransport> transport;
  std::string handle;
  succeeds([&] {
    transport = std::make_shared<GroupIpcTransport>(peers, device);
    handle = transport->make_outbox(kGroupOutboxBytes);
  });
  const std::vector<std::string> handles = share(handle);
  if (std::ranges::any_of(handles, &std::string::empty)) return nullptr;
  const bool has_opened = succeeds([&] {
    for (int peer = 0; peer < peers.size(); ++peer) {
      if (peer != peers.rank()) transport->open_outbox(peer, handles[peer], kGroupOutboxBytes);
    }
  });
  return std::ranges::any_of(share(has_opened ? "opened" : ""), &std::string::empty) ? nullptr
                                                                                     : transport;
}

std::shared_ptr<runtime::DeviceTransport> connect_ipc_channel(Device device, bool is_send,
                                                              const ChannelSwap& swap) {
  const auto transport = std::make_shared<ChannelIpcTransport>(device, swap);
  std::string handle;
  const bool has_made =
      is_send && succeeds([&] { handle = transport->make_outbox(kChannelOutboxBytes); });
  const std::pair<std::string, bool> offer = swap(has_made, handle);
  const bool has_opened = offer.second && succeeds([&] {
                            transport->open_outbox(0, offer.first, kChannelOutboxBytes);
                          });
  return swap(has_opened, "").second || has_opened ? transport : nullptr;
}

}  // namespace restride::distributed
