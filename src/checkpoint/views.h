#pragma once

// Rearranges a catalog's tensors without reading them: each result names the same stored bytes.
// The tensors have been located.

#include <span>
#include <vector>

#include "checkpoint/catalog.h"

namespace restride::checkpoint {

CatalogTensor sliced(Catalog& catalog, const CatalogTensor& tensor, int dim, Interval range);
CatalogTensor transposed(Catalog& catalog, const CatalogTensor& tensor, int dim, int other_dim);
/// They have one dtype, and one shape but for `dim`.
CatalogTensor joined(Catalog& catalog, std::span<const CatalogTensor> parts, int dim);
/// With a new dimension of size 1.
CatalogTensor unsqueezed(Catalog& catalog, const CatalogTensor& tensor, int dim);
/// One for each index of `dim`, without that dimension.
std::vector<CatalogTensor> unstacked(Catalog& catalog, const CatalogTensor& tensor, int dim);

}  // namespace restride::checkpoint
