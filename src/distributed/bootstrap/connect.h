#pragma once

// The ways in which ranks find each other.

#include <string>
#include <vector>

#include "core/system/settings.h"
#include "distributed/transport/peers.h"

namespace restride::distributed {

struct Membership {
  int64_t rank = 0;
  int64_t size = 1;
  Seconds timeout{600};
  GroupTuning tuning{};
};

/// For ranks that are all on this host, and have `name` in common.
Group connect_by_name(std::string name, const Membership& membership);

/// Gives every rank's text, which is short and printable.
using GatherText = FunctionRef<std::vector<std::string>(const std::string& own)>;

/// Two ranks share a host if one can reach the other's socket. `make_transport` is called, on all
/// ranks, only if there are several hosts.
Group connect_by_gathering(const Membership& membership, GatherText gather,
                           FunctionRef<std::shared_ptr<Transport>()> make_transport);

Group connect_by_transport(const std::shared_ptr<Transport>& transport, Seconds timeout,
                           const GroupTuning& tuning = {});

void check_spawn(int64_t count, Seconds timeout);
std::string random_name();
LaunchedJob launched_job();

}  // namespace restride::distributed
