#pragma once

// Views that are given by strides, and writes through views. Nodes are immutable, so a write gives
// a cat of the old and the new parts.

#include <optional>

#include "plan/fusion/graph.h"

namespace restride::plan {

/// `whole` with `part` at every `step`th index of `dim` from `start`.
NodePtr with_slice(const NodePtr& whole, int dim, int64_t start, int64_t step, NodePtr part);

/// Some of the elements of a value whose memory has the layout `base`. No stride is negative.
class StridedView {
 public:
  /// The offset of `view` counts from the first element of `base`. Refuses a view that leaves it.
  StridedView(const Layout& base, const Layout& view);

  NodePtr read(const NodePtr& whole) const;
  /// `whole` with the view's elements replaced. Refuses a view or a base that overlaps itself.
  NodePtr write(const NodePtr& whole, const NodePtr& part) const;

 private:
  NodePtr in_memory_order(const NodePtr& whole) const;

  Layout base_;
  Layout view_;
  /// The base's dimensions by falling stride.
  Dims order_;
  /// Of the view's elements, among the base's distinct ones in that order.
  std::optional<Layout> positions_;
};

}  // namespace restride::plan
