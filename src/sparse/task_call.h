#pragma once

// How an op gets from tensors to tasks.

#include <initializer_list>
#include <optional>

#include "core/check.h"
#include "restride/sparse/ops.h"
#include "runtime/device/call_site.h"
#include "runtime/device/runtime.h"
#include "runtime/interop/framework.h"
#include "tasks/task.h"

namespace restride::sparse {

/// Gives a task its pointers, and notes for the executor what they point into.
class TaskArguments {
 public:
  /// A tensor that is not row-major and aligned is copied first.
  const uint8_t* read(const Tensor& tensor);
  /// The tensor is row-major and aligned, but for a box of a result that the task knows.
  uint8_t* write(const Tensor& tensor);

  template <class T>
  const T* read_as(const Tensor& tensor) {
    return reinterpret_cast<const T*>(read(tensor));
  }
  int64_t* write_longs(const Tensor& tensor) { return reinterpret_cast<int64_t*>(write(tensor)); }
  tasks::Ints read_ints(const Tensor& tensor);
  tasks::Ints write_ints(const Tensor& tensor);
  tasks::Floats read_floats(const Tensor& tensor);
  tasks::Floats write_floats(const Tensor& tensor);
  /// One for each element.
  tasks::Boundaries read_boundaries(const Tensor& tensor) {
    return {read_ints(tensor), tensor.numel()};
  }

  LaunchOptions& accesses() { return accesses_; }

 private:
  void note(std::vector<Tensor>& list, const Tensor& tensor);

  LaunchOptions accesses_;
};

/// An op's argument, which may be absent.
struct Named {
  Named(const char* own_name, const Tensor& own) : name(own_name), tensor(&own) {}
  Named(const char* own_name, const std::optional<Tensor>& own)
      : name(own_name), tensor(own ? &*own : nullptr) {}
  Named(const char* own_name, const Tensor* own) : name(own_name), tensor(own) {}

  const char* name;
  const Tensor* tensor;
};

/// One op on one device. While it lives, that device's current stream is the inputs' framework's.
class TaskCall : public TaskArguments {
 public:
  /// `op` lives as long as the process. The first input is present. `list` has more of them.
  TaskCall(const char* op, Where where, std::initializer_list<Named> inputs,
           const char* list_name = "", std::span<const Tensor> list = {});

  const char* op() const { return op_; }
  Device device() const { return like_->device(); }
  runtime::Runtime& runtime() const { return *runtime_; }

  Tensor result(const Dims& shape, DType dtype) const;
  Tensor scratch(const Dims& shape, DType dtype = DType::kInt64) const;

  /// Steps of about an item's work, or `factor` times that.
  tasks::Grid grid(int64_t total, int64_t bytes_each, int64_t factor = 1) const;
  /// With the tensors that were named since the last one.
  void run(const tasks::AnyTask& work, int64_t items, int64_t bytes);
  /// After other work that the op has enqueued.
  void join() { streams_->join(); }

  /// Makes what the following tasks find wrong an error of `wait` or `fetch`, which must follow.
  void expect_to_wait();
  /// Checks a result's size, or without one expects to wait for it.
  void check_hint(const char* name, std::optional<int64_t> size) {
    size ? check_size(name, *size) : expect_to_wait();
  }
  void wait();
  /// Waits, and gives the int64 values.
  std::vector<int64_t> fetch(const Tensor& values);
  int64_t fetch_last(const Tensor& values) {
    return fetch(values.slice(0, -1, std::nullopt)).front();
  }

  /// These throw ValueError.
  void check_ints(std::initializer_list<Named> tensors) const;
  void check_ndim(Named tensor, int ndim) const;
  void check_dtype(Named tensor, DType dtype) const;
  void check_size(const char* name, int64_t size) const;
  /// `tensor` has `count` entries in its first dimension, one for each of `what`.
  void check_one_each(Named tensor, int64_t count, const char* what) const;
  /// Positions up to `count` must fit the dtype of `tensor`.
  void check_counts_to(Named tensor, int64_t count) const;

 private:
  const char* op_;
  runtime::CallScope scope_;
  const Tensor* like_;
  std::shared_ptr<runtime::Runtime> runtime_;
  std::optional<runtime::FrameworkStreams> streams_;
  std::optional<Tensor> findings_;
};

/// Whether tasks can use it as it is.
bool is_dense(const Tensor& tensor);
tasks::Grid make_grid(int64_t total, int64_t step);
/// Refuses other dtypes than float32, float16 and bfloat16.
tasks::RowType float_type(std::string_view op, const char* name, DType dtype);
/// Refuses other types than those.
DType float_dtype(std::string_view op, const char* name, SparseType type);

}  // namespace restride::sparse
