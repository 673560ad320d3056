#pragma once

// One rank's side of its receivers. A thread accepts them, and each has a thread that answers it,
// so they meet and plan while the trainer trains, and none waits for another.

#include <condition_variable>

#include "checkpoint/sync/holdings.h"
#include "checkpoint/sync/meeting.h"
#include "restride/checkpoint/weight_sync.h"

namespace restride::checkpoint::weight_sync {

class Server : public std::enable_shared_from_this<Server> {
 public:
  /// A collective. `catalog` is the message that greets each receiver.
  Server(Venue venue, Coordinator& ranks, bool spans_hosts, std::string catalog);

  void start();
  /// Hangs up on all, and waits a while for the threads.
  void stop();

  /// On rank 0: once `count` receivers are waiting, the ids of all that are. From then on they
  /// cannot withdraw. `meanwhile` may throw.
  std::optional<std::vector<std::string>> choose(int64_t count, Seconds timeout,
                                                 FunctionRef<void()> meanwhile);
  /// For a TimeoutError: who is there, and what has gone wrong lately.
  std::string describe_absence(int64_t count);
  /// Returns when each of them has the version or has been dropped. `message` is the "offer".
  Delivery serve(const std::shared_ptr<Offer>& offer, const std::string& message,
                 std::span<const std::string> ids, Seconds timeout);
  /// Hangs up on those who have been chosen and not served.
  void drop_chosen();

 private:
  enum class State : uint8_t { kUnknown, kIdle, kWaiting, kChosen };
  struct Client {
    explicit Client(Descriptor socket) : talk(std::move(socket), "a receiver", false) {}

    Conversation talk;
    // The server's mutex guards these.
    std::string id;
    State state = State::kUnknown;
    std::shared_ptr<Offer> offer;
    std::string failure;
  };

  void accept_clients();
  void converse(Client& client);
  void attend(const std::shared_ptr<Client>& client);
  /// False if the message is none of those that change its state.
  bool change_state(Client& client, const Message& message);
  void try_choosing();
  int64_t count_in(State state) const;

  Venue venue_;
  Listeners listeners_;
  std::string catalog_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<std::shared_ptr<Client>> clients_;
  int64_t num_threads_ = 0;
  bool is_stopped_ = false;
  std::optional<int64_t> wanted_;
  std::vector<std::string> chosen_;
  std::string latest_failure_;
};

}  // namespace restride::checkpoint::weight_sync
