#pragma once

// Quantizes and dequantizes boxes of weights, as moves on the device of the output.

#include "checkpoint/quantized/computed.h"
#include "core/function_ref.h"

namespace restride::checkpoint {

/// Gives a box of a catalog's tensor, packed, on that device.
using FetchBox = FunctionRef<Tensor(const CatalogTensor& tensor, const Box& box, Device device)>;

/// `out` has the box's shape. Work on a GPU is enqueued on the current stream.
void dequantize_box(const DecodedWeight& recipe, const Box& box, const Tensor& out, FetchBox fetch);
void quantize_box(const EncodedWeight& recipe, const Box& box, const Tensor& out, FetchBox fetch);

}  // namespace restride::checkpoint
