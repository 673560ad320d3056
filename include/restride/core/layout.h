#pragma once

// Shapes and strides, and the views that change only them.

#include <cstdint>
#include <optional>

#include "restride/core/dims.h"
#include "restride/core/export.h"

namespace restride {

/// Where a tensor's elements lie: element `i` is at `offset + sum(i[d] * strides[d])`, counted in
/// elements. Strides may be negative or zero. Dimension arguments may count from the end.
class RESTRIDE_API Layout {
 public:
  /// A scalar at offset 0.
  Layout() = default;
  /// Refuses negative sizes, and counts or offsets beyond 2^58.
  Layout(const Dims& shape, const Dims& strides, int64_t offset = 0);

  /// Row-major.
  static Layout contiguous(const Dims& shape);

  const Dims& shape() const { return shape_; }
  const Dims& strides() const { return strides_; }
  int64_t offset() const { return offset_; }
  int ndim() const { return shape_.size(); }
  int64_t numel() const { return numel_; }
  bool is_contiguous() const;

  /// The lowest and highest offsets of an element. Meaningless when there is none.
  int64_t min_offset() const;
  int64_t max_offset() const;

  /// Python's `start:stop:step`: bounds are clamped, negative ones count from the end.
  Layout slice(int64_t dim, std::optional<int64_t> start, std::optional<int64_t> stop,
               int64_t step = 1) const;
  Layout select(int64_t dim, int64_t index) const;
  Layout unsqueeze(int64_t dim) const;
  Layout permute(const Dims& dims) const;
  Layout transpose(int64_t dim0, int64_t dim1) const;
  Layout flip(const Dims& dims) const;
  /// Broadcasts. A size of -1 keeps that dimension.
  Layout expand(const Dims& shape) const;
  /// The same elements in a new shape (one size may be -1), or nothing if no strides can do it.
  std::optional<Layout> reshape(const Dims& shape) const;

  friend bool operator==(const Layout&, const Layout&) = default;

 private:
  Dims shape_;
  Dims strides_;
  int64_t offset_ = 0;
  int64_t numel_ = 1;
};

}  // namespace restride
