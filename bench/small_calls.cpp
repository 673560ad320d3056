// The cost of one small cached call from C++. `restride bench` has the other workloads.

#include <benchmark/benchmark.h>

#include <numeric>

#include "restride/restride.h"

namespace {

namespace rs = restride;

/// Times `call(a, transposed a, b)` on 4x4 tensors, once its result's last element is `last`.
template <class Call>
void small_call(benchmark::State& state, float last, const Call& call) {
  const rs::Tensor a = rs::empty({4, 4});
  const rs::Tensor b = rs::zeros({4, 4});
  const rs::Tensor t = a.transpose(0, 1).flip({1});
  auto* values = static_cast<float*>(a.data_ptr());
  std::iota(values, values + a.numel(), 0.0F);
  const rs::Tensor result = call(a, t, b);
  if (static_cast<float*>(result.data_ptr())[result.numel() - 1] != last) {
    state.SkipWithError("wrong result");
  }
  for ([[maybe_unused]] auto iteration : state) benchmark::DoNotOptimize(call(a, t, b));
}

using Arg = const rs::Tensor&;

BENCHMARK_CAPTURE(small_call, copy, 15, [](Arg a, Arg, Arg b) { return rs::copy(b, a), b; });
BENCHMARK_CAPTURE(small_call, copy_transposed, 3,
                  [](Arg, Arg t, Arg b) { return rs::copy(b, t), b; });
BENCHMARK_CAPTURE(small_call, contiguous, 3, [](Arg, Arg t, Arg) { return rs::contiguous(t); });
BENCHMARK_CAPTURE(small_call, pad, 7,
                  [](Arg a, Arg, Arg) { return rs::pad(a, {1, 2}, {.value = 7}); });
BENCHMARK_CAPTURE(small_call, cat, 3, [](Arg a, Arg t, Arg) { return rs::cat({a, t}, 1); });

/// The time includes running the ops, which the same thread does as the queue fills.
void on_device(benchmark::State& state, bool check, int result_device) {
  rs::Simulation simulation({.check = check});
  const rs::Tensor a = rs::empty({4, 4}, rs::DType::kFloat32, {rs::DeviceType::kSim, 0}).fill_(3);
  const rs::Tensor b =
      rs::empty({4, 4}, rs::DType::kFloat32, {rs::DeviceType::kSim, result_device});
  if (*static_cast<float*>(b.copy_(a).to({}).data_ptr()) != 3) state.SkipWithError("wrong result");
  for ([[maybe_unused]] auto iteration : state) rs::copy(b, a);
  simulation.finish();
}

BENCHMARK_CAPTURE(on_device, copy_unchecked, false, 0);
BENCHMARK_CAPTURE(on_device, copy_checked, true, 0);
BENCHMARK_CAPTURE(on_device, peer_copy_unchecked, false, 1);
BENCHMARK_CAPTURE(on_device, peer_copy_checked, true, 1);

}  // namespace
