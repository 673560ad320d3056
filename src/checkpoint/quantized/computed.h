#pragma once

// Elements that are in no file, and are made as they are read. A catalog lists each such tensor as
// a file in row-major order, so that pieces can name parts of it as they do of any other.

#include <map>
#include <memory>
#include <mutex>
#include <variant>

#include "checkpoint/quantized/weights.h"
#include "core/numbers/element.h"

namespace restride::checkpoint {

/// That of e4m3, to which a block's largest magnitude is scaled.
inline constexpr float kLargestCode = 448;
/// A block of smaller values is scaled as if it had this one, so that its factor stays finite.
inline constexpr float kLeastMagnitude = 0x1p-110F;

struct DecodedWeight {
  QuantizedWeight weight;
  bool has_reordered_groups = false;
};

/// Keeps the scales that were found along with codes until they are asked for, so that a weight is
/// read once for both. Thread-safe.
class FoundScales {
 public:
  /// Blocks have row-major numbers.
  void put(int64_t first, std::span<const float> scales);
  /// Fills all of `scales`, or none.
  bool take(int64_t first, std::span<float> scales);

 private:
  std::mutex mutex_;
  std::map<int64_t, std::vector<float>> runs_;
  /// The scales were asked for before the codes, so nobody will take them.
  bool came_first_ = false;
};

/// A weight's 8-bit codes, or its scales.
struct EncodedWeight {
  std::string name;
  CatalogTensor input;
  bool gives_scales = false;
  std::shared_ptr<FoundScales> found;
};

struct Computed {
  DType dtype;
  Dims shape;
  /// The first is a constant.
  std::variant<ElementBytes, DecodedWeight, EncodedWeight> recipe;
};

/// Adds it to the catalog's files. Errors name the file of `beside`.
CatalogTensor add_computed(Catalog& catalog, Computed computed, const CatalogTensor& beside);

/// The elements that a view of a computed shard stands for.
struct ComputedView {
  ComputedView(const Computed& computed, const StoredShard& shard, const Layout& view)
      : ComputedView(computed.dtype, computed.shape, shard, view) {}
  /// For any other file that stands for one row-major tensor.
  ComputedView(DType dtype, const Dims& shape, const StoredShard& shard, const Layout& view);

  /// The view, of a buffer that holds the box packed.
  Layout of_packed_box() const;
  /// The box, of a buffer in which the view has this layout.
  Layout box_in(const Layout& layout) const;

  Box box;
  /// The box's dimension for each of the view's, or -1 where that has size 1.
  Dims dims;

 private:
  Dims view_shape_;
};

}  // namespace restride::checkpoint
