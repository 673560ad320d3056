#pragma once

// Computes the elements of computed tensors one by one, for `--verify`. It uses no plan or kernel.

#include <functional>
#include <map>

#include "checkpoint/quantized/computed.h"

namespace restride::checkpoint {

/// One thread's.
class ScalarCodec {
 public:
  /// Reads the elements of a tensor that have these row-major numbers.
  using ReadRun = std::function<void(const CatalogTensor&, Interval, std::byte*)>;

  explicit ScalarCodec(ReadRun read) : read_(std::move(read)) {}

  /// Packed.
  void compute(const Computed& computed, const Box& box, std::byte* out);

 private:
  struct Elements;

  Elements fetch(const CatalogTensor& tensor, const Box& box) const;
  void decode(const DecodedWeight& recipe, const Box& box, DType dtype, std::byte* out) const;
  void encode(const EncodedWeight& recipe, const Box& box, std::byte* out);
  const std::vector<float>& factors_of_row(const EncodedWeight& recipe, Dims index);

  ReadRun read_;
  /// Of the latest rows of blocks, by weight and first element.
  std::map<std::pair<const FoundScales*, int64_t>, std::vector<float>> factors_;
};

}  // namespace restride::checkpoint
