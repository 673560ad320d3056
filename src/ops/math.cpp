// An eager op is a fused function of that one op.

#include "restride/ops/math.h"

#include <bit>
#include <cstring>

#include "core/check.h"
#include "core/numbers/promotion.h"
#include "core/system/process_wide.h"
#include "ops/trace.h"
#include "runtime/device/call_site.h"

namespace restride {
namespace {

constexpr int64_t kMaxChunks = 1 << 20;

enum class Eager : uint8_t {
  kApply,
  kApplyInPlace,
  kStack,
  kRoll,
  kRepeat,
  kPad,
  kPixelShuffle,
  kSum,
  kMean,
  kAmax,
  kAmin,
  kVar
};

runtime::PlanKey& begin_key(Eager kind) {
  return runtime::PlanKey::begin(runtime::PlanKind::kTraced).add(static_cast<int64_t>(kind));
}

Tensor run_eagerly(std::string_view op, runtime::PlanKey& key, std::span<const Tensor> inputs,
                   const Tensor* out, FunctionRef<Traced(const std::vector<Traced>&)> function) {
  const ops::TraceCall call{op, inputs, {out, out != nullptr ? 1U : 0U}};
  ops::TraceCache& cache = process_wide([] { return ops::TraceCache(); });
  const std::shared_ptr<const ops::Trace> trace =
      cache.get(key, call,
                [&](const std::vector<Traced>& xs) { return std::vector<Argument>{function(xs)}; });
  return std::move(ops::run_trace(*trace, call)[0]);
}

Tensor reduce_eagerly(std::string_view op, Eager kind,
                      Traced (*function)(const Traced&, const Dims&, bool), const Tensor& x,
                      const Dims& dims, bool keepdim) {
  return run_eagerly(
      op, begin_key(kind).add(dims).add(keepdim ? 1 : 0), {&x, 1}, nullptr,
      [&](const std::vector<Traced>& inputs) { return function(inputs[0], dims, keepdim); });
}

Traced result_for_first(Pointwise op, const std::vector<Argument>& operands) {
  const auto& first = std::get<Traced>(operands[0].value);
  Traced result = traced::apply(op, operands);
  RESTRIDE_CHECK(result.shape() == first.shape() && can_store(result.dtype(), first.dtype()),
                 "{}_: the result is {} {}; the tensor, {} {}, cannot hold it", to_string(op),
                 to_string(result.dtype()), to_string(result.shape()), to_string(first.dtype()),
                 to_string(first.shape()));
  return result;
}

Tensor apply_eagerly(Eager kind, Pointwise op, const std::vector<Argument>& operands,
                     const Tensor* out) {
  runtime::PlanKey& key = begin_key(kind).add(static_cast<int64_t>(op));
  std::vector<Tensor> tensors;
  tensors.reserve(operands.size());
  for (const Argument& operand : operands) {
    RESTRIDE_CHECK(
        !std::holds_alternative<Traced>(operand.value),
        "{}: a traced value cannot be written to a tensor that is not an input of its function",
        to_string(op));
    if (const auto* number = std::get_if<Scalar>(&operand.value)) {
      key.add(operand.is_bool ? -2 : static_cast<int64_t>(number->value.index()));
      std::array<int64_t, 2> bits{};
      std::visit([&](const auto& value) { std::memcpy(bits.data(), &value, sizeof(value)); },
                 number->value);
      key.add(bits[0]).add(bits[1]);
    } else {
      key.add(-1);
      tensors.push_back(std::get<Tensor>(operand.value));
    }
  }
  key.add(-3);
  return run_eagerly(to_string(op), key, tensors, out, [&](const std::vector<Traced>& xs) {
    std::vector<Argument> arguments = operands;
    auto next = xs.begin();
    for (Argument& argument : arguments) {
      if (std::holds_alternative<Tensor>(argument.value)) argument = *next++;
    }
    return kind == Eager::kApply ? traced::apply(op, arguments) : result_for_first(op, arguments);
  });
}

}  // namespace

Tensor apply(Pointwise op, const std::vector<Argument>& operands, const OutOptions& options,
             Where where) {
  const runtime::CallScope scope(where);
  return apply_eagerly(Eager::kApply, op, operands, options.out);
}

void apply_in_place(Pointwise op, const std::vector<Argument>& operands, Where where) {
  const runtime::CallScope scope(where);
  RESTRIDE_CHECK(!operands.empty() && !std::holds_alternative<Scalar>(operands[0].value),
                 "{}_: the first operand must be a tensor", to_string(op));
  if (const auto* first = std::get_if<Traced>(&operands[0].value)) {
    first->copy_(result_for_first(op, operands));
  } else {
    apply_eagerly(Eager::kApplyInPlace, op, operands, &std::get<Tensor>(operands[0].value));
  }
}

Tensor stack(const std::vector<Tensor>& xs, int64_t dim, const OutOptions& options, Where where) {
  const runtime::CallScope scope(where);
  return run_eagerly("stack", begin_key(Eager::kStack).add(dim), xs, options.out,
                     [&](const std::vector<Traced>& inputs) { return stack(inputs, dim); });
}

Tensor roll(const Tensor& x, const Dims& shifts, const Dims& dims, Where where) {
  const runtime::CallScope scope(where);
  return run_eagerly(
      "roll", begin_key(Eager::kRoll).add(shifts).add(dims), {&x, 1}, nullptr,
      [&](const std::vector<Traced>& inputs) { return roll(inputs[0], shifts, dims); });
}

Tensor repeat(const Tensor& x, const Dims& times, Where where) {
  const runtime::CallScope scope(where);
  return run_eagerly("repeat", begin_key(Eager::kRepeat).add(times), {&x, 1}, nullptr,
                     [&](const std::vector<Traced>& inputs) { return repeat(inputs[0], times); });
}

Tensor pad(const Tensor& x, const std::vector<int64_t>& amounts, PadMode mode,
           const OutOptions& options, Where where) {
  const runtime::CallScope scope(where);
  runtime::PlanKey& key =
      begin_key(Eager::kPad).add(static_cast<int64_t>(mode)).add(std::ssize(amounts));
  for (const int64_t amount : amounts) key.add(amount);
  return run_eagerly("pad", key, {&x, 1}, options.out, [&](const std::vector<Traced>& inputs) {
    return pad(inputs[0], amounts, mode);
  });
}

Tensor pixel_shuffle(const Tensor& x, int64_t factor, Where where) {
  const runtime::CallScope scope(where);
  return run_eagerly(
      "pixel_shuffle", begin_key(Eager::kPixelShuffle).add(factor), {&x, 1}, nullptr,
      [&](const std::vector<Traced>& inputs) { return pixel_shuffle(inputs[0], factor); });
}

Tensor sum(const Tensor& x, const Dims& dims, bool keepdim, Where where) {
  const runtime::CallScope scope(where);
  return reduce_eagerly("sum", Eager::kSum, sum, x, dims, keepdim);
}

Tensor mean(const Tensor& x, const Dims& dims, bool keepdim, Where where) {
  const runtime::CallScope scope(where);
  return reduce_eagerly("mean", Eager::kMean, mean, x, dims, keepdim);
}

Tensor amax(const Tensor& x, const Dims& dims, bool keepdim, Where where) {
  const runtime::CallScope scope(where);
  return reduce_eagerly("amax", Eager::kAmax, amax, x, dims, keepdim);
}

Tensor amin(const Tensor& x, const Dims& dims, bool keepdim, Where where) {
  const runtime::CallScope scope(where);
  return reduce_eagerly("amin", Eager::kAmin, amin, x, dims, keepdim);
}

Tensor var(const Tensor& x, const Dims& dims, bool keepdim, double correction, Where where) {
  const runtime::CallScope scope(where);
  return run_eagerly(
      "var",
      begin_key(Eager::kVar).add(dims).add(keepdim ? 1 : 0).add(std::bit_cast<int64_t>(correction)),
      {&x, 1}, nullptr,
      [&](const std::vector<Traced>& inputs) { return var(inputs[0], dims, keepdim, correction); });
}

std::vector<int64_t> detail::split_points(const Dims& shape, const std::vector<int64_t>& sizes,
                                          int64_t dim) {
  const int64_t extent = shape[wrap_dim("split", dim, shape.size())];
  std::vector<int64_t> points = {0};
  for (const int64_t size : sizes) {
    points.push_back(size < 0 || size > extent - points.back() ? extent + 1 : points.back() + size);
  }
  RESTRIDE_CHECK(
      points.back() == extent,
      "split: the sizes must be 0 or more, and add up to the {} elements of dimension {}", extent,
      dim);
  return points;
}

std::vector<int64_t> detail::split_sizes(const Dims& shape, int64_t size, int64_t dim) {
  const int64_t extent = shape[wrap_dim("split", dim, shape.size())];
  if (extent == 0 && size >= 0) return {0};
  RESTRIDE_CHECK(
      size > 0 && extent / size <= kMaxChunks,
      "split: the size is {} for {} elements; it must be positive, and make at most 2^20 pieces",
      size, extent);
  std::vector<int64_t> sizes(extent / size, size);
  if (extent % size != 0) sizes.push_back(extent % size);
  return sizes;
}

std::vector<int64_t> detail::chunk_sizes(const Dims& shape, int64_t chunks, int64_t dim) {
  const int64_t extent = shape[wrap_dim("chunk", dim, shape.size())];
  RESTRIDE_CHECK(0 < chunks && chunks <= kMaxChunks, "chunk: got {} chunks; give from 1 to 2^20",
                 chunks);
  return extent == 0 ? std::vector<int64_t>(chunks)
                     : split_sizes(shape, ceil_div(extent, chunks), dim);
}

}  // namespace restride
