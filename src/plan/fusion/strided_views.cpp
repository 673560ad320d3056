#include "plan/fusion/strided_views.h"

#include <algorithm>

#include "core/check.h"
#include "plan/move/move.h"
#include "plan/move/overlap.h"

namespace restride::plan {
namespace {

/// Looks through a cat, so that writing row after row gives one cat and not a deep graph.
void add_range(std::vector<NodePtr>& pieces, const NodePtr& whole, int dim, Interval range) {
  if (whole->kind != Node::Kind::kCat || whole->dim != dim) {
    pieces.push_back(graph::slice(whole, dim, range.begin, 1, range.size()));
    return;
  }
  for (size_t i = 0; i < whole->operands.size(); ++i) {
    const Interval own = intersect(range, {whole->starts[i], whole->starts[i + 1]});
    if (own.empty()) continue;
    pieces.push_back(
        graph::slice(whole->operands[i], dim, own.begin - whole->starts[i], 1, own.size()));
  }
}

Dims by_falling_stride(const Layout& layout) {
  Dims order;
  for (const int d : nearest_first(layout.strides())) order.insert(0, d);
  return order;
}

/// Evenly spaced elements.
struct Run {
  int64_t count;
  int64_t step;
};

/// Where `view` would be if `sorted` had no gaps. With rows of 4 that are 10 apart, a stride of 10
/// becomes 4, and an offset of 11 becomes 5.
std::optional<Layout> without_gaps(const Layout& sorted, const Layout& view) {
  std::vector<Run> runs;
  int64_t inner = 1;
  for (int d = 0; d < sorted.ndim(); ++d) {
    const Run run{sorted.shape()[d], sorted.strides()[d]};
    if (run.count == 1 || run.step == 0) continue;
    inner *= run.count;
    if (!runs.empty() && runs.back().step == run.count * run.step) {
      runs.back() = {runs.back().count * run.count, run.step};
    } else {
      runs.push_back(run);
    }
  }
  Dims left = view.strides();
  for (int d = 0; d < view.ndim(); ++d) left[d] *= view.shape()[d] > 1 ? 1 : 0;
  int64_t offset_left = view.offset();
  Dims strides = Dims::filled(view.ndim(), 0);
  int64_t offset = 0;
  for (const auto [count, step] : runs) {
    inner /= count;
    int64_t last = offset_left / step;
    offset += last * inner;
    offset_left %= step;
    for (int d = 0; d < view.ndim(); ++d) {
      last += left[d] / step * (view.shape()[d] - 1);
      strides[d] += left[d] / step * inner;
      left[d] %= step;
    }
    if (last >= count) return std::nullopt;
  }
  if (offset_left != 0 || left != Dims::filled(view.ndim(), 0)) return std::nullopt;
  return Layout(view.shape(), strides, offset);
}

int64_t span_of(std::span<const Run> runs) {
  int64_t span = 1;
  for (const Run run : runs) span += (run.count - 1) * run.step;
  return span;
}

/// Replaces, from dimension `dim` on, the elements that lie at `start` and along `runs`, counted
/// in row-major order. No run crosses from one index of a dimension to the next by adding up.
NodePtr with_runs(const NodePtr& whole, int dim, int64_t start, std::span<const Run> runs,
                  const NodePtr& part) {
  if (dim == whole->shape.size()) return graph::reshape(part, whole->shape);
  const int64_t size = whole->shape[dim];
  const int64_t inner =
      product(Dims(std::span(whole->shape.begin() + dim + 1, whole->shape.end())));
  const auto own = std::ranges::count_if(runs, [&](Run run) { return run.step >= inner; });
  const Run first = own == 0 ? Run{1, 1} : Run{runs[0].count, runs[0].step / inner};
  runs = runs.subspan(own == 0 ? 0 : 1);
  if (own <= 1) {
    const NodePtr old = graph::slice(whole, dim, start / inner, first.step, first.count);
    return with_slice(whole, dim, start / inner, first.step,
                      with_runs(old, dim + 1, start % inner, runs, part));
  }
  // The dimension becomes two, with a row for each element of the first run. The last row may reach
  // past its end.
  const int64_t row = first.step * inner;
  const int64_t begin = (start % row + span_of(runs) <= row ? start - start % row : start) / inner;
  const int64_t count = std::min(first.count * first.step, size - begin);
  const NodePtr old = graph::pad(graph::slice(whole, dim, begin, 1, count), dim, 0,
                                 first.count * first.step - count, {});
  Dims rows = whole->shape;
  rows[dim] = first.step;
  rows.insert(dim, first.count);
  const NodePtr changed =
      with_runs(graph::reshape(old, rows), dim + 1, start - begin * inner, runs, part);
  return with_slice(whole, dim, begin, 1,
                    graph::slice(graph::reshape(changed, old->shape), dim, 0, 1, count));
}

/// `shape` with the neighbours merged whose border the runs cross.
Dims merged_for(const Dims& shape, int64_t start, std::span<const Run> runs) {
  Dims merged = {1};
  int64_t inner = 1;
  for (int d = shape.size() - 1; d >= 0; --d) {
    merged[0] *= shape[d];
    inner *= shape[d];
    const auto outer = std::ranges::count_if(runs, [&](Run run) { return run.step >= inner; });
    const bool is_clean =
        start % inner + span_of(runs.subspan(outer)) <= inner &&
        std::ranges::all_of(runs.first(outer), [&](Run run) { return run.step % inner == 0; });
    if (d > 0 && is_clean) merged.insert(0, 1);
  }
  return merged;
}

}  // namespace

NodePtr with_slice(const NodePtr& whole, int dim, int64_t start, int64_t step, NodePtr part) {
  const int64_t count = part->shape[dim];
  if (count == 0) return whole;
  if (step < 0) {
    start += (count - 1) * step;
    step = -step;
    part = graph::slice(part, dim, count - 1, -1, count);
  }
  const int64_t end = start + (count - 1) * step + 1;
  if (step > 1 && count > 1) {
    // As rows of `step`, whose first column is replaced; the last element has no row to itself.
    const int64_t span = (count - 1) * step;
    const NodePtr old = graph::slice(whole, dim, start, 1, span);
    Dims rows = old->shape;
    rows[dim] = step;
    rows.insert(dim, count - 1);
    const NodePtr rest = graph::slice(graph::reshape(old, rows), dim + 1, 1, 1, step - 1);
    rows[dim + 1] = 1;
    const NodePtr column = graph::reshape(graph::slice(part, dim, 0, 1, count - 1), rows);
    part = graph::cat({graph::reshape(graph::cat({column, rest}, dim + 1), old->shape),
                       graph::slice(part, dim, count - 1, 1, 1)},
                      dim);
  }
  std::vector<NodePtr> pieces;
  add_range(pieces, whole, dim, {0, start});
  pieces.push_back(part);
  add_range(pieces, whole, dim, {end, whole->shape[dim]});
  return graph::cat(std::move(pieces), dim);
}

StridedView::StridedView(const Layout& base, const Layout& view)
    : base_(base), view_(view), order_(by_falling_stride(base)) {
  if (view.numel() == 0) return;
  const auto is_forward = [](const Layout& layout) {
    return std::ranges::none_of(layout.strides(), [](int64_t stride) { return stride < 0; });
  };
  const bool is_within_span = is_forward(base) && is_forward(view) && base.numel() > 0 &&
                              view.offset() >= 0 &&
                              view.max_offset() <= base.max_offset() - base.offset();
  if (is_within_span) positions_ = without_gaps(base.permute(order_), view);
  RESTRIDE_CHECK(
      positions_ || (is_within_span && self_overlap(base) != Overlap::kNo),
      "as_strided: shape {} with strides {} and offset {} does not stay among the elements of a "
      "tensor of shape {} and strides {}",
      to_string(view.shape()), to_string(view.strides()), view.offset(), to_string(base.shape()),
      to_string(base.strides()));
}

NodePtr StridedView::in_memory_order(const NodePtr& whole) const {
  NodePtr node = whole;
  for (int d = 0; d < base_.ndim(); ++d) {
    if (base_.strides()[d] == 0) node = graph::slice(node, d, 0, 1, 1);
  }
  return graph::permute(node, order_);
}

NodePtr StridedView::read(const NodePtr& whole) const {
  if (view_.numel() == 0) return graph::expand(graph::constant(0, whole->dtype), view_.shape());
  bool is_in_place = whole->view.has_value();
  for (int d = 0; is_in_place && d < base_.ndim(); ++d)
    is_in_place = base_.shape()[d] == 1 || base_.strides()[d] == whole->view->layout.strides()[d];
  if (is_in_place) {
    return graph::input(
        whole->view->buffer,
        {view_.shape(), view_.strides(), whole->view->layout.offset() + view_.offset()},
        whole->dtype);
  }
  if (!positions_) {
    fail("as_strided: a tensor of shape {} and strides {} overlaps itself; clone it first",
         to_string(base_.shape()), to_string(base_.strides()));
  }
  return graph::strided(in_memory_order(whole), *positions_);
}

NodePtr StridedView::write(const NodePtr& whole, const NodePtr& part) const {
  if (view_.numel() == 0) return whole;
  const Layout positions = positions_.value_or(view_);
  const Dims order = by_falling_stride(positions);
  std::vector<Run> runs;
  bool is_distinct = positions_ && self_overlap(base_) == Overlap::kNo;
  for (int i = order.size() - 1; i >= 0; --i) {
    const auto d = static_cast<int>(order[i]);
    if (positions.shape()[d] == 1) continue;
    is_distinct = is_distinct && positions.strides()[d] >= span_of(runs);
    runs.insert(runs.begin(), {positions.shape()[d], positions.strides()[d]});
  }
  RESTRIDE_CHECK(is_distinct,
                 "copy: the destination, of shape {} and strides {}, overlaps itself or views a "
                 "tensor that does; clone it first",
                 to_string(view_.shape()), to_string(view_.strides()));
  const NodePtr sorted = in_memory_order(whole);
  const NodePtr changed =
      with_runs(graph::reshape(sorted, merged_for(sorted->shape, positions.offset(), runs)), 0,
                positions.offset(), runs, graph::permute(part, order));
  Dims inverse = order_;
  for (int d = 0; d < order_.size(); ++d) inverse[static_cast<int>(order_[d])] = d;
  return graph::permute(graph::reshape(changed, sorted->shape), inverse);
}

}  // namespace restride::plan
