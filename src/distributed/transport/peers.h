#pragma once

// One rank's links to the others of its group, and what it knows of their health.

#include <exception>
#include <mutex>
#include <string>
#include <vector>

#include "core/arithmetic.h"
#include "core/system/fork.h"
#include "distributed/transport/shm/attach.h"
#include "distributed/transport/tags.h"

namespace restride::distributed {

inline constexpr int64_t kMaxGroupRanks = 65536;
inline constexpr int64_t kMaxRanksOnHost = 512;
/// A message between hosts begins with this many bytes, which belong to Peers.
inline constexpr int64_t kHeaderBytes = 64;

/// The same on all ranks. Tests shrink it so that tiny tensors take every path.
struct GroupTuning {
  /// What a rank sends in a round. It stays in the cache; a quarter of this was a tenth slower.
  int64_t slot_bytes = 1 * kMiB;
  /// Between hosts a round costs far more.
  int64_t network_slot_bytes = 8 * kMiB;
  int64_t device_slot_bytes = 128 * kMiB;
  int64_t least_cell_bytes = 16 * kKiB;
  /// From here on, reading a piece from its sender's memory beats copying it twice.
  int64_t direct_bytes = 32 * kKiB;
  /// What the kernel copies at a time of a long piece.
  int64_t bounce_bytes = 256 * kKiB;
  int64_t fragment_bytes = 64 * kKiB;
  /// Larger cells for one rank on another host go straight to it, so that many cores carry them.
  int64_t relayed_cell_bytes = 64 * kKiB;
  /// From here on, a sum between hosts is left to the transport.
  int64_t native_sum_bytes = 256 * kKiB;
  /// The most of its messages to one channel that a sender keeps copies of.
  int64_t buffered_send_bytes = 256 * kMiB;
};

/// Who is in a group, and how to reach those on other hosts.
struct GroupLayout {
  /// Secret enough that no other group has it.
  std::string name;
  int rank = 0;
  /// For each rank, a number that it shares with the others on its host.
  std::vector<int> hosts;
  Seconds timeout{600};
  std::shared_ptr<Transport> transport{};
  /// Each rank's number in the transport, and the first of the two tags on which it receives.
  std::vector<int> transport_ranks{};
  std::vector<int64_t> first_tags{};
  GroupTuning tuning{};
  /// The same on all ranks, and different for each group.
  uint64_t id = 0;
  std::shared_ptr<TagPair> own_tags{};
};

/// A message to or from another host.
class NetworkRequest {
 public:
  NetworkRequest(NetworkRequest&&) = default;
  NetworkRequest& operator=(NetworkRequest&&) = default;
  ~NetworkRequest() {
    if (request_ && tags_ != nullptr) tags_->retire();
  }

  int peer() const { return peer_; }

 private:
  friend class Peers;
  NetworkRequest(Tensor buffer, int peer) : buffer_(std::move(buffer)), peer_(peer) {}

  Tensor buffer_;
  int peer_;
  /// Null once it is done.
  std::unique_ptr<Transport::Request> request_;
  // For a receive.
  std::optional<int64_t> tag_;
  TagPair* tags_ = nullptr;
};

/// The other ranks of a group, and whether they are still there. The first fault is final: every
/// later call gets it too, and the ranks on this host are told. Thread-safe.
class Peers {
 public:
  enum class Channel : uint8_t { kCollectives, kMessages };

  Peers(std::string_view op, GroupLayout layout, FunctionRef<void(int rank)> check_coming);
  ~Peers() { close(); }

