#include "distributed/bootstrap/connect.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>

#include "core/hash.h"
#include "core/text.h"
#include "distributed/collective.h"
#include "distributed/communicator.h"
#include "distributed/deadlock.h"
#include "distributed/transport/mpi/mpi.h"
#include "distributed/transport/shm/local_socket.h"

namespace restride {
namespace {

constexpr std::string_view kInit = "init";
/// Groups receive on tags from 2 up.
constexpr int64_t kGatherTag = 0;

void check(const distributed::Membership& membership) {
  RESTRIDE_CHECK(1 <= membership.size && membership.size <= distributed::kMaxGroupRanks,
                 "init: the group has {} ranks; it must have from 1 to {}", membership.size,
                 distributed::kMaxGroupRanks);
  distributed::check_rank(kInit, "rank", membership.rank, membership.size);
  distributed::check_timeout(kInit, membership.timeout);
}

distributed::GroupLayout layout_of(std::string name, const distributed::Membership& membership) {
  return {.name = std::move(name),
          .rank = static_cast<int>(membership.rank),
          .hosts = std::vector<int>(membership.size),
          .timeout = membership.timeout,
          .tuning = membership.tuning};
}

Group join(
    distributed::GroupLayout layout, std::string_view op = kInit,
    FunctionRef<void(int)> check_coming = [](int) {}) {
  auto communicator =
      std::make_shared<distributed::Communicator>(op, std::move(layout), check_coming);
  distributed::watch_for_deadlock(communicator);
  return Group(std::move(communicator));
}

int64_t field_of(const std::string& text, size_t field) {
  return parse_int(restride::split(text, ' ').at(field)).value();
}

std::vector<std::string> gather_over(Transport& transport, const std::string& own,
                                     Seconds timeout) {
  constexpr int64_t kMostBytes = 64;
  const Tensor texts = zeros({transport.size(), kMostBytes}, DType::kUInt8);
  const auto text_of = [&](int64_t rank) {
    return static_cast<char*>(texts.select(0, rank).data_ptr());
  };
  own.copy(text_of(transport.rank()), kMostBytes - 1);
  // Rank 0 collects the texts and hands them out, so the messages grow with the ranks alone.
  const bool is_root = transport.rank() == 0;
  std::vector<std::pair<int64_t, std::unique_ptr<Transport::Request>>> requests;
  distributed::Backoff backoff(timeout);
  const auto complete = [&] {
    for (const auto& [peer, request] : std::exchange(requests, {})) {
      while (!request->wait(distributed::kPollPeriod)) {
        if (!backoff.has_run_out()) continue;
        fail<TimeoutError>("init: rank {}{} did not join within {} s", peer,
                           is_root || transport.size() == 2 ? "" : ", or one that it waits for,",
                           timeout.count());
      }
    }
  };
  if (!is_root)
    requests.emplace_back(0, transport.send(texts.select(0, transport.rank()), 0, kGatherTag));
  for (int64_t peer = 1; is_root && peer < transport.size(); ++peer) {
    requests.emplace_back(peer, transport.recv(texts.select(0, peer), peer, kGatherTag));
  }
  complete();
  const Tensor all = texts.view({texts.numel()});
  for (int64_t begin = 0; begin < all.numel(); begin += distributed::kMaxMessageBytes) {
    const Tensor part = all.slice(0, begin, begin + distributed::kMaxMessageBytes);
    if (!is_root) requests.emplace_back(0, transport.recv(part, 0, kGatherTag));
    for (int64_t peer = 1; is_root && peer < transport.size(); ++peer) {
      requests.emplace_back(peer, transport.send(part, peer, kGatherTag));
    }
    complete();
  }
  std::vector<std::string> result(transport.size());
  for (int64_t rank = 0; rank < transport.size(); ++rank) result[rank] = text_of(rank);
  return result;
}

}  // namespace

std::string distributed::random_name() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}", random(), random(), random());
}

LaunchedJob distributed::launched_job() {
  return parse_launched_job([](const char* name) { return std::getenv(name); });
}

Group distributed::connect_by_name(std::string name, const distributed::Membership& membership) {
  check(membership);
  return join(layout_of(std::move(name), membership));
}

