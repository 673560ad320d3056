#pragma once

// A connection between two processes that share no group, and may outlive each other. It carries
// short messages and descriptors, never a tensor's elements.

#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include "core/system/descriptor.h"
#include "restride/distributed/group.h"

namespace restride::distributed {

/// A socket that a forked child does not keep open, so that its peer sees this process end.
class PrivateSocket {
 public:
  explicit PrivateSocket(Descriptor socket);
  ~PrivateSocket();
  PrivateSocket(const PrivateSocket&) = delete;
  PrivateSocket& operator=(const PrivateSocket&) = delete;

  const Descriptor& descriptor() const { return socket_; }
  int get() const { return socket_.get(); }

 private:
  Descriptor socket_;
};

/// One thread reads it, and any may write. All throw PeerLostError once the other end is gone.
class Link {
 public:
  struct Frame {
    std::string text;
    Descriptor file{};
  };

  /// How often an end that is being waited for must `beat`.
  static constexpr Seconds kBeatPeriod{0.25};

  /// A connected stream socket that does not block. Errors call the other end `peer`.
  Link(Descriptor socket, std::string peer) : socket_(std::move(socket)), peer_(std::move(peer)) {}

  const Descriptor& socket() const { return socket_.descriptor(); }
  const std::string& peer() const { return peer_; }

  /// `text` is not empty.
  void send(std::string_view text, const Descriptor& file = {});
  /// Shows that this process is running. It neither blocks nor throws.
  void beat();

  /// Nothing if none has come in that time.
  std::optional<Frame> receive(Seconds most);
  /// For a wait on something else. It gives whether a frame is there to be received.
  bool check();
  /// From now on, a peer that is silent for so long is lost. Nothing ends that.
  void set_patience(std::optional<Seconds> patience);
  /// It starts small, for a peer that has not shown who it is.
  void allow_frames_of(int64_t size_bytes) { most_frame_bytes_ = size_bytes; }

  // Any thread may call these two.
  bool has_hung_up() const;
  void hang_up();

 private:
  using Clock = std::chrono::steady_clock;

  /// What has come, without waiting.
  void read();
  void split_frames();
  [[noreturn]] void lose(std::string_view how);

  PrivateSocket socket_;
  std::string peer_;
  std::mutex write_mutex_;
  std::atomic<double> patience_seconds_{0};
  std::atomic<Clock::time_point> heard_{};
  int64_t most_frame_bytes_ = 4096;
  bool is_at_end_ = false;
  std::string unsplit_;
  std::deque<Descriptor> files_;
  std::deque<Frame> frames_;
};

}  // namespace restride::distributed
