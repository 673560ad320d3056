#include "distributed/transport/link.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>

#include <array>
#include <cmath>
#include <cstring>
#include <set>

#include "core/system/fork_safe_mutex.h"
#include "core/system/process_wide.h"
#include "distributed/transport/shm/local_socket.h"

namespace restride::distributed {
namespace {

/// A frame is this and then its text. A beat has no text.
struct FrameHeader {
  uint32_t text_bytes = 0;
  uint32_t has_file = 0;
};

/// Beyond these, the socket's own buffer holds the peer back.
constexpr size_t kMostWaitingFrames = 32;
constexpr Seconds kLongestBlockedWrite{60};

struct PrivateSockets {
  ForkSafeMutex mutex;
  std::set<int> all;
};

PrivateSockets& private_sockets() {
  return process_wide([] { return PrivateSockets(); });
}

/// Their numbers stay taken, because the child's copies of the owners will close them.
void disconnect_child() {
  const Descriptor nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
  for (const int socket : private_sockets().all) dup3(nothing.get(), socket, O_CLOEXEC);
}

bool wait_for_socket(int socket, int16_t events, Seconds most) {
  pollfd request{socket, events, 0};
  return poll(&request, 1, static_cast<int>(std::ceil(most.count() * 1000))) > 0;
}

}  // namespace

PrivateSocket::PrivateSocket(Descriptor socket) : socket_(std::move(socket)) {
  PrivateSockets& sockets = private_sockets();
  process_wide([] { return pthread_atfork(nullptr, nullptr, disconnect_child); });
  const std::scoped_lock lock(sockets.mutex);
  sockets.all.insert(get());
}

PrivateSocket::~PrivateSocket() {
  const std::scoped_lock lock(private_sockets().mutex);
  private_sockets().all.erase(get());
  socket_ = Descriptor();
}

void Link::lose(std::string_view how) {
  hang_up();
  fail<PeerLostError>("{} {}", peer_, how);
}

void Link::hang_up() { shutdown(socket_.get(), SHUT_RDWR); }

bool Link::has_hung_up() const { return wait_for_socket(socket_.get(), POLLRDHUP, Seconds(0)); }

void Link::set_patience(std::optional<Seconds> patience) {
  heard_ = Clock::now();
  patience_seconds_ = patience.value_or(Seconds(0)).count();
}

void Link::send(std::string_view text, const Descriptor& file) {
  const FrameHeader header{static_cast<uint32_t>(text.size()), file ? 1U : 0U};
  const std::string bytes =
      std::string(reinterpret_cast<const char*>(&header), sizeof(header)).append(text);
  const std::scoped_lock lock(write_mutex_);
  Clock::time_point moved = Clock::now();
  for (std::string_view rest = bytes; !rest.empty();) {
    const int64_t count =
        send_with_file(socket(), rest, rest.size() == bytes.size() ? file.get() : -1);
    if (count > 0) {
      rest.remove_prefix(count);
      moved = Clock::now();
      continue;
    }
    // The third is for a user with more descriptors under way than it may have open.
    if (errno != EAGAIN && errno != EINTR && errno != ETOOMANYREFS) lose("has ended or left");
    const double patience = patience_seconds_;
    if (Clock::now() - moved > (patience > 0 ? Seconds(patience) : kLongestBlockedWrite)) {
      lose("has stalled");
    }
    if (wait_for_socket(socket_.get(), POLLOUT, kBeatPeriod)) usleep(100);
  }
}

void Link::beat() {
  const std::unique_lock lock(write_mutex_, std::try_to_lock);
  // A socket that is writable has room for all of it.
  if (!lock || !wait_for_socket(socket_.get(), POLLOUT, Seconds(0))) return;
  const FrameHeader header;
  ::send(socket_.get(), &header, sizeof(header), MSG_NOSIGNAL);
}

void Link::read() {
  std::array<char, 65536> buffer;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  while (!is_at_end_ && frames_.size() < kMostWaitingFrames) {
    Descriptor file;
    const int64_t count = receive_with_file(socket(), buffer, file);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
    is_at_end_ = count <= 0;
    if (is_at_end_) return;
    heard_ = Clock::now();
    if (file) files_.push_back(std::move(file));
    unsplit_.append(buffer.data(), count);
    split_frames();
    if (count < std::ssize(buffer) && !frames_.empty()) return;
  }
}

void Link::split_frames() {
  std::string_view rest = unsplit_;
  for (FrameHeader header; rest.size() >= sizeof(header);) {
    std::memcpy(&header, rest.data(), sizeof(header));
    if (header.text_bytes > most_frame_bytes_ || files_.size() > kMostWaitingFrames) {
      lose("does not speak restride's protocol");
    }
    if (rest.size() < sizeof(header) + header.text_bytes) break;
    if (header.text_bytes > 0)
      frames_.push_back({std::string(rest.substr(sizeof(header), header.text_bytes))});
    if (header.text_bytes > 0 && header.has_file != 0) {
      if (files_.empty()) throw OSError(EMFILE, "cannot take a descriptor: too many open files");
      frames_.back().file = std::move(files_.front());
      files_.pop_front();
    }
    rest.remove_prefix(sizeof(header) + header.text_bytes);
  }
  unsplit_.erase(0, unsplit_.size() - rest.size());
}

bool Link::check() {
  read();
  if (!frames_.empty() && is_at_end_) return true;  // its last words come first
  if (is_at_end_) lose("has ended or left");
  const double patience = patience_seconds_;
  if (frames_.size() < kMostWaitingFrames && patience > 0 &&
      Clock::now() - heard_.load() > Seconds(patience)) {
    lose(fmt::format("has been silent for {} s", patience));
  }
  return !frames_.empty();
}

std::optional<Link::Frame> Link::receive(Seconds most) {
  if (frames_.empty()) {
    if (most.count() > 0 && !is_at_end_) wait_for_socket(socket_.get(), POLLIN, most);
    if (!check()) return std::nullopt;
  }
  Frame frame = std::move(frames_.front());
  frames_.pop_front();
  return frame;
}

}  // namespace restride::distributed
