#pragma once

#include <deque>
#include <list>
#include <map>
#include <mutex>

#include "comm/pipe.h"
#include "comm/turns.h"

namespace restride {

/// A send or a receive of a tensor in host memory.
struct Letter {
  bool is_send;
  Tensor tensor;
  /// None for a receive from any rank.
  std::optional<int> peer;
  int64_t tag;
  /// A receive takes any shape with as many elements.
  bool takes_any_shape = false;

  // The mailbox's own. The rest may be read once `is_done`.
  std::atomic<bool> is_done{false};
  std::exception_ptr error{};
  bool has_begun = false;
  int64_t sent = 0;

  std::string_view op() const { return is_send ? "send" : "recv"; }
};

/// Tagged messages, apart from the collectives. Whichever thread waits for a letter moves them all.
/// Messages from this host that nobody has asked for yet are set aside meanwhile, so that ranks
/// which send to each other do not block. Thread-safe.
class Mailbox {
 public:
  explicit Mailbox(Peers& peers) : peers_(peers) {}

  /// A receive's peer is set when it is matched.
  void post(const std::shared_ptr<Letter>& letter);
  /// Lets the letters move while nobody waits. `owner` keeps this alive.
  void keep_moving(std::shared_ptr<void> owner);
  /// False if the letter is not done after `timeout`. It fails if the group's timeout passes with
  /// nothing moving.
  bool wait(Letter& letter, std::optional<Seconds> timeout);
  /// After this, the letter's tensor is not touched. If it was under way, the group is unusable.
  void withdraw(Letter& letter);

 private:
  /// A message that is coming in, or has been set aside.
  struct Arrival {
    int peer;
    int64_t tag;
    DType dtype;
    Dims shape;
    int64_t received = 0;
    bool is_complete = false;
    std::optional<Tensor> aside{};
    std::shared_ptr<Letter> receiver{};
  };
  struct Link {
    std::unique_ptr<Pipe> pipe;
    std::deque<std::shared_ptr<Letter>> sends{};
    std::shared_ptr<Arrival> arriving{};
  };

  Link& link_to(int peer);
  Segment::Member& self() const;
  /// Moves letters until `is_done`.
  bool drive(FunctionRef<bool()> is_done, const Letter* awaited, Seconds timeout);
  bool move_all();
  bool move_out(Link& link);
  bool move_in(int peer, Link& link);
  bool is_awaited(int peer, const Link& link) const;
  std::shared_ptr<Arrival> open(Arrival arrival);
  void match(Arrival& arrival, const std::shared_ptr<Letter>& letter);
  void deliver(Arrival& arrival);
  void check_peers();
  void time_out(const Letter& letter);
  void finish(Letter& letter, std::exception_ptr error = nullptr);
  void fail_all(const std::exception_ptr& error);

  Peers& peers_;
  Turns background_;
  std::mutex mutex_;
  std::map<int, Link> links_;
  std::list<std::shared_ptr<Letter>> receives_;  // not matched yet
  std::list<std::shared_ptr<Arrival>> unclaimed_;
  std::atomic<int64_t> num_pending_{0};
  std::atomic<bool> is_kept_moving_{false};
};

}  // namespace restride
