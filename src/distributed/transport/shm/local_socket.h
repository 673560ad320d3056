#pragma once

// Unix sockets with abstract names. They reach the processes of one network namespace, which is
// what a host is here, and vanish with their owner. Anyone may connect to such a name, so both ends
// check that the other belongs to the same user.

#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "core/system/descriptor.h"

namespace restride::distributed {

Descriptor listen_as(std::string_view name, int type = SOCK_SEQPACKET);
/// None if nobody listens yet.
Descriptor try_connect(std::string_view name, int type = SOCK_SEQPACKET);
/// None if nobody came within a nap, or another user did.
Descriptor try_accept(const Descriptor& listener);

/// Its pid is 0 if this process cannot see it.
std::optional<ucred> credentials_of_peer(const Descriptor& socket);
bool is_same_user(const Descriptor& socket);

/// As sendmsg and recvmsg. A negative `file` is none.
int64_t send_with_file(const Descriptor& socket, std::string_view bytes, int file);
int64_t receive_with_file(const Descriptor& socket, std::span<char> bytes, Descriptor& file);

/// Whether a message, or the other end's hang-up, came within a nap.
bool is_readable(const Descriptor& socket);
/// Passes `attached` along, if there is one. A hang-up is left for the next receive to find.
void send_word(const Descriptor& socket, int32_t word, const Descriptor& attached = {});
/// Nothing after a hang-up.
std::optional<int32_t> receive_word(const Descriptor& socket, Descriptor* attached = nullptr);

}  // namespace restride::distributed
