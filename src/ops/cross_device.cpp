#include "restride/ops/cross_device.h"

#include <algorithm>

#include "core/check.h"
#include "ops/common.h"
#include "runtime/device/call_site.h"
#include "runtime/device/runtime.h"

namespace restride {
namespace {

constexpr runtime::Crossing kDirect;

}  // namespace

std::vector<Tensor> all_to_one_device(const std::vector<Tensor>& xs, Device device, Where where) {
  constexpr std::string_view kOp = "all_to_one_device";
  const runtime::CallScope scope(where);
  RESTRIDE_CHECK(device.index != Device::kCurrent,
                 "{0}: the target is {1}; it needs an index, as in {1}:0", kOp, to_string(device));
  const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::of(device);
  for (const Tensor& x : xs) {
    RESTRIDE_CHECK(x.device().type == device.type,
                   "{}: input {} is on {} and the target is {}; they need one device type", kOp,
                   &x - xs.data(), to_string(x.device()), to_string(device));
    if (device != Device()) runtime->check_owns(kOp, *x.storage());
  }
  std::vector<Tensor> results = xs;
  std::vector<Tensor> sources;
  std::vector<Tensor> copies;
  for (Tensor& result : results) {
    if (result.device() == device) continue;
    sources.push_back(result);
    result = copies.emplace_back(
        runtime::new_result(kOp, result.shape(), result.dtype(), device, result));
  }
  if (!copies.empty()) {
    ops::run_op(kOp, runtime::PlanKey::begin(runtime::PlanKind::kCopyEach), copies, sources,
                &kDirect, [](plan::OpTensors t) { return plan::plan_copy_each(t); });
  }
  return results;
}

Tensor merge_pooled_embeddings(const std::vector<Tensor>& xs, int64_t uncat_dim_size, Device device,
                               int64_t cat_dim, Where where) {
  constexpr std::string_view kOp = "merge_pooled_embeddings";
  const runtime::CallScope scope(where);
  ops::check_one_device_type(kOp, xs);
  runtime::Runtime::of(device);
  if (std::ranges::any_of(xs, [&](const Tensor& x) { return x.device() != device; })) {
    const int other_dim = 1 - wrap_dim(kOp, cat_dim, 2);
    for (const Tensor& x : xs) {
      RESTRIDE_CHECK(x.ndim() == 2 && x.shape()[other_dim] == uncat_dim_size,
                     "{}: input {} has shape {}; it needs two dimensions, with uncat_dim_size, {}, "
                     "in dimension {}",
                     kOp, &x - xs.data(), to_string(x.shape()), uncat_dim_size, other_dim);
    }
  }
  return ops::cat_into(kOp, xs, cat_dim, {nullptr, device, &kDirect});
}

Tensor sum_reduce_to_one(const std::vector<Tensor>& xs, Device device, Where where) {
  constexpr std::string_view kOp = "sum_reduce_to_one";
  const runtime::CallScope scope(where);
  ops::check_one_device_type(kOp, xs);
  return ops::reduce_into(kOp, xs, ReduceOp::kSum, {nullptr, device, &kDirect});
}

}  // namespace restride
