#include "sparse/task_call.h"

#include <algorithm>
#include <cstring>

#include "core/arithmetic.h"
#include "restride/ops/ops.h"
#include "tasks/messages.h"

namespace restride::sparse {

bool is_dense(const Tensor& tensor) {
  return tensor.numel() == 0 ||
         (tensor.is_contiguous() &&
          reinterpret_cast<uintptr_t>(tensor.data_ptr()) % itemsize(tensor.dtype()) == 0);
}

tasks::Grid make_grid(int64_t total, int64_t step) {
  step = std::max<int64_t>(step, 1);
  return {total, step, std::max<int64_t>(ceil_div(total, step), 1)};
}

tasks::RowType float_type(std::string_view op, const char* name, DType dtype) {
  if (dtype == DType::kFloat16) return tasks::RowType::kFloat16;
  if (dtype == DType::kBFloat16) return tasks::RowType::kBFloat16;
  RESTRIDE_CHECK(dtype == DType::kFloat32, "{}: {} is {}; it must be float32, float16 or bfloat16",
                 op, name, to_string(dtype));
  return tasks::RowType::kFloat32;
}

DType float_dtype(std::string_view op, const char* name, SparseType type) {
  if (type == SparseType::kFp16) return DType::kFloat16;
  if (type == SparseType::kBf16) return DType::kBFloat16;
  RESTRIDE_CHECK(type == SparseType::kFp32,
                 "{}: {} is {}; it must be 0 (FP32), 1 (FP16) or 5 (BF16)", op, name,
                 static_cast<int>(type));
  return DType::kFloat32;
}

/// Without devices nobody reads the list, and a small call cannot afford it.
void TaskArguments::note(std::vector<Tensor>& list, const Tensor& tensor) {
  if (runtime::Runtime::has_devices() && tensor.numel() > 0) list.push_back(tensor);
}

const uint8_t* TaskArguments::read(const Tensor& tensor) {
  if (is_dense(tensor)) {
    note(accesses_.reads, tensor);
    return static_cast<const uint8_t*>(tensor.data_ptr());
  }
  return static_cast<const uint8_t*>(accesses_.reads.emplace_back(contiguous(tensor)).data_ptr());
}

uint8_t* TaskArguments::write(const Tensor& tensor) {
  note(accesses_.writes, tensor);
  return static_cast<uint8_t*>(tensor.data_ptr());
}

tasks::Ints TaskArguments::read_ints(const Tensor& tensor) {
  return {const_cast<uint8_t*>(read(tensor)), tensor.dtype() == DType::kInt64};
}

tasks::Ints TaskArguments::write_ints(const Tensor& tensor) {
  return {write(tensor), tensor.dtype() == DType::kInt64};
}

tasks::Floats TaskArguments::read_floats(const Tensor& tensor) {
  return {const_cast<uint8_t*>(read(tensor)), float_type("task", "an input", tensor.dtype())};
}

tasks::Floats TaskArguments::write_floats(const Tensor& tensor) {
  return {write(tensor), float_type("task", "an output", tensor.dtype())};
}

TaskCall::TaskCall(const char* op, Where where, std::initializer_list<Named> inputs,
                   const char* list_name, std::span<const Tensor> list)
    : op_(op), scope_(where), like_(inputs.begin()->tensor) {
  Device own = device();
  std::vector<const Tensor*> tensors;
  const auto add = [&](const char* name, const Tensor& tensor) {
    RESTRIDE_CHECK(tensor.device() == own,
                   "{}: Not all tensors were on the same device: {} is on {}, and {} on {}", op,
                   inputs.begin()->name, to_string(own), name, to_string(tensor.device()));
    if (own != Device()) tensors.push_back(&tensor);
  };
  for (const Named input : inputs) {
    if (input.tensor != nullptr) add(input.name, *input.tensor);
  }
  for (const Tensor& tensor : list) add(list_name, tensor);
  try {
    runtime_ = runtime::Runtime::of(own);
  } catch (...) {
    rethrow_naming(op);
  }
  for (const Tensor* tensor : tensors) runtime_->check_owns(op, *tensor->storage());
  streams_.emplace(*runtime_, tensors);
}

Tensor TaskCall::result(const Dims& shape, DType dtype) const {
  return runtime::new_result(op_, shape, dtype, device(), *like_);
}

Tensor TaskCall::scratch(const Dims& shape, DType dtype) const {
  try {
    return empty(shape, dtype, device());
  } catch (...) {
    rethrow_naming(op_);
  }
}

tasks::Grid TaskCall::grid(int64_t total, int64_t bytes_each, int64_t factor) const {
  return make_grid(total,
                   factor * runtime_->executor().item_bytes / std::max<int64_t>(bytes_each, 1));
}

void TaskCall::run(const tasks::AnyTask& work, int64_t items, int64_t bytes) {
  auto* const findings =
      findings_ ? reinterpret_cast<tasks::Findings*>(write(*findings_)) : nullptr;
  const tasks::Task task{work, items, bytes, op_, findings};
  if (runtime::Runtime::has_devices()) accesses().name = op_;
  const runtime::TaskLaunch launch{task, device().index, accesses()};
  if (items > 0) runtime_->executor().run_tasks({&launch, 1});
  accesses().reads.clear();
  accesses().writes.clear();
  join();
}

void TaskCall::expect_to_wait() {
  if (runtime_->is_asynchronous()) {
    findings_ = zeros({sizeof(tasks::Findings) / 8}, DType::kInt64, device());
  }
}

void TaskCall::wait() {
  if (!findings_) return;
  tasks::Findings found;
  const Tensor on_host = std::exchange(findings_, {})->to(Device());
  std::memcpy(static_cast<void*>(&found), on_host.data_ptr(), sizeof(found));
  if (found.error.count > 0) fail("{}: {}", op_, tasks::describe(found.error));
}

std::vector<int64_t> TaskCall::fetch(const Tensor& values) {
  const Tensor on_host = values.to(Device(), /*non_blocking=*/findings_.has_value());
  wait();
  const tasks::Ints ints = read_ints(on_host);
  std::vector<int64_t> result(values.numel());
  for (size_t i = 0; i < result.size(); ++i) result[i] = ints[static_cast<int64_t>(i)];
  accesses().reads.clear();
  return result;
}

void TaskCall::check_ints(std::initializer_list<Named> tensors) const {
  for (const auto [name, tensor] : tensors) {
    RESTRIDE_CHECK(
        tensor == nullptr || tensor->dtype() == DType::kInt32 || tensor->dtype() == DType::kInt64,
        "{}: {} is {}; it must be int32 or int64", op_, name, to_string(tensor->dtype()));
  }
}

void TaskCall::check_ndim(Named named, int ndim) const {
  RESTRIDE_CHECK(named.tensor == nullptr || named.tensor->ndim() == ndim,
                 "{}: {} has shape {}; it must have {} dimension{}", op_, named.name,
                 to_string(named.tensor->shape()), ndim, ndim == 1 ? "" : "s");
}

void TaskCall::check_dtype(Named named, DType dtype) const {
  RESTRIDE_CHECK(named.tensor == nullptr || named.tensor->dtype() == dtype,
                 "{}: {} is {}; it must be {}", op_, named.name, to_string(named.tensor->dtype()),
                 to_string(dtype));
}

void TaskCall::check_size(const char* name, int64_t size) const {
  RESTRIDE_CHECK(0 <= size && size <= kMaxElements,
                 "{}: {} must be non-negative and below 2^58, got {}", op_, name, size);
}

void TaskCall::check_one_each(Named named, int64_t count, const char* what) const {
  RESTRIDE_CHECK(
      named.tensor == nullptr || (named.tensor->ndim() > 0 && named.tensor->shape()[0] == count),
      "{}: {} has shape {}; it needs an entry for each of the {} {}", op_, named.name,
      to_string(named.tensor->shape()), count, what);
}

void TaskCall::check_counts_to(Named named, int64_t count) const {
  RESTRIDE_CHECK(named.tensor->dtype() == DType::kInt64 || count <= INT32_MAX,
                 "{}: {} is int32, which cannot count to {}; it must be int64", op_, named.name,
                 count);
}

}  // namespace restride::sparse
