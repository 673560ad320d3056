#pragma once

// Tensors, and how to allocate them or wrap memory that exists.

#include <cstdint>
#include <memory>
#include <optional>

#include "restride/core/dtype.h"
#include "restride/core/export.h"
#include "restride/core/layout.h"
#include "restride/core/scalar.h"
#include "restride/runtime/device.h"
#include "restride/runtime/where.h"

namespace restride::runtime {
struct Storage;
}  // namespace restride::runtime

namespace restride {

class Stream;

struct WrapOptions {
  /// In elements. Row-major if absent.
  std::optional<Dims> strides{};
  /// Held for as long as any view of the tensor. Without one, the caller keeps the memory alive.
  std::shared_ptr<void> owner{};
  bool read_only = false;
  Device device{};
};

/// A typed, strided view of shared memory. Copying a Tensor copies the view, never the elements,
/// and `const` protects only the view. The view methods are those of Layout.
class RESTRIDE_API Tensor {
 public:
  Tensor(std::shared_ptr<runtime::Storage> storage, const Layout& layout, DType dtype)
      : storage_(std::move(storage)), layout_(layout), dtype_(dtype) {}

  /// Views memory that restride did not allocate. `data` is the first element, at any alignment.
  static Tensor wrap(void* data, const Dims& shape, DType dtype, WrapOptions options = {});

  const Layout& layout() const { return layout_; }
  const Dims& shape() const { return layout_.shape(); }
  const Dims& strides() const { return layout_.strides(); }
  int ndim() const { return layout_.ndim(); }
  int64_t numel() const { return layout_.numel(); }
  int64_t nbytes() const { return numel() * itemsize(dtype_); }
  bool is_contiguous() const { return layout_.is_contiguous(); }
  DType dtype() const { return dtype_; }
  Device device() const;
  bool read_only() const;
  bool is_pinned() const;
  /// The first element.
  void* data_ptr() const;
  const std::shared_ptr<runtime::Storage>& storage() const { return storage_; }

  Tensor slice(int64_t dim, std::optional<int64_t> start, std::optional<int64_t> stop,
               int64_t step = 1) const {
    return with(layout_.slice(dim, start, stop, step));
  }
  Tensor select(int64_t dim, int64_t index) const { return with(layout_.select(dim, index)); }
  Tensor unsqueeze(int64_t dim) const { return with(layout_.unsqueeze(dim)); }
  Tensor permute(const Dims& dims) const { return with(layout_.permute(dims)); }
  Tensor transpose(int64_t dim0, int64_t dim1) const { return with(layout_.transpose(dim0, dim1)); }
  Tensor flip(const Dims& dims) const { return with(layout_.flip(dims)); }
  Tensor expand(const Dims& shape) const { return with(layout_.expand(shape)); }
  /// A reshape that refuses to copy; the free function `reshape` copies when it must.
  Tensor view(const Dims& shape) const;
  /// Any view that stays inside the storage. `offset` counts elements from the storage's start and
  /// defaults to this view's.
  Tensor as_strided(const Dims& shape, const Dims& strides,
                    std::optional<int64_t> offset = std::nullopt) const;

  /// The ops `fill`, `copy` and `contiguous`.
  const Tensor& fill_(const Scalar& value, Where where = Where::current()) const;
  const Tensor& copy_(const Tensor& src, bool non_blocking = false,
                      Where where = Where::current()) const;
  Tensor clone(Where where = Where::current()) const;
  /// This view if it is on `device`, and else a row-major copy there. A non-blocking copy to the
  /// CPU is pinned.
  Tensor to(Device device, bool non_blocking = false, Where where = Where::current()) const;
  /// This view if it has that dtype, and else a row-major cast.
  Tensor to(DType dtype, Where where = Where::current()) const;
  /// Becomes row-major with this shape, over the storage from its first element on. If that is too
  /// short, it is copied to a new one, which earlier views do not share; wrapped memory is refused.
  Tensor& resize_(const Dims& shape, Where where = Where::current());

  /// Once the memory is freed, keeps it from being reused until `stream` has done the work that it
  /// has by then. It orders nothing. Host memory needs no such call, and ignores it.
  void record_stream(const Stream& stream) const;

 private:
  Tensor with(const Layout& layout) const { return {storage_, layout, dtype_}; }

  std::shared_ptr<runtime::Storage> storage_;
  Layout layout_;
  DType dtype_;
};

/// Row-major and uninitialized. Pinned memory is host memory that devices copy from asynchronously.
RESTRIDE_API Tensor empty(const Dims& shape, DType dtype = DType::kFloat32, Device device = {},
                          bool pinned = false);

/// The same with any strides, in elements.
RESTRIDE_API Tensor empty_strided(const Dims& shape, const Dims& strides,
                                  DType dtype = DType::kFloat32, Device device = {},
                                  bool pinned = false);

/// A complex tensor as reals, with a last dimension of 2.
RESTRIDE_API Tensor view_as_real(const Tensor& x);
/// The inverse. The last dimension has size 2 and stride 1; other strides and the offset are even.
RESTRIDE_API Tensor view_as_complex(const Tensor& x);

}  // namespace restride
