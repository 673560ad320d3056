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

/// Bytes, with room for a descriptor.
struct Envelope {
  Envelope(void* data, size_t size) : payload{data, size} {
    header.msg_iov = &payload;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec payload;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

Descriptor open_socket(int type) {
  Descriptor result(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!result) cannot("open a Unix socket");
  return result;
}

}  // namespace

std::optional<ucred> credentials_of_peer(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? std::optional(peer)
                                                                              : std::nullopt;
}

bool is_same_user(const Descriptor& socket) {
  const std::optional<ucred> peer = credentials_of_peer(socket);
  return peer && peer->uid == geteuid();
}

Descriptor listen_as(std::string_view name, int type) {
  Descriptor listener = open_socket(type);
  const SocketAddress address(name);
  if (bind(listener.get(), address.get(), address.size) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    cannot(errno == EADDRINUSE ? "take this rank's socket, which another job or rank has"
                               : "listen on a Unix socket");
  }
  return listener;
}

Descriptor try_connect(std::string_view name, int type) {
  Descriptor connection = open_socket(type);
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

int64_t send_with_file(const Descriptor& socket, std::string_view bytes, int file) {
  Envelope envelope(const_cast<char*>(bytes.data()), bytes.size());
  if (file >= 0) {
    cmsghdr* const rights = CMSG_FIRSTHDR(&envelope.header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    std::memcpy(CMSG_DATA(rights), &file, sizeof(file));
  } else {
    envelope.header.msg_controllen = 0;
  }
  return sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL);
}

int64_t receive_with_file(const Descriptor& socket, std::span<char> bytes, Descriptor& file) {
  Envelope envelope(bytes.data(), bytes.size());
  envelope.header.msg_controllen = CMSG_LEN(sizeof(int));  // the padding would take a second one
  const int64_t count = recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC);
  const cmsghdr* const rights = count > 0 ? CMSG_FIRSTHDR(&envelope.header) : nullptr;
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len == CMSG_LEN(sizeof(int))) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof(fd));
    file = Descriptor(fd);
  }
  return count;
}

void send_word(const Descriptor& socket, int32_t word, const Descriptor& attached) {
  if (send_with_file(socket, {reinterpret_cast<const char*>(&word), sizeof(word)}, attached.get()) <
          0 &&
      errno != EPIPE && errno != ECONNRESET) {
    cannot("write to a Unix socket");
  }
}

std::optional<int32_t> receive_word(const Descriptor& socket, Descriptor* attached) {
  int32_t word = 0;
  Descriptor file;
  if (receive_with_file(socket, {reinterpret_cast<char*>(&word), sizeof(word)}, file) !=
      sizeof(word)) {
    return std::nullopt;
  }
  if (attached != nullptr) *attached = std::move(file);
  return word;
}

}  // namespace restride::distributed
