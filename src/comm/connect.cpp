#include "comm/connect.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>

#include "comm/communicator.h"
#include "comm/local_socket.h"
#include "core/text.h"

namespace restride {
namespace {

constexpr std::string_view kInit = "init";
/// Groups receive on tags from 2 up.
constexpr int64_t kGatherTag = 0;

int64_t reserve_tags() {
  static constinit std::atomic<int64_t> next{2};
  return next.fetch_add(2);
}

void check(const Membership& membership) {
  RESTRIDE_CHECK(1 <= membership.size && membership.size <= kMaxGroupRanks,
                 "init: the group has {} ranks; it must have from 1 to {}", membership.size,
                 kMaxGroupRanks);
  check_rank(kInit, "rank", membership.rank, membership.size);
  check_timeout(kInit, membership.timeout);
}

Roster roster_of(std::string name, const Membership& membership) {
  return {.name = std::move(name),
          .rank = static_cast<int>(membership.rank),
          .hosts = std::vector<int>(membership.size),
          .timeout = membership.timeout,
          .tuning = membership.tuning};
}

Group join(Roster roster) {
  return Group(std::make_shared<Communicator>(kInit, std::move(roster), [](int) {}));
}

int64_t field_of(const std::string& text, size_t field) {
  return parse_int(split(text, ' ').at(field)).value();
}

std::vector<std::string> gather_over(Transport& transport, const std::string& own,
                                     Seconds timeout) {
  constexpr int64_t kMostBytes = 64;
  const Tensor texts = zeros({transport.size(), kMostBytes}, DType::kUInt8);
  const auto text_of = [&](int64_t rank) {
    return static_cast<char*>(texts.select(0, rank).data_ptr());
  };
  own.copy(text_of(transport.rank()), kMostBytes - 1);
  std::vector<std::pair<int, std::unique_ptr<Transport::Request>>> requests;
  for (int peer = 0; peer < transport.size(); ++peer) {
    if (peer == transport.rank()) continue;
    requests.emplace_back(peer, transport.recv(texts.select(0, peer), peer, kGatherTag));
    requests.emplace_back(peer,
                          transport.send(texts.select(0, transport.rank()), peer, kGatherTag));
  }
  Patience patience(timeout);
  for (const auto& [peer, request] : requests) {
    while (!request->wait(kNap)) {
      if (!patience.has_run_out()) continue;
      fail<TimeoutError>("init: rank {} did not join within {} s", peer, timeout.count());
    }
  }
  std::vector<std::string> result(transport.size());
  for (int64_t rank = 0; rank < transport.size(); ++rank) result[rank] = text_of(rank);
  return result;
}

}  // namespace

std::string random_name() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}", random(), random(), random());
}

LaunchedJob launched_job() {
  return parse_launched_job([](const char* name) { return std::getenv(name); });
}

Group connect_by_name(std::string name, const Membership& membership) {
  check(membership);
  return join(roster_of(std::move(name), membership));
}

Group connect_by_gathering(const Membership& membership, GatherText gather,
                           FunctionRef<std::shared_ptr<Transport>()> make_transport) {
  check(membership);
  const std::string own = random_name();
  const Descriptor listener = listen_as(own);
  const std::vector<std::string> names = gather(own);
  int host = 0;
  while (host < membership.rank && !try_connect(names.at(host))) ++host;
  const std::vector<std::string> places = gather(fmt::format("{} {}", host, reserve_tags()));

  Roster roster = roster_of(names.at(0) + " group", membership);
  for (int rank = 0; rank < membership.size; ++rank) {
    roster.hosts[rank] = static_cast<int>(field_of(places.at(rank), 0));
    roster.first_tags.push_back(field_of(places[rank], 1));
    roster.transport_ranks.push_back(rank);
  }
  if (std::ranges::max(roster.hosts) > 0) roster.transport = make_transport();
  roster.name += std::to_string(host);
  return join(std::move(roster));
}

Group connect_by_transport(const std::shared_ptr<Transport>& transport, Seconds timeout,
                           const GroupTuning& tuning) {
  return connect_by_gathering(
      {transport->rank(), transport->size(), timeout, tuning},
      [&](const std::string& own) { return gather_over(*transport, own, timeout); },
      [&] { return transport; });
}

std::optional<Group> connect_part(Communicator& parent, std::optional<int64_t> color, int64_t key) {
  constexpr std::string_view kOp = "split";
  Peers& peers = parent.peers();
  const Roster& whole = peers.roster();
  const std::vector<std::string> choices = parent.share(
      kOp, "split",
      color ? fmt::format("{} {} {} {}", *color, key, reserve_tags(), random_name()) : "");
  if (!color) return std::nullopt;
  std::vector<int> ranks;
  for (int rank = 0; rank < peers.size(); ++rank) {
    if (!choices[rank].empty() && field_of(choices[rank], 0) == color) ranks.push_back(rank);
  }
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return field_of(choices[rank], 1); });

  Roster roster = roster_of(fmt::format("{} {}", choices[ranks[0]], whole.hosts[whole.rank]),
                            {std::ranges::find(ranks, whole.rank) - ranks.begin(),
                             std::ssize(ranks), whole.timeout, whole.tuning});
  roster.transport = whole.transport;
  for (size_t i = 0; i < ranks.size(); ++i) {
    roster.hosts[i] = whole.hosts[ranks[i]];
    roster.first_tags.push_back(field_of(choices[ranks[i]], 2));
    if (whole.transport) roster.transport_ranks.push_back(whole.transport_ranks[ranks[i]]);
  }
  return Group(std::make_shared<Communicator>(kOp, std::move(roster), [&](int rank) {
    if (peers.is_gone(ranks[rank])) peers.lose(kOp, ranks[rank]);
  }));
}

Group init(const InitOptions& options) {
  using Launcher = LaunchedJob::Launcher;
  check_timeout(kInit, options.timeout);
  if (options.transport) return connect_by_transport(options.transport, options.timeout);
  const LaunchedJob job = launched_job();
  if (job.size == 1) return connect_by_name(random_name(), {.timeout = options.timeout});
  if (!job.name.empty() && !job.spans_hosts.value_or(false)) {
    static constinit std::atomic<int64_t> count{0};
    return connect_by_name(fmt::format("{} {}", job.name, count++),
                           {job.rank, job.size, options.timeout});
  }
  RESTRIDE_CHECK(job.launcher != Launcher::kTorchrun,
                 "init: torchrun has put the {} ranks on several hosts; give a transport",
                 job.size);
  const std::shared_ptr<Transport> mpi = mpi_transport(job.launcher);
  if (mpi->size() != job.size) {
    fail<Error>(
        "init: the launcher started {} ranks, but {} sees {}; set RESTRIDE_MPI to the launcher's "
        "own library, or give srun an --mpi option",
        job.size, mpi->name(), mpi->size());
  }
  return connect_by_transport(mpi, options.timeout);
}

}  // namespace restride
