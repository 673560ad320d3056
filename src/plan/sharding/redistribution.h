#pragma once

// From two shardings of a tensor to the moves between them.

#include <cstdint>
#include <vector>

#include "core/function_ref.h"
#include "plan/move/plan.h"
#include "plan/sharding/sharding.h"

namespace restride::plan {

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

  /// Across meshes, a target reads the first of the nearest replicas.
  using Distance = FunctionRef<int64_t(int64_t source, int64_t target)>;
  using ReadVisitor = FunctionRef<void(int64_t target, const Dims& shape, const Dims& start)>;

  /// Appends the moves that write `dst`, the new local tensor of `rank`.
  void append_moves(int64_t rank, LocalBuffer dst, FunctionRef<LocalBuffer(int64_t rank)> source_of,
                    Distance distance, std::vector<Move>& moves) const;
  /// Visits the boxes of `source`'s local tensor that those moves read, each target's in their
  /// order.
  void for_each_read(int64_t source, Distance distance, ReadVisitor visit) const;

  bool reduces() const { return summand_offsets_.size() > 1; }
  /// A sender casts where that is all there is to do, and makes the values smaller.
  DType dtype_in_transit() const {
    const bool is_copy = !reduces() && expr_.divisor == 1;
    return is_copy && itemsize(to_.dtype()) < itemsize(from_.dtype()) ? to_.dtype() : from_.dtype();
  }
  /// Sharers are ranks that would all compute the same reduction.
  int64_t num_sharers() const;
  std::vector<int64_t> sharers_of(int64_t rank) const;
  /// From now on each of them writes only its piece along `dim`, cut as Shard cuts it.
  void reduce_in_pieces(int dim) { piece_dim_ = dim; }

 private:
  /// The ranks that hold a piece of one dimension: `rank_offset` is their share of the rank number,
  /// and `runs` leads from their local positions (a) to those of the rank that asks (b).
  struct Holder {
    int64_t rank_offset;
    std::vector<SharedRun> runs;
  };

  /// One dimension of a rank's shard, and the part of it that it asks about.
  struct Wanted {
    const IndexSet& region;
    const IndexSet& owned;
  };

  using HolderVisitor =
      FunctionRef<void(int64_t rank_offset, std::span<const std::vector<SharedRun>* const> runs)>;

  static void find_holders(const Sharding& sharding, int dim, int axis, const IndexSet& held,
                           int64_t rank_offset, const Wanted& wanted, std::vector<Holder>& holders);
  static void for_each_holder(const Sharding& sharding, const Region& region, const Region& owned,
                              HolderVisitor visit);
  /// Of the ranks that hold a box, the first one that `target` reads it from.
  int64_t first_source(int64_t holder_offset, int64_t target, Distance distance) const;
  void visit_owned(const Region& held, int64_t target, ReadVisitor visit) const;
  std::optional<Region> owned_part(Region region, const Dims& coordinate) const;

  const Sharding& from_;
  const Sharding& to_;
  bool same_mesh_;
  Dims rank_strides_;                     // of the source mesh
  std::vector<int64_t> summand_offsets_;  // rank offsets of the values to reduce, in rank order
  std::vector<int64_t> replica_offsets_;  // and of the replicas to choose from
  std::vector<int> aligned_axes_;         // where the source has the target's coordinate
  std::vector<int> owner_axes_;           // new Partial axes on which one rank holds the value
  std::vector<int> shared_axes_;          // from Partial to Replicate
  std::optional<int> piece_dim_;
  Expr expr_;
  ElementBytes identity_{};  // what the other ranks of those axes hold
};

}  // namespace restride::plan
