#pragma once

// Collectives inside one process: a tensor per rank goes in, and a new row-major one per rank, on
// that rank's device, comes out. The devices have one type and may repeat. Each op comes after the
// work on their current streams and before their later work, and does not block the host.

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "restride/core/reduce_op.h"
#include "restride/distributed/mesh.h"
#include "restride/plan/topology.h"
#include "restride/runtime/tensor.h"
#include "restride/runtime/where.h"

namespace restride {

struct CollectiveOptions {
  Topology topology = Topology::kAuto;
  /// Each hop is split over this many streams, from 1 to 32.
  int64_t num_links = 1;
  /// The tensors are on its devices, in order.
  std::optional<Mesh> mesh{};
  /// A number or a name. Each line of ranks along it is a group of its own; without it, all ranks
  /// form one.
  std::optional<std::variant<int64_t, std::string>> axis{};
};

/// Rank r of a group gets piece r of the reduction along `dim`, cut as Shard cuts it.
RESTRIDE_API std::vector<Tensor> reduce_scatter(const std::vector<Tensor>& xs, int64_t dim,
                                                Reduction op = ReduceOp::kSum,
                                                const CollectiveOptions& options = {},
                                                Where where = Where::current());

/// Every rank gets the group's tensors joined along `dim`, in which alone they may differ.
RESTRIDE_API std::vector<Tensor> all_gather(const std::vector<Tensor>& xs, int64_t dim,
                                            const CollectiveOptions& options = {},
                                            Where where = Where::current());

/// Every rank gets the same bits.
RESTRIDE_API std::vector<Tensor> all_reduce(const std::vector<Tensor>& xs,
                                            Reduction op = ReduceOp::kSum,
                                            const CollectiveOptions& options = {},
                                            Where where = Where::current());

/// Rank r gets piece r along `split_dim` of every tensor, joined along `concat_dim`, in which alone
/// they may differ.
RESTRIDE_API std::vector<Tensor> all_to_all(const std::vector<Tensor>& xs, int64_t split_dim,
                                            int64_t concat_dim,
                                            const CollectiveOptions& options = {},
                                            Where where = Where::current());

}  // namespace restride