Group distributed::connect_by_gathering(const distributed::Membership& membership,
                                        distributed::GatherText gather,
                                        FunctionRef<std::shared_ptr<Transport>()> make_transport) {
  check(membership);
  const std::string own = distributed::random_name();
  const Descriptor listener = distributed::listen_as(own);
  const std::vector<std::string> names = gather(own);
  int host = 0;
  while (host < membership.rank && !distributed::try_connect(names.at(host))) ++host;
  const auto tags = std::make_shared<distributed::TagPair>();
  const std::vector<std::string> places = gather(fmt::format("{} {}", host, tags->first()));

  distributed::GroupLayout layout = layout_of(names.at(0) + " group", membership);
  for (int rank = 0; rank < membership.size; ++rank) {
    layout.hosts[rank] = static_cast<int>(field_of(places.at(rank), 0));
    layout.first_tags.push_back(field_of(places[rank], 1));
    layout.transport_ranks.push_back(rank);
  }
  if (std::ranges::max(layout.hosts) > 0) layout.transport = make_transport();
  layout.id = hash_of(names[0]);
  layout.own_tags = tags;
  layout.name += std::to_string(host);
  return join(std::move(layout));
}

Group distributed::connect_by_transport(const std::shared_ptr<Transport>& transport,
                                        Seconds timeout, const distributed::GroupTuning& tuning) {
  return distributed::connect_by_gathering(
      {transport->rank(), transport->size(), timeout, tuning},
      [&](const std::string& own) { return gather_over(*transport, own, timeout); },
      [&] { return transport; });
}

std::optional<Group> Group::split(std::optional<int64_t> color, int64_t key) const {
  constexpr std::string_view kOp = "split";
  distributed::Communicator& parent = *communicator();
  const distributed::GroupLock lock(kOp, parent);
  const auto tags = std::make_shared<distributed::TagPair>();
  distributed::Peers& peers = parent.peers();
  const distributed::GroupLayout& whole = peers.layout();
  const std::vector<std::string> choices = parent.share(
      kOp, "split",
      color ? fmt::format("{} {} {} {}", *color, key, tags->first(), distributed::random_name())
            : "");
  if (!color) return std::nullopt;
  std::vector<int> ranks;
  for (int rank = 0; rank < peers.size(); ++rank) {
    if (!choices[rank].empty() && field_of(choices[rank], 0) == color) ranks.push_back(rank);
  }
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return field_of(choices[rank], 1); });

  distributed::GroupLayout layout =
      layout_of(fmt::format("{} {}", choices[ranks[0]], whole.hosts[whole.rank]),
                {std::ranges::find(ranks, whole.rank) - ranks.begin(), std::ssize(ranks),
                 whole.timeout, whole.tuning});
  layout.transport = whole.transport;
  layout.id = hash_of(choices[ranks[0]]);
  layout.own_tags = tags;
  for (size_t i = 0; i < ranks.size(); ++i) {
    layout.hosts[i] = whole.hosts[ranks[i]];
    layout.first_tags.push_back(field_of(choices[ranks[i]], 2));
    if (whole.transport) layout.transport_ranks.push_back(whole.transport_ranks[ranks[i]]);
  }
  return join(std::move(layout), kOp, [&](int rank) {
    if (peers.is_gone(ranks[rank])) peers.lose(kOp, ranks[rank]);
  });
}

Group init(const InitOptions& options) {
  using Launcher = LaunchedJob::Launcher;
  distributed::check_timeout(kInit, options.timeout);
  if (options.transport)
    return distributed::connect_by_transport(options.transport, options.timeout);
  const LaunchedJob job = distributed::launched_job();
  if (job.size == 1)
    return distributed::connect_by_name(distributed::random_name(), {.timeout = options.timeout});
  if (!job.name.empty() && !job.spans_hosts.value_or(false)) {
    // Each group has the same name: the first rank stops listening before any other is done.
    return distributed::connect_by_name(job.name, {job.rank, job.size, options.timeout});
  }
  RESTRIDE_CHECK(job.launcher != Launcher::kTorchrun,
                 "init: torchrun has put the {} ranks on several hosts; give a transport",
                 job.size);
  const std::shared_ptr<Transport> mpi = distributed::mpi_transport(job.launcher);
  if (mpi->size() != job.size) {
    fail<Error>(
        "init: the launcher started {} ranks, but {} sees {}; set RESTRIDE_MPI to the launcher's "
        "own library, or give srun an --mpi option",
        job.size, mpi->name(), mpi->size());
  }
  return distributed::connect_by_transport(mpi, options.timeout);
}

}  // namespace restride
