#include "distributed/transport/shm/local_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>

#include "core/hash.h"
#include "distributed/transport/waiting.h"

namespace restride::distributed {
namespace {

struct SocketAddress {
  explicit SocketAddress(std::string_view name) {
    const std::string text = fmt::format("restride-{}-{:016x}", geteuid(), hash_of(name));
    std::memcpy(&address.sun_path[1], text.data(), text.size());
    size = offsetof(sockaddr_un, sun_path) + 1 + text.size();
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{AF_UNIX, {}};
  socklen_t size;
};

/// One word, with room for a descriptor.
struct Envelope {
  Envelope() {
    header.msg_iov = &payload;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  int32_t word = 0;
  iovec payload{&word, sizeof(word)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

Descriptor open_socket() {
  Descriptor result(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!result) cannot("open a Unix socket");
  return result;
}

bool is_same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

}  // namespace

Descriptor listen_as(std::string_view name) {
  Descriptor listener = open_socket();
  const SocketAddress address(name);
  if (bind(listener.get(), address.get(), address.size) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    cannot(errno == EADDRINUSE ? "take this rank's socket, which another job or rank has"
                               : "listen on a Unix socket");
  }
  return listener;
}

Descriptor try_connect(std::string_view name) {
  Descriptor connection = open_socket();
  const SocketAddress address(name);
  if (connect(connection.get(), address.get(), address.size) != 0) {
    if (errno == ECONNREFUSED || errno == EAGAIN || errno == EINTR || errno == ENOENT) return {};
    cannot("connect to a Unix socket");
  }
  if (!is_same_user(connection)) throw OSError(EACCES, "another user holds this group's socket");
  return connection;
}

Descriptor try_accept(const Descriptor& listener) {
  if (!is_readable(listener)) return {};
  Descriptor connection(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!connection && (errno == EMFILE || errno == ENFILE)) cannot("accept another rank");
  return connection && is_same_user(connection) ? std::move(connection) : Descriptor();
}

bool is_readable(const Descriptor& socket) {
  pollfd request{socket.get(), POLLIN, 0};
  return poll(&request, 1, static_cast<int>(kPollPeriod.count() * 1000)) > 0;
}

void send_word(const Descriptor& socket, int32_t word, const Descriptor& attached) {
  Envelope envelope;
  envelope.word = word;
  if (attached) {
    cmsghdr* const rights = CMSG_FIRSTHDR(&envelope.header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    const int fd = attached.get();
    std::memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
  } else {
    envelope.header.msg_controllen = 0;
  }
  if (sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL) < 0 && errno != EPIPE &&
      errno != ECONNRESET) {
    cannot("write to a Unix socket");
  }
}

std::optional<int32_t> receive_word(const Descriptor& socket, Descriptor* attached) {
  Envelope envelope;
  if (recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC) != sizeof(envelope.word)) {
    return std::nullopt;
  }
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header)) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof(fd));
    Descriptor received(fd);
    if (attached != nullptr) *attached = std::move(received);
  }
  return envelope.word;
}

}  // namespace restride::distributed
