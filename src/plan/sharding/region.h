#pragma once

// A region is the part of a tensor that a shard holds: a set of indices for each dimension.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/box.h"
#include "core/function_ref.h"

namespace restride::plan {

/// Some of the indices of one dimension, as rising intervals that are neither empty nor touching.
/// A shard stores them packed: of {[0,2), [4,6)}, index 4 is at local position 2.
class IndexSet {
 public:
  IndexSet() = default;
  explicit IndexSet(Interval interval) { append(interval); }

  /// Adds indices beyond all those present.
  void append(Interval interval);
  void append(const IndexSet& later);

  std::span<const Interval> intervals() const { return intervals_; }
  int64_t size() const { return size_; }

  /// The indices at local positions `local`.
  IndexSet take(Interval local) const;
  /// How many indices are below `index`.
  int64_t count_below(int64_t index) const;

  friend auto operator<=>(const IndexSet&, const IndexSet&) = default;

 private:
  std::vector<Interval> intervals_;
  int64_t size_ = 0;
};

/// Indices that two sets share and both store consecutively, by their local positions.
struct SharedRun {
  int64_t start_in_a;
  int64_t start_in_b;
  int64_t size;
};

std::vector<SharedRun> shared_runs(const IndexSet& a, const IndexSet& b);
IndexSet intersect(const IndexSet& a, const IndexSet& b);

/// A shard: the list of boxes formed by one set of indices per dimension. Its local tensor is
/// those boxes packed together.
using Region = std::vector<IndexSet>;

Region to_region(const Box& box);
Dims local_shape(const Region& region);
Region intersect(const Region& a, const Region& b);
bool is_single_box(const Region& region);

/// [0, extent) cut wherever one of the regions begins or ends along `dim`.
std::vector<Interval> split_at_boundaries(std::span<const Region* const> regions, int dim,
                                          int64_t extent);

/// "[0:2 4:6, 0:8]".
std::string to_string(const Region& region);

/// Visits each box that two regions share, by its shape and its start in each local tensor.
using SharedBoxVisitor = FunctionRef<void(const Dims& shape, const Dims& in_a, const Dims& in_b)>;
void for_each_shared_box(const Region& a, const Region& b, SharedBoxVisitor visit);
/// The same, from each dimension's shared runs.
void for_each_shared_box(std::span<const std::vector<SharedRun>* const> runs,
                         SharedBoxVisitor visit);

}  // namespace restride::plan
