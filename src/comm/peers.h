#pragma once

#include <exception>
#include <mutex>
#include <string>
#include <vector>

#include "comm/attach.h"
#include "core/arithmetic.h"
#include "core/fork.h"

namespace restride {

class Fabric;

inline constexpr int64_t kMaxGroupRanks = 65536;
inline constexpr int64_t kMaxRanksOnHost = 512;

/// The same on all ranks. Tests shrink it so that tiny tensors take every path.
struct GroupTuning {
  /// What a rank sends in a step. It stays in the cache; a quarter of this was a tenth slower.
  int64_t slot_bytes = 1 * kMiB;
  /// Between hosts a step costs far more.
  int64_t network_slot_bytes = 8 * kMiB;
  int64_t device_slot_bytes = 128 * kMiB;
  int64_t least_cell_bytes = 16 * kKiB;
  /// From here on a system call per piece beats copying it twice.
  int64_t single_copy_bytes = 32 * kKiB;
  int64_t fragment_bytes = 64 * kKiB;
  /// In place of NCCL, for tensors on the CPU.
  std::function<std::unique_ptr<Fabric>(int rank)> make_test_fabric{};
};

/// Who is in a group, and how to reach those on other hosts.
struct Roster {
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
};

/// The other ranks of a group, and whether they are still there. The first fault is final: every
/// later call gets it too, and the ranks on this host are told. Thread-safe.
class Peers {
 public:
  enum class Channel : uint8_t { kCollectives, kMessages };

  Peers(std::string_view op, Roster roster, FunctionRef<void(int rank)> check_coming);
  ~Peers() { close(); }

  const Roster& roster() const { return roster_; }
  Seconds timeout() const { return timeout_.load(std::memory_order_relaxed); }
  void set_timeout(Seconds timeout) { timeout_ = timeout; }
  int rank() const { return roster_.rank; }
  int size() const { return static_cast<int>(roster_.hosts.size()); }
  /// The ranks on this host, by their number in the segment.
  const std::vector<int>& members() const { return members_; }
  /// That number, or -1 for a rank on another host.
  int member_of(int rank) const { return member_of_[rank]; }
  bool spans_hosts() const { return std::ssize(members_) < size(); }
  const Segment& segment() const { return *attachment_.segment; }
  bool has_single_copy() const { return attachment_.has_single_copy; }

  /// The most that one stream carries in a step.
  int64_t cell_bytes(bool is_shared) const { return is_shared ? shared_bytes_ : cell_bytes_; }
  /// Cells are not a power of two apart, which would put them in the same cache sets.
  int64_t cell_offset(int member) const { return member * (cell_bytes_ + 320); }

  std::unique_ptr<Transport::Request> send(const Tensor& buffer, int peer, Channel channel);
  std::unique_ptr<Transport::Request> recv(const Tensor& buffer, int peer, Channel channel);
  /// For a request to or from `peer`.
  bool wait(std::string_view op, Transport::Request& request, int peer, Seconds most);

  void check_usable(std::string_view op) const {
    if (has_failed_.load(std::memory_order_relaxed) || fork_.has_forked()) throw_unusable(op);
  }
  /// Whether a rank on this host has ended or left.
  bool is_gone(int rank) const;
  bool has_closed(int rank) const;
  /// The rank to blame, if any on this host is gone.
  std::optional<int> find_gone() const;
  [[noreturn]] void lose(std::string_view op, int gone);
  [[noreturn]] void time_out(std::string_view op, std::span<const int> missing);
  /// A call was cut short, so this rank is out of step.
  void abandon(std::string_view op);
  void close();

 private:
  [[noreturn]] void throw_unusable(std::string_view op) const;
  void leave(Segment::State state, int culprit, std::string reason);
  template <class Exception>
  [[noreturn]] void give_up(std::string_view op, int culprit, const std::string& reason);

  Roster roster_;
  std::atomic<Seconds> timeout_{roster_.timeout};
  std::vector<int> members_;
  std::vector<int> member_of_;
  int64_t cell_bytes_;
  int64_t shared_bytes_;
  Attachment attachment_;
  ForkDetector fork_;
  std::atomic<bool> has_failed_{false};
  mutable std::mutex mutex_;
  std::string reason_;
};

}  // namespace restride
