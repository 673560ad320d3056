#include "backends/cpu/formulas/evaluator.h"

#include <algorithm>
#include <array>

#include "core/numbers/dtype_traits.h"

namespace restride::cpu {
namespace {

/// Source bytes per step: enough to hide the calls, few enough to keep prefetches evenly spread.
constexpr int64_t kChunkBytes = 1024;

}  // namespace

std::vector<CastCall> plan_casts(DType from, DType to, const Kernels& kernels) {
  std::vector<CastCall> steps;
  while (from != to) {
    DType next = to;
    if (kernels.find_cast(from, to) == nullptr) {
      if (from == DType::kBool) {
        next = DType::kUInt8;
      } else if (is_complex(from)) {
        next = real_dtype(from);
      } else {
        next = is_minifloat(from) || is_minifloat(to) ? DType::kFloat32 : real_dtype(to);
      }
    }
    const bool rounds_twice = from == DType::kFloat64 && is_minifloat(to);
    steps.push_back({rounds_twice ? kernels.round_to_odd : kernels.find_cast(from, next), next});
    from = next;
  }
  return steps;
}

struct Evaluator::Workspace {
  /// Room for a chunk of 1-byte sources as 8-byte numbers.
  using Buffer = std::array<std::byte, 8 * kChunkBytes>;
  alignas(kLineBytes) Buffer accumulator;
  alignas(kLineBytes) std::array<Buffer, 2> temporaries;
};

Evaluator::Evaluator(const plan::Expr& expr, DType from, DType to, const Kernels& kernels,
                     bool fetches_ahead)
    : from_bytes_(itemsize(from)),
      to_bytes_(itemsize(to)),
      parts_(is_complex(from) ? 2 : 1),
      divisor_(expr.divisor),
      factor_(expr.factor) {
  if (expr.kind == plan::Expr::Kind::kReduce) {
    combine_ = kernels.find_combine(real_dtype(from), expr.op);
    combine_widens_ = combine_ != nullptr && factor_ == 1;
    if (fetches_ahead && expr.op == ReduceOp::kSum && factor_ == 1)
      sum_ = kernels.find_sum(real_dtype(from));
    if (is_minifloat(from)) {
      widen_ = kernels.find_cast(from, DType::kFloat32);
      from = DType::kFloat32;
      if (!combine_widens_) combine_ = kernels.find_combine(from, expr.op);
    }
    if (divisor_ != 1) divide_ = kernels.find_divide(real_dtype(from));
    if (factor_ != 1) multiply_ = kernels.find_multiply(real_dtype(from));
  }
  casts_ = plan_casts(from, to, kernels);
}

/// A source in the accumulator's dtype and multiplied, in `spare` if that takes any work.
const std::byte* Evaluator::term(std::byte* spare, const std::byte* source, int64_t count) const {
  if (widen_ != nullptr) {
    widen_(spare, source, count);
    source = spare;
  }
  if (multiply_ == nullptr) return source;
  multiply_(spare, source, factor_, count * parts_);
  return spare;
}

/// Leaves the result in `out` if no cast follows, and else in the accumulator.
const std::byte* Evaluator::reduce(std::byte* out, std::span<const std::byte* const> sources,
                                   int64_t offset, int64_t count, Workspace& workspace,
                                   PrefetchPipeline& pipeline) const {
  std::byte* const accumulator = workspace.accumulator.data();
  std::byte* const result = casts_.empty() ? out : accumulator;
  if (sum_ != nullptr) {
    sum_(result, sources, offset, count * parts_);
    if (divide_ != nullptr) divide_(result, result, divisor_, count * parts_);
    return result;
  }
  const bool only_multiplies = sources.size() == 1 && divide_ == nullptr;
  const std::byte* sum = term(only_multiplies ? result : accumulator, sources[0] + offset, count);
  for (size_t i = 1; i < sources.size(); ++i) {
    pipeline.advance(count * from_bytes_);
    const std::byte* next = sources[i] + offset;
    if (!combine_widens_) next = term(workspace.temporaries[0].data(), next, count);
    std::byte* into = i + 1 == sources.size() && divide_ == nullptr ? result : accumulator;
    combine_(into, sum, next, count * parts_);
    sum = into;
  }
  if (divide_ != nullptr) divide_(result, sum, divisor_, count * parts_);
  return result;
}

void Evaluator::run(std::byte* out, std::span<const std::byte* const> sources, int64_t count,
                    PrefetchPipeline& pipeline) const {
  Workspace workspace;  // NOLINT(*-member-init)
  const int64_t chunk = kChunkBytes / from_bytes_;
  for (int64_t done = 0; done < count; done += chunk) {
    const int64_t size = std::min(chunk, count - done);
    std::byte* const result = out + done * to_bytes_;
    pipeline.advance(size * from_bytes_);
    const std::byte* values = combine_ == nullptr ? sources[0] + done * from_bytes_
                                                  : reduce(result, sources, done * from_bytes_,
                                                           size, workspace, pipeline);
    for (size_t i = 0; i < casts_.size(); ++i) {
      std::byte* into = i + 1 == casts_.size() ? result : workspace.temporaries[i % 2].data();
      casts_[i].run(into, values, size);
      values = into;
    }
  }
}

}  // namespace restride::cpu
