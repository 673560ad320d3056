#include "checkpoint/quantized/computed.h"

#include <algorithm>

namespace restride::checkpoint {

void FoundScales::put(int64_t first, std::span<const float> scales) {
  const std::scoped_lock lock(mutex_);
  if (!came_first_) runs_[first].assign(scales.begin(), scales.end());
}

bool FoundScales::take(int64_t first, std::span<float> scales) {
  const std::scoped_lock lock(mutex_);
  came_first_ = came_first_ || (first == 0 && runs_.empty());
  const auto found = runs_.find(first);
  if (found == runs_.end() || found->second.size() != scales.size()) return false;
  std::ranges::copy(found->second, scales.begin());
  runs_.erase(found);
  return true;
}

CatalogTensor add_computed(Catalog& catalog, Computed computed, const CatalogTensor& beside) {
  CatalogTensor tensor{computed.dtype, computed.shape, {}};
  tensor.pieces.push_back(
      {catalog.intern(plan::to_region(Box::whole(tensor.shape))), catalog.files.size(), 0});
  catalog.files.push_back({.path = catalog.path_of(beside.pieces[0]),
                           .size_bytes = tensor.size_bytes(),
                           .computed = std::make_shared<const Computed>(std::move(computed))});
  return tensor;
}

ComputedView::ComputedView(DType dtype, const Dims& shape, const StoredShard& shard,
                           const Layout& view)
    : box{unravel(shard.offset_bytes / itemsize(dtype) + view.offset(), shape),
          Dims::filled(shape.size(), 1)},
      dims(Dims::filled(view.ndim(), -1)),
      view_shape_(view.shape()) {
  // Views only slice and permute, so a stride tells which dimension it is.
  const Dims strides = Layout::contiguous(shape).strides();
  for (int v = 0; v < view.ndim(); ++v) {
    for (int d = 0; d < strides.size() && view_shape_[v] > 1; ++d) {
      if (strides[d] != view.strides()[v] || shape[d] == 1) continue;
      dims[v] = d;
      box.shape[d] = view_shape_[v];
    }
  }
}

Layout ComputedView::of_packed_box() const {
  const Dims packed = Layout::contiguous(box.shape).strides();
  Dims strides = Dims::filled(dims.size(), 1);
  for (int v = 0; v < dims.size(); ++v) {
    if (dims[v] >= 0) strides[v] = packed[static_cast<int>(dims[v])];
  }
  return {view_shape_, strides};
}

Layout ComputedView::box_in(const Layout& layout) const {
  Dims strides = Dims::filled(box.shape.size(), 1);
  for (int v = 0; v < dims.size(); ++v) {
    if (dims[v] >= 0) strides[static_cast<int>(dims[v])] = layout.strides()[v];
  }
  return {box.shape, strides, layout.offset()};
}

}  // namespace restride::checkpoint
