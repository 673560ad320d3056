#pragma once

// Room for the values that a schedule keeps between its steps.

#include <cstdint>
#include <vector>

#include "plan/move/move.h"

namespace restride::plan {

/// Where a buffer is: a device's index, or one of the two kinds of host memory.
using Place = int;
inline constexpr Place kPinnedHost = -1;
inline constexpr Place kPageableHost = -2;

constexpr bool is_host(Place place) { return place < 0; }

struct ScratchBuffer {
  Place place;
  int64_t size_bytes;
};

/// Lays out temporary boxes, in one buffer per place.
class ScratchSpace {
 public:
  /// The buffers are numbered from `first_buffer`.
  explicit ScratchSpace(size_t first_buffer) : first_buffer_(first_buffer) {}

  Operand take(Place place, const Dims& shape, DType dtype) {
    auto buffer = std::ranges::find(buffers_, place, &ScratchBuffer::place);
    if (buffer == buffers_.end()) buffer = buffers_.insert(buffer, {place, 0});
    Operand operand = Operand::of(static_cast<int>(first_buffer_ + (buffer - buffers_.begin())),
                                  dtype, Layout::contiguous(shape));
    operand.offset_bytes = buffer->size_bytes;
    buffer->size_bytes += round_up(product(shape) * itemsize(dtype), 64);
    return operand;
  }

  /// A dense box with the dimensions in the order of `like`, so that the host copies whole runs,
  /// which repeats where `like` does. It comes with the shape of its distinct elements.
  std::pair<Dims, Operand> take_like(Place place, Dims shape, const Operand& like) {
    const std::vector<int> order = nearest_first(like.strides_bytes);
    for (const int d : order) shape[d] = like.strides_bytes[d] == 0 ? 1 : shape[d];
    Operand operand = take(place, shape, like.dtype);
    int64_t stride = itemsize(like.dtype);
    for (const int d : order) {
      operand.strides_bytes[d] = like.strides_bytes[d] == 0 ? 0 : stride;
      stride *= shape[d];
    }
    return {shape, operand};
  }

  const std::vector<ScratchBuffer>& buffers() const { return buffers_; }

 private:
  size_t first_buffer_;
  std::vector<ScratchBuffer> buffers_;
};

}  // namespace restride::plan
