#include "distributed/transport/shm/relay.h"

#include <cstring>

#include "core/numbers/typed_elements.h"

namespace restride::distributed {
namespace {

/// A bundle is the network's header, this, and then records.
struct BundleHeader {
  Verdict verdict{Digest()};
  int64_t records_bytes = 0;
};

/// Its cell follows.
struct RecordHeader {
  int sender;
  int receiver;
  int64_t size_bytes;
};

constexpr int64_t kFirstRecord = 2 * kHeaderBytes;
static_assert(sizeof(BundleHeader) <= kHeaderBytes && sizeof(RecordHeader) <= kHeaderBytes);

int64_t record_bytes(int64_t cell_bytes) { return kHeaderBytes + round_up(cell_bytes, 64); }

BundleHeader header_of(const std::byte* bundle) {
  return load_unaligned<BundleHeader>(bundle + kHeaderBytes);
}

}  // namespace

Relay::Relay(Peers& peers) : peers_(peers), segment_(peers.segment()) {}

void Relay::put(int host, int receiver, std::span<const std::byte> cell) {
  const int64_t offset =
      segment_.port(host).outgoing_bytes.fetch_add(record_bytes(std::ssize(cell)));
  std::byte* const record = segment_.outgoing_bundle(host) + kFirstRecord + offset;
  store_unaligned(record, RecordHeader{peers_.rank(), receiver, std::ssize(cell)});
  std::memcpy(record + kHeaderBytes, cell.data(), cell.size());
}

void Relay::expect(int host) { segment_.port(host).is_expected = true; }

void Relay::swap(uint32_t round, const Verdict& own, bool carries_verdict,
                 FunctionRef<void(std::vector<NetworkRequest>&)> complete) {
  constexpr auto kChannel = Peers::Channel::kCollectives;
  std::vector<NetworkRequest> requests;
  for (int host = 0; host < peers_.num_hosts(); ++host) {
    if (host == peers_.host_of(peers_.rank())) continue;
    Segment::Port& port = segment_.port(host);
    const int leader = peers_.ranks_on(host)[0];
    if (port.is_expected.exchange(false) || carries_verdict) {
      port.received_in = round;
      requests.push_back(peers_.recv(
          peers_.shared_bytes(segment_.incoming_bundle(host), kMaxMessageBytes), leader, kChannel));
    }
    const int64_t size_bytes = port.outgoing_bytes.exchange(0);
    if (size_bytes == 0 && !carries_verdict) continue;
    std::byte* const bundle = segment_.outgoing_bundle(host);
    store_unaligned(bundle + kHeaderBytes, BundleHeader{own, size_bytes});
    requests.push_back(
        peers_.send(peers_.shared_bytes(bundle, kFirstRecord + size_bytes), leader, kChannel));
  }
  complete(requests);
}

void Relay::add_verdicts(Verdict& verdict) const {
  for (int host = 0; host < peers_.num_hosts(); ++host) {
    if (host == peers_.host_of(peers_.rank())) continue;
    Verdict other = header_of(segment_.incoming_bundle(host)).verdict;
    // Each host takes as many rounds as its own ranks need.
    other.sum.flags &= ~Digest::kHasMore;
    verdict.add(other);
  }
}

void Relay::find_cells(uint32_t round, std::span<std::byte*> cells) const {
  for (int host = 0; host < peers_.num_hosts(); ++host) {
    if (host == peers_.host_of(peers_.rank()) || segment_.port(host).received_in != round) continue;
    std::byte* const bundle = segment_.incoming_bundle(host);
    const int64_t end = kFirstRecord + header_of(bundle).records_bytes;
    for (int64_t offset = kFirstRecord; offset < end;) {
      const auto [sender, receiver, size_bytes] = load_unaligned<RecordHeader>(bundle + offset);
      if (receiver == peers_.rank() || receiver == kAllReaders) {
        cells[sender] = bundle + offset + kHeaderBytes;
      }
      offset += record_bytes(size_bytes);
    }
  }
}

}  // namespace restride::distributed
