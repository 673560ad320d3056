#pragma once

// Lowers an exchange to a schedule. Its buffers are the rank's tensors and then one of scratch. On
// the host, the cells follow: the transport's own memory for what goes to and comes from each peer.

#include "plan/schedule/exchange.h"

namespace restride::plan {

struct ExchangeOptions {
  int num_tensors = 0;
  /// By tensor, those that must be read before anything is written. It may be empty.
  std::vector<bool> endangered{};
  /// A device, whose transport sends contiguous boxes from where they are, or kPageableHost.
  Place place = kPageableHost;
  /// The most that a peer gets in a round; the same on all ranks. A shared phase has its own.
  int64_t cell_bytes = INT64_MAX;
  int64_t shared_cell_bytes = INT64_MAX;

  // For the host alone.

  /// The most that a native collective takes at a time.
  int64_t native_bytes = INT64_MAX;
  /// The size from which a message may be read straight from its sender's memory, if that is
  /// mapped. With `has_single_copy`, the kernel copies from any other.
  std::optional<int64_t> direct_bytes{};
  bool has_single_copy = false;
  /// The size from which packing gets a form with non-temporal stores.
  int64_t non_temporal_bytes = INT64_MAX;
  /// They share a cache.
  int64_t ranks_on_host = 1;
};

/// It has at least one phase.
Schedule schedule_exchange(Exchange exchange, const ExchangeOptions& options);

}  // namespace restride::plan
