#pragma once

// Matches sends with receives, by peer and tag.

#include <deque>
#include <list>
#include <map>
#include <mutex>

#include "distributed/transport/pipe.h"
#include "distributed/transport/serial_queue.h"

namespace restride::distributed {

/// Says that a message's elements travel on a device channel, and on which.
struct Notice {
  int32_t channel = 0;
  bool is_on_gpu = false;
};

/// A send or a receive of a tensor in host memory.
struct Posting {
  /// `in_context` is 0 for the program's messages. Others are restride's own.
  Posting(bool sends, Tensor elements, std::optional<int> other, int64_t with_tag,
          int64_t in_context = 0)
      : is_send(sends),
        tensor(std::move(elements)),
        peer(other),
        tag(with_tag),
        context(in_context) {}

  bool is_send;
  Tensor tensor;
  /// None for a receive from any rank.
  std::optional<int> peer;
  int64_t tag;
  int64_t context;
  /// A receive takes any shape with as many elements.
  bool takes_any_shape = false;
  /// With one, only the tensor's shape and dtype count. A receive without one may get one.
  std::optional<Notice> notice{};
  /// The program's line, if a checker wants it. A notice takes it along.
  std::string line_of_call{};
  /// Called under the mailbox's lock, so in the order of arrival, and just before `is_done`.
  std::function<void(const Posting&)> on_done{};

  // The mailbox's own. The rest may be read once `is_done`.
  std::atomic<bool> is_done{false};
  std::exception_ptr error{};
  bool has_begun = false;
  int64_t sent = 0;

  std::string_view op() const { return is_send ? "send" : "recv"; }
};

/// Tagged messages, apart from the collectives. Whichever thread waits for a posting moves them
/// all. Messages from this host that nobody has asked for yet are set aside meanwhile, so that
/// ranks which send to each other do not block. Thread-safe.
class Mailbox {
 public:
  explicit Mailbox(Peers& peers) : peers_(peers) {}

  const Peers& peers() const { return peers_; }

  /// A receive's peer is set when it is matched.
  void post(const std::shared_ptr<Posting>& posting);
  /// Lets the postings move while nobody waits. `owner` keeps this alive.
  void keep_moving(std::shared_ptr<void> owner);
  /// In its place where the transport forbids threads: for a caller that waits for something else.
  void move_without_thread();
  /// Whether a receive that does not expect a notice could take the next message with this tag.
  bool has_open_receive(int peer, int64_t tag);
  /// False if the posting is not done after `timeout`. It fails if the group's timeout passes with
  /// nothing moving.
  bool wait(Posting& posting, std::optional<Seconds> timeout);
  /// Posts all before it waits for any, and throws the first error.
  void exchange(std::span<const std::shared_ptr<Posting>> postings);
  /// After this, the posting's tensor is not touched. If it was under way, the group is unusable.
  void withdraw(Posting& posting);

 private:
  /// A message that is coming in, or has been set aside.
  struct Arrival {
    int peer;
    int64_t tag;
    int64_t context;
    DType dtype;
    Dims shape;
    std::optional<Notice> notice;
    std::string line_of_call;
    int64_t received = 0;
    bool is_complete = false;
    std::optional<Tensor> aside{};
    std::shared_ptr<Posting> receiver{};

    bool suits(const Posting& receive) const {
      return receive.tag == tag && receive.context == context &&
             receive.peer.value_or(peer) == peer;
    }
  };
  struct Link {
    std::unique_ptr<Pipe> pipe;
    std::deque<std::shared_ptr<Posting>> sends{};
    std::shared_ptr<Arrival> arriving{};
  };

  Link& link_to(int peer);
  Segment::Member& self() const;
  /// Moves postings until `is_done`.
  bool drive(FunctionRef<bool()> is_done, const Posting* awaited, Seconds timeout);
  bool move_all();
  bool move_out(Link& link);
  bool move_in(int peer, Link& link);
  bool is_awaited(int peer, const Link& link) const;
  std::shared_ptr<Arrival> open(Arrival arrival);
  void match(Arrival& arrival, const std::shared_ptr<Posting>& posting);
  void deliver(Arrival& arrival);
  void check_peers();
  void time_out(const Posting& posting);
  void finish(Posting& posting, std::exception_ptr error = nullptr);
  void fail_all(const std::exception_ptr& error);

  Peers& peers_;
  SerialQueue background_;
  std::mutex mutex_;
  std::map<int, Link> links_;
  std::list<std::shared_ptr<Posting>> receives_;  // not matched yet
  std::list<std::shared_ptr<Arrival>> unclaimed_;
  std::atomic<int64_t> num_pending_{0};
  std::atomic<bool> is_kept_moving_{false};
};

}  // namespace restride::distributed
