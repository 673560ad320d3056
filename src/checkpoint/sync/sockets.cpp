#include "checkpoint/sync/sockets.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>

#include "distributed/transport/shm/local_socket.h"

namespace restride::checkpoint::weight_sync {
namespace {

Descriptor open_stream_socket(int family) {
  Descriptor result(socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!result) cannot("open a socket");
  return result;
}

/// A socket's address has room for 107 bytes, so it names the folder by a descriptor.
struct SocketFile {
  explicit SocketFile(const Path& path)
      : folder(open(path.has_parent_path() ? path.parent_path().c_str() : ".",
                    O_PATH | O_DIRECTORY | O_CLOEXEC)) {
    constexpr size_t kMostNameBytes = 80;
    const std::string name = path.filename();
    RESTRIDE_CHECK(!name.empty() && name.size() <= kMostNameBytes,
                   "the address {} ends in a name of {} bytes; it must have from 1 to {}",
                   quote(path.native()), name.size(), kMostNameBytes);
    fmt::format("/proc/self/fd/{}/{}", folder.get(), name)
        .copy(address.sun_path, sizeof(address.sun_path) - 1);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  Descriptor folder;
  sockaddr_un address{AF_UNIX, {}};
};

using AddressList = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

AddressList resolve(const Endpoint& endpoint) {
  addrinfo wanted{};
  wanted.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  RESTRIDE_CHECK(getaddrinfo(endpoint.host.c_str(), std::to_string(endpoint.port).c_str(), &wanted,
                             &found) == 0,
                 "{} is no address of a host", quote(endpoint.host));
  return {found, freeaddrinfo};
}

/// Messages go at once, and a host that has vanished is noticed within half a minute.
void tune_tcp(const Descriptor& socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket.get(), level, option, &value, sizeof(value));
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set(IPPROTO_TCP, TCP_KEEPCNT, 4);
}

}  // namespace

Descriptor listen_at_path(const Path& path) {
  const SocketFile file(path);
  if (!file.folder) cannot(fmt::format("listen at {}", quote(path.native())));
  if (struct stat found{}; lstat(path.c_str(), &found) == 0) {
    RESTRIDE_CHECK(S_ISSOCK(found.st_mode),
                   "the address {} is a file or a folder; name a path that is free",
                   quote(path.native()));
    RESTRIDE_CHECK(!connect_to_path(path),
                   "another sender listens at {}; close it, or name another path",
                   quote(path.native()));
    unlink(path.c_str());
  }
  Descriptor listener = open_stream_socket(AF_UNIX);
  // The file gets the socket's mode.
  fchmod(listener.get(), S_IRUSR | S_IWUSR);
  if (bind(listener.get(), file.get(), sizeof(file.address)) != 0 ||
      chmod(path.c_str(), S_IRUSR | S_IWUSR) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    cannot(fmt::format("listen at {}", quote(path.native())));
  }
  return listener;
}

Descriptor connect_to_path(const Path& path) {
  Descriptor connection = open_stream_socket(AF_UNIX);
  const SocketFile file(path);
  if (!file.folder || connect(connection.get(), file.get(), sizeof(file.address)) != 0) {
    if (errno == ENOENT || errno == ECONNREFUSED || errno == EAGAIN || errno == EINTR) return {};
    cannot(fmt::format("connect to {}", quote(path.native())));
  }
  if (!distributed::is_same_user(connection)) {
    throw OSError(EACCES, fmt::format("another user listens at {}", quote(path.native())));
  }
  return connection;
}

Descriptor listen_towards(const std::string& host) {
  const AddressList address = resolve({host, 0});
  Descriptor listener = open_stream_socket(address->ai_family);
  bool is_bound = bind(listener.get(), address->ai_addr, address->ai_addrlen) == 0;
  if (!is_bound) {
    // Connecting a datagram socket sends nothing, and picks the interface.
    const Descriptor probe(socket(address->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    is_bound = connect(probe.get(), resolve({host, 1})->ai_addr, address->ai_addrlen) == 0 &&
               bind(listener.get(), resolve({own_end_of(probe).host, 0})->ai_addr,
                    address->ai_addrlen) == 0;
  }
  if (!is_bound || listen(listener.get(), SOMAXCONN) != 0)
    cannot(fmt::format("reach {}", quote(host)));
  return listener;
}

Descriptor connect_to(const Endpoint& endpoint, Seconds most) {
  const AddressList address = resolve(endpoint);
  Descriptor connection = open_stream_socket(address->ai_family);
  if (connect(connection.get(), address->ai_addr, address->ai_addrlen) != 0) {
    pollfd request{connection.get(), POLLOUT, 0};
    if (errno != EINPROGRESS || poll(&request, 1, static_cast<int>(most.count() * 1000)) <= 0 ||
        request.revents != POLLOUT) {
      return {};
    }
  }
  tune_tcp(connection);
  return connection;
}

Endpoint own_end_of(const Descriptor& socket) {
  sockaddr_storage own{};
  socklen_t size = sizeof(own);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (getsockname(socket.get(), reinterpret_cast<sockaddr*>(&own), &size) != 0 ||
      getnameinfo(reinterpret_cast<sockaddr*>(&own), size, host.data(), host.size(), port.data(),
                  port.size(), NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    cannot("find a socket's address");
  }
  return {host.data(), parse_int(port.data()).value_or(0)};
}

Descriptor accept_from(const Descriptor& listener) {
  sockaddr_storage peer{};
  socklen_t size = sizeof(peer);
  Descriptor connection(accept4(listener.get(), reinterpret_cast<sockaddr*>(&peer), &size,
                                SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!connection) return {};
  if (peer.ss_family == AF_UNIX)
    return distributed::is_same_user(connection) ? std::move(connection) : Descriptor();
  tune_tcp(connection);
  return connection;
}

}  // namespace restride::checkpoint::weight_sync
