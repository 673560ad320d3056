#pragma once

#include <cstdint>
#include <vector>

#include "core/function_ref.h"
#include "plan/plan.h"
#include "plan/sharding.h"

namespace restride {

/// A rank's local tensor, as a buffer of a plan.
struct LocalBuffer {
  int buffer;
  const Layout* layout;
};

/// Plans a change of sharding one target rank at a time. Each of the rank's boxes comes straight
/// from its holders, in one move; the work grows with those moves and not with the mesh.
class Redistribution {
 public:
  /// Both describe the same tensor and must outlive this object. With `same_mesh`, a rank reads
  /// its own replica, and an axis that is Partial on both sides stays unreduced.
  Redistribution(const Sharding& from, const Sharding& to, bool same_mesh);

  /// Appends the moves that write `dst`, the new local tensor of `rank`. Across meshes, it reads a
  /// replica that `is_near`, if there is one.
  void append_moves(int64_t rank, LocalBuffer dst, FunctionRef<LocalBuffer(int64_t rank)> source_of,
                    FunctionRef<bool(int64_t rank)> is_near, std::vector<Move>& moves) const;

 private:
  /// The source ranks that hold a piece of one dimension: `rank_offset` is their share of the rank
  /// number, and `runs` leads from their local positions (a) to the target's (b).
  struct Holder {
    int64_t rank_offset;
    std::vector<SharedRun> runs;
  };

  /// One dimension of a target rank's shard, and the part of it that takes values from the source.
  struct Wanted {
    const IndexSet& region;
    const IndexSet& owned;
  };

  void find_holders(int dim, int axis, const IndexSet& held, int64_t rank_offset,
                    const Wanted& wanted, std::vector<Holder>& holders) const;
  std::optional<Region> owned_part(Region region, const Dims& coordinate) const;

  const Sharding& from_;
  const Sharding& to_;
  bool same_mesh_;
  Dims rank_strides_;                     // of the source mesh
  std::vector<int64_t> summand_offsets_;  // rank offsets of the values to reduce, in rank order
  std::vector<int64_t> replica_offsets_;  // and of the replicas to choose from
  std::vector<int> aligned_axes_;         // where the source has the target's coordinate
  std::vector<int> owner_axes_;           // new Partial axes on which one rank holds the value
  Expr expr_;
  ElementBytes identity_{};  // what the other ranks of those axes hold
};

/// The plan of one target rank when all local tensors are row-major. Buffer 0 is its output, and
/// buffer 1 + r the input of rank r.
Plan plan_rank(const Sharding& from, const Sharding& to, int64_t rank);

}  // namespace restride
