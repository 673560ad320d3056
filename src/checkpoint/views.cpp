#include "checkpoint/views.h"

namespace restride::checkpoint {
namespace {

/// `view` is of the shard's own elements. Nothing is added if it is empty.
void add_view(Catalog& catalog, CatalogTensor& to, const StoredShard& shard, plan::Region region,
              const Layout& view) {
  if (view.numel() == 0) return;
  to.pieces.push_back({catalog.intern(std::move(region)), shard.file,
                       shard.offset_bytes + view.offset() * itemsize(to.dtype),
                       catalog.intern(view.shape(), view.strides())});
}

/// An empty tensor still has a piece, which says what file it is from.
CatalogTensor finished(Catalog& catalog, CatalogTensor tensor, const CatalogTensor& from) {
  if (tensor.pieces.empty()) {
    tensor.pieces.push_back(
        {catalog.intern(plan::to_region(Box::whole(tensor.shape))), from.pieces[0].file, 0});
  }
  return tensor;
}

plan::IndexSet shifted(const plan::IndexSet& indices, int64_t by) {
  plan::IndexSet result;
  for (const auto [begin, end] : indices.intervals()) result.append({begin + by, end + by});
  return result;
}

}  // namespace

CatalogTensor sliced(Catalog& catalog, const CatalogTensor& tensor, int dim, Interval range) {
  CatalogTensor result{tensor.dtype, tensor.shape, {}};
  result.shape[dim] = range.size();
  for (const StoredShard& shard : tensor.pieces) {
    const plan::IndexSet& held = (*shard.region)[dim];
    const Interval local{held.count_below(range.begin), held.count_below(range.end)};
    if (local.empty()) continue;
    plan::Region region = *shard.region;
    region[dim] = shifted(held.take(local), -range.begin);
    add_view(catalog, result, shard, std::move(region),
             shard.layout().slice(dim, local.begin, local.end));
  }
  return finished(catalog, std::move(result), tensor);
}

CatalogTensor transposed(Catalog& catalog, const CatalogTensor& tensor, int dim, int other_dim) {
  CatalogTensor result{tensor.dtype, tensor.shape, {}};
  std::swap(result.shape[dim], result.shape[other_dim]);
  for (const StoredShard& shard : tensor.pieces) {
    plan::Region region = *shard.region;
    std::swap(region[dim], region[other_dim]);
    add_view(catalog, result, shard, std::move(region), shard.layout().transpose(dim, other_dim));
  }
  return finished(catalog, std::move(result), tensor);
}

CatalogTensor joined(Catalog& catalog, std::span<const CatalogTensor> parts, int dim) {
  CatalogTensor result{parts[0].dtype, parts[0].shape, {}};
  result.shape[dim] = 0;
  for (const CatalogTensor& part : parts) {
    for (const StoredShard& shard : part.pieces) {
      plan::Region region = *shard.region;
      region[dim] = shifted(region[dim], result.shape[dim]);
      add_view(catalog, result, shard, std::move(region), shard.layout());
    }
    result.shape[dim] += part.shape[dim];
  }
  return finished(catalog, std::move(result), parts[0]);
}

CatalogTensor unsqueezed(Catalog& catalog, const CatalogTensor& tensor, int dim) {
  CatalogTensor result{tensor.dtype, tensor.shape, {}};
  result.shape.insert(dim, 1);
  for (const StoredShard& shard : tensor.pieces) {
    plan::Region region = *shard.region;
    region.emplace(region.begin() + dim, Interval{0, 1});
    add_view(catalog, result, shard, std::move(region), shard.layout().unsqueeze(dim));
  }
  return finished(catalog, std::move(result), tensor);
}

std::vector<CatalogTensor> unstacked(Catalog& catalog, const CatalogTensor& tensor, int dim) {
  Dims shape = tensor.shape;
  shape.erase(dim);
  std::vector results(tensor.shape[dim], CatalogTensor{tensor.dtype, shape, {}});
  for (const StoredShard& shard : tensor.pieces) {
    plan::Region region = *shard.region;
    region.erase(region.begin() + dim);
    int64_t local = 0;
    for (const auto [begin, end] : (*shard.region)[dim].intervals()) {
      for (int64_t i = begin; i < end; ++i) {
        add_view(catalog, results[i], shard, region, shard.layout().select(dim, local++));
      }
    }
  }
  for (CatalogTensor& result : results) result = finished(catalog, std::move(result), tensor);
  return results;
}

}  // namespace restride::checkpoint
