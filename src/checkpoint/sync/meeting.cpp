#include "checkpoint/sync/meeting.h"

#include <poll.h>
#include <sys/stat.h>

#include "distributed/bootstrap/connect.h"
#include "distributed/transport/shm/local_socket.h"

namespace restride::checkpoint::weight_sync {
namespace {

constexpr int64_t kProtocol = 1;

struct Directory {
  std::string job;
  std::vector<Endpoint> ranks;
};

std::optional<Directory> look_up(const Venue& venue) {
  const std::optional<std::string> text = venue.look_up();
  if (!text) return std::nullopt;
  const Message message{parse_json(*text, venue.address, "its directory"), {}, "the store"};
  Directory directory{message.text("job"), {}};
  for (const Json& entry : message.list("ranks")) {
    const Json::array_t& pair = message.to_list(entry, 2);
    directory.ranks.push_back({message.to_text(pair[0]), message.to_count(pair[1], 65536)});
  }
  return directory;
}

Path path_of_rank(const Venue& venue, int64_t rank) {
  return rank == 0 ? venue.address : fmt::format("{}.{}", venue.address, rank);
}

std::string local_name(const std::string& job, int64_t rank) {
  return fmt::format("weights {} {}", job, rank);
}

Descriptor connect_to_rank(const Venue& venue, const Directory& directory, int64_t rank,
                           Seconds patience) {
  if (venue.host.empty()) return connect_to_path(path_of_rank(venue, rank));
  if (rank >= std::ssize(directory.ranks)) return {};
  Descriptor near;
  if (venue.takes_shortcuts)
    near = distributed::try_connect(local_name(directory.job, rank), SOCK_STREAM);
  return near ? std::move(near) : connect_to(directory.ranks[rank], patience);
}

/// It leaves a file alone that has taken this one's place since.
std::shared_ptr<void> remover_of(const Path& path) {
  const auto inode = [path] {
    struct stat found{};
    return lstat(path.c_str(), &found) == 0 && S_ISSOCK(found.st_mode) ? found.st_ino : 0;
  };
  return {nullptr, [path, inode, own = inode(), fork = ForkDetector()](void*) {
            if (!fork.has_forked() && inode() == own) unlink(path.c_str());
          }};
}

std::string proof_text(const std::string& job, int64_t rank, const std::string& senders,
                       const std::string& receivers) {
  return Json::array({job, rank, senders, receivers}).dump();
}

std::string sign(const Venue& venue, const std::string& text) {
  return venue.sign ? venue.sign(text) : "";
}

/// Its time does not tell how much of a guess was right.
bool is_same_secret(const std::string& given, const std::string& right) {
  if (given.size() != right.size()) return false;
  int difference = 0;
  for (size_t i = 0; i < right.size(); ++i) difference |= given[i] ^ right[i];
  return difference == 0;
}

/// Beats do not extend the time, so a stranger cannot stay.
Message expect_within(Conversation& talk, std::string_view kind, Seconds most) {
  for (distributed::Backoff backoff(most); backoff.waited() < most;) {
    std::optional<Message> message = talk.listen(distributed::Link::kBeatPeriod);
    if (message && message->is(kind)) return std::move(*message);
    if (message) break;
  }
  fail<PeerLostError>("{} has not introduced itself", talk.link.peer());
}

}  // namespace

Listeners::Listeners(const Venue& venue, Coordinator& ranks, bool spans_hosts)
    : venue_(venue),
      rank_(ranks.rank()),
      size_(ranks.size()),
      job_(ranks.broadcast(distributed::random_name())) {
  const std::string first = ranks.broadcast(venue.address);
  ranks.step([&] {
    RESTRIDE_CHECK(first == venue.address,
                   "rank 0 has the address {} and rank {} has {}; all need the same", quote(first),
                   rank_, quote(venue.address));
    if (!venue.host.empty()) {
      sockets_.emplace_back(listen_towards(venue.host));
      sockets_.emplace_back(distributed::listen_as(local_name(job_, rank_), SOCK_STREAM));
      return;
    }
    RESTRIDE_CHECK(!spans_hosts,
                   "the ranks are on several hosts, and {} is a path on one; give host:port",
                   quote(venue.address));
    const Path path = std::filesystem::absolute(path_of_rank(venue, rank_));
    sockets_.emplace_back(listen_at_path(path));
    file_ = remover_of(path);
  });
  if (!venue.host.empty()) publish_ports(ranks);
}

void Listeners::publish_ports(Coordinator& ranks) {
  const Endpoint own = own_end_of(sockets_.front().descriptor());
  const std::vector<std::string> all = ranks.gather(Json::array({own.host, own.port}).dump());
  ranks.step_on_root([&] {
    if (const std::optional<Directory> earlier = look_up(venue_)) {
      RESTRIDE_CHECK(!distributed::try_connect(local_name(earlier->job, 0), SOCK_STREAM),
                     "another sender listens at {}; close it, or name another port",
                     quote(venue_.address));
    }
    Json endpoints = Json::array();
    for (const std::string& text : all) endpoints.push_back(Json::parse(text));
    venue_.publish(encode_message("directory", {{"job", job_}, {"ranks", std::move(endpoints)}}));
  });
}

Descriptor Listeners::accept() {
  std::vector<pollfd> requests;
  for (const distributed::PrivateSocket& socket : sockets_)
    requests.push_back({socket.get(), POLLIN, 0});
  if (poll(requests.data(), requests.size(), 250) <= 0) return {};
  for (const distributed::PrivateSocket& socket : sockets_) {
    if (Descriptor connection = accept_from(socket.descriptor())) return connection;
  }
  usleep(1000);  // it may be out of descriptors
  return {};
}

void Listeners::close() {
  file_.reset();
  for (const distributed::PrivateSocket& socket : sockets_) shutdown(socket.get(), SHUT_RDWR);
}

std::string Listeners::admit(Conversation& talk) const {
  const std::string challenge = distributed::random_name();
  talk.say("challenge", {{"protocol", kProtocol},
                         {"job", job_},
                         {"rank", rank_},
                         {"size", size_},
                         {"text", challenge}});
  const Message hello = expect_within(talk, "hello", patience_within(std::nullopt));
  const std::string both = proof_text(job_, rank_, challenge, hello.text("text"));
  if (!is_same_secret(hello.text("proof"), sign(venue_, "receiver " + both))) {
    talk.say("denied");
    throw OSError(EACCES, "a receiver had another token");
  }
  talk.say("welcome", {{"proof", sign(venue_, "sender " + both)}});
  talk.link.allow_frames_of(kMaxJsonBytes);
  return hello.text("id");
}

std::vector<std::shared_ptr<Conversation>> join_sender(const Venue& venue, const std::string& id,
                                                       Seconds patience) {
  Directory directory;
  if (!venue.host.empty()) {
    std::optional<Directory> found = look_up(venue);
    if (!found) return {};
    directory = std::move(*found);
  }
  std::vector<std::shared_ptr<Conversation>> all;
  for (int64_t rank = 0, size = 1; rank < size; ++rank) {
    Descriptor socket = connect_to_rank(venue, directory, rank, patience);
    if (!socket) return {};
    Conversation& talk = *all.emplace_back(std::make_shared<Conversation>(
        std::move(socket), fmt::format("rank {} of the sender", rank), true));
    talk.link.set_patience(patience);
    const Message challenge = talk.expect("challenge");
    RESTRIDE_CHECK(
        challenge.count("protocol") == kProtocol,
        "the sender at {} runs another version of restride; install the same on both sides",
        quote(venue.address));
    if (directory.job.empty()) directory.job = challenge.text("job");
    if (challenge.text("job") != directory.job || challenge.count("rank") != rank)
      return {};  // it has restarted
    size = challenge.to_count(member(challenge.body, "size"), distributed::kMaxGroupRanks + 1);
    const std::string own = distributed::random_name();
    const std::string both = proof_text(directory.job, rank, challenge.text("text"), own);
    talk.say("hello", {{"id", id}, {"text", own}, {"proof", sign(venue, "receiver " + both)}});
    const Message answer = talk.next();
    if (!answer.is("welcome") ||
        !is_same_secret(answer.text("proof"), sign(venue, "sender " + both))) {
      throw OSError(EACCES,
                    fmt::format("the sender at {} has another token", quote(venue.address)));
    }
    talk.link.allow_frames_of(kMaxJsonBytes);
  }
  return all;
}

}  // namespace restride::checkpoint::weight_sync