  const GroupLayout& layout() const { return layout_; }
  Seconds timeout() const { return timeout_.load(std::memory_order_relaxed); }
  void set_timeout(Seconds timeout) { timeout_ = timeout; }
  int rank() const { return layout_.rank; }
  int size() const { return static_cast<int>(layout_.hosts.size()); }
  /// The ranks on this host, by their number in the segment.
  const std::vector<int>& members() const { return members_; }
  /// That number, or -1 for a rank on another host.
  int member_of(int rank) const { return member_of_[rank]; }
  bool spans_hosts() const { return std::ssize(members_) < size(); }
  /// Hosts are numbered from 0. The first rank of each is its leader.
  int num_hosts() const { return static_cast<int>(ranks_by_host_.size()); }
  int host_of(int rank) const { return host_of_[rank]; }
  std::span<const int> ranks_on(int host) const { return ranks_by_host_[host]; }
  /// Each once.
  std::vector<int> other_hosts_of(std::span<const int> ranks) const;
  bool allows_background_threads() const {
    return !spans_hosts() || layout_.transport->allows_background_threads();
  }
  const Segment& segment() const { return *attachment_.segment; }
  bool has_single_copy() const { return attachment_.has_single_copy; }

  /// The most that a peer gets in a round.
  int64_t cell_bytes(bool is_shared) const { return is_shared ? shared_bytes_ : cell_bytes_; }
  int64_t relayed_cell_bytes() const { return relayed_bytes_; }
  /// Cells are not a power of two apart, which would put them in the same cache sets.
  int64_t cell_offset(int member) const { return member * (cell_bytes_ + 320); }

  /// The buffers begin with room for the header.
  NetworkRequest send(const Tensor& buffer, int peer, Channel channel);
  NetworkRequest recv(const Tensor& buffer, int peer, Channel channel);
  /// Whether it finished in that time.
  bool wait(std::string_view op, NetworkRequest& request, Seconds most);
  /// `peer` is -1 if there are several.
  bool wait(std::string_view op, Transport::Request& request, int peer, Seconds most);
  std::unique_ptr<Transport::Summer> make_summer(std::span<const int> ranks);
  /// A part of the segment, which the result keeps mapped.
  Tensor shared_bytes(std::byte* data, int64_t size_bytes) const;

  void check_usable(std::string_view op) const {
    if (has_failed_.load(std::memory_order_relaxed) || fork_.has_forked()) throw_unusable(op);
  }
  /// Whether a rank on this host has ended or left.
  bool is_gone(int rank) const;
  bool has_closed(int rank) const;
  /// The rank to blame, if any on this host is gone.
  std::optional<int> find_gone() const;
  /// The same, but not for having closed the group, which a rank may do when its part is done.
  std::optional<int> find_failed() const;
  [[noreturn]] void lose(std::string_view op, int gone);
  [[noreturn]] void time_out(std::string_view op, std::span<const int> missing,
                             bool is_one_of = false);
  /// A call was cut short, so this rank is out of round.
  void abandon(std::string_view op);
  void close();
  /// After a fault in a collective. Only a leader does, and it does not wait for an answer.
  void tell_other_hosts();
  bool has_left() const { return has_failed_; }
  bool has_forked() const { return fork_.has_forked(); }

 private:
  [[noreturn]] void throw_unusable(std::string_view op) const;
  void choose_cell_sizes();
  [[noreturn]] void lose(std::string_view op, int gone, Segment::State state, int culprit);
  void leave(Segment::State state, int culprit, std::string reason);
  template <class Exception>
  [[noreturn]] void give_up(std::string_view op, int culprit, const std::string& reason);

  GroupLayout layout_;
  std::atomic<Seconds> timeout_{layout_.timeout};
  std::vector<int> members_;
  std::vector<int> member_of_;
  std::vector<int> host_of_;
  std::vector<std::vector<int>> ranks_by_host_;
  int64_t cell_bytes_ = 0;
  int64_t shared_bytes_ = 0;
  int64_t relayed_bytes_ = 0;
  Attachment attachment_;
  ForkDetector fork_;
  std::atomic<bool> has_failed_{false};
  mutable std::mutex mutex_;
  std::string reason_;
};

}  // namespace restride::distributed
