#include "distributed/transport/shm/attach.h"

#include <algorithm>
#include <thread>

#include "distributed/transport/shm/local_socket.h"

namespace restride::distributed {
namespace {

/// The members talk to the first one, which answers all of them at once.
class Meeting {
 public:
  explicit Meeting(const AttachOptions& options)
      : options_(options), backoff_(options.timeout), sockets_(options.members.size()) {}

  std::unique_ptr<Segment> host() {
    auto segment = std::make_unique<Segment>(Segment::create(options_.sizes), options_.sizes, 0);
    if (options_.members.size() == 1) return segment;
    const Descriptor listener = listen_as(options_.name);
    for (std::vector<int> missing; !(missing = not_connected()).empty();) {
      Descriptor socket = try_accept(listener);
      if (!socket) {
        for (const int rank : missing) options_.check_coming(rank);
        wait_on(missing);
        continue;
      }
      while (!is_readable(socket)) wait_on(missing);
      const std::optional<int32_t> member = receive_word(socket);
      if (!member) continue;
      RESTRIDE_CHECK(0 < *member && *member < std::ssize(sockets_) && !sockets_[*member],
                     "{}: a process joined as rank {} of this host's {}; each rank comes once",
                     options_.op, *member, sockets_.size());
      send_word(socket, Segment::kVersion, segment->file());
      sockets_[*member] = std::move(socket);
    }
    return segment;
  }

  std::unique_ptr<Segment> join() {
    while (!(sockets_[0] = try_connect(options_.name))) {
      options_.check_coming(options_.members[0]);
      wait_on(options_.members.first(1));
      std::this_thread::sleep_for(std::min(backoff_.waited() / 4 + Seconds(1e-4), kPollPeriod));
    }
    send_word(sockets_[0], options_.own);
    Descriptor file;
    if (receive_from(0, &file) != Segment::kVersion) {
      fail<MismatchError>("{}: rank {} runs another version of restride", options_.op,
                          options_.members[0]);
    }
    return std::make_unique<Segment>(std::move(file), options_.sizes, options_.own);
  }

  /// Whether all members say yes.
  bool vote(bool yes) {
    if (options_.own != 0) {
      send_word(sockets_[0], yes ? 1 : 0);
      return receive_from(0) == 1;
    }
    for (int i = 1; i < std::ssize(sockets_); ++i) yes &= receive_from(i) == 1;
    for (int i = 1; i < std::ssize(sockets_); ++i) send_word(sockets_[i], yes ? 1 : 0);
    return yes;
  }

 private:
  std::vector<int> not_connected() const {
    std::vector<int> ranks;
    for (size_t i = 1; i < sockets_.size(); ++i) {
      if (!sockets_[i]) ranks.push_back(options_.members[i]);
    }
    return ranks;
  }

  void wait_on(std::span<const int> ranks) {
    if (!backoff_.has_run_out()) return;
    const bool is_relayed = options_.own != 0 && sockets_[0];
    fail<TimeoutError>(
        "{}: {} did not join within {} s", options_.op,
        is_relayed ? fmt::format("a rank that rank {} waits for", ranks[0]) : name_ranks(ranks),
        options_.timeout.count());
  }

  int32_t receive_from(int member, Descriptor* attached = nullptr) {
    while (!is_readable(sockets_[member])) wait_on(options_.members.subspan(member, 1));
    const std::optional<int32_t> word = receive_word(sockets_[member], attached);
    if (!word) {
      fail<PeerLostError>("{}: rank {} left while the group was forming", options_.op,
                          options_.members[member]);
    }
    return *word;
  }

  const AttachOptions& options_;
  Backoff backoff_;
  std::vector<Descriptor> sockets_;  // by member
};

}  // namespace

Attachment attach(const AttachOptions& options) {
  Meeting meeting(options);
  std::unique_ptr<Segment> segment = options.own == 0 ? meeting.host() : meeting.join();
  bool can_read = meeting.vote(options.wants_single_copy);
  for (int i = 0; can_read && i < options.sizes.members; ++i) can_read = segment->can_read(i);
  return {std::move(segment), meeting.vote(can_read)};
}

}  // namespace restride::distributed
