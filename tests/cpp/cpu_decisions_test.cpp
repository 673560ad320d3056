// A scalar fallback gives right answers too, so the choice of kernel needs tests of its own.

#include <cmath>

#include "backends/cpu/formulas/generated_loop.h"
#include "backends/cpu/host_allocator.h"
#include "backends/cpu/program.h"
#include "ops/trace.h"
#include "plan/move/tensor_moves.h"
#include "support.h"

namespace restride::test {
namespace {

class CpuDecisions : public testing::Test {
 protected:
  void SetUp() override {
    if (options_.kernels->vector_bytes < cpu::kBlockBytes)
      GTEST_SKIP() << "this machine has no SIMD target";
  }

  std::string describe(const Plan& plan) const {
    return cpu::CpuProgram(plan, options_).describe();
  }
  std::string describe(const Layout& src, DType from,
                       std::optional<DType> to = std::nullopt) const {
    const Layout dst = Layout::contiguous(src.shape());
    const TensorSpec source{&src, from};
    return describe(plan_elementwise({&dst, to.value_or(from)}, {&source, 1}, Expr()));
  }

  /// The function's one pass, on bfloat16 inputs.
  std::string describe(const std::vector<Dims>& shapes, const TracedFunction& function) const {
    std::vector<Tensor> inputs;
    inputs.reserve(shapes.size());
    for (const Dims& shape : shapes) inputs.push_back(empty(shape, DType::kBFloat16));
    const ops::Trace trace = ops::make_trace({"test", inputs}, [&](const std::vector<Traced>& in) {
      const std::vector<Traced> results = function(in);
      return std::vector<Argument>(results.begin(), results.end());
    });
    EXPECT_EQ(trace.passes.size(), 1);
    return describe(trace.passes[0].plan);
  }

  cpu::Options options_{.kernels = &cpu::find_kernels("")};
};

TEST_F(CpuDecisions, TransposesUseRegisterTiles) {
  for (const DType dtype : {DType::kUInt8, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    if (2 * itemsize(dtype) == options_.kernels->vector_bytes) continue;  // plain moves cost less
    for (const Dims& shape : {Dims{4096, 4096}, Dims{8193, 4099}}) {
      const std::string text = describe(Layout::contiguous(shape).transpose(0, 1), dtype);
      EXPECT_TRUE(contains(text, "transpose of " + std::to_string(itemsize(dtype)) + " B"));
      EXPECT_TRUE(contains(text, "stream runs"));
    }
  }
}

TEST_F(CpuDecisions, OnlyRowsThatCrowdACacheSetArePacked) {
  const auto transposing = [&](int64_t columns) {
    return describe(Layout::contiguous({2048, columns}).transpose(0, 1), DType::kUInt8);
  };
  EXPECT_TRUE(contains(transposing(32768), "pack, transpose"));
  EXPECT_TRUE(contains(transposing(32767), "pack, transpose"));
  EXPECT_FALSE(contains(transposing(30000), "pack"));
}

TEST_F(CpuDecisions, TilesReadLongRunsAndWriteShortOnesIfThoseAreWholeLines) {
  const auto transposing = [&](int64_t rows) {
    return describe(Layout::contiguous({rows, 5000}).transpose(0, 1), DType::kFloat32);
  };
  EXPECT_TRUE(contains(transposing(4096), "tiles of (256, 32)"));
  EXPECT_TRUE(contains(transposing(4097), "tiles of (128, 128)"));
}

TEST_F(CpuDecisions, TinyInnerSizesUseShuffles) {
  EXPECT_TRUE(
      contains(describe(Layout::contiguous({64, 224, 224, 3}).permute({0, 3, 1, 2}), DType::kUInt8),
               "shuffle of 3 loads"));
  EXPECT_TRUE(
      contains(describe(Layout::contiguous({64, 3, 224, 224}).permute({0, 2, 3, 1}), DType::kUInt8),
               "shuffle of 3 loads"));
  EXPECT_TRUE(contains(describe(Layout::contiguous({1 << 20}).flip({0}), DType::kFloat16),
                       "shuffle of 1 loads"));
}

TEST_F(CpuDecisions, LongRunsSkipScratchAndOnlyLargeOutputsStream) {
  EXPECT_TRUE(contains(describe(Layout::contiguous({8192, 4096}).slice(1, 1, -2), DType::kBFloat16),
                       "out: stream runs of 8186 B"));
  EXPECT_TRUE(contains(describe(Layout::contiguous({8, 4096}).slice(1, 1, -2), DType::kBFloat16),
                       "out: store runs of 8186 B"));
}

TEST_F(CpuDecisions, ACastJoinsTheTransposeInOnePass) {
  const std::string text =
      describe(Layout::contiguous({4096, 4096}).transpose(0, 1), DType::kFloat32, DType::kBFloat16);
  EXPECT_TRUE(contains(text, "transpose of 4 B"));
  EXPECT_TRUE(contains(text, "evaluate, stream"));
  EXPECT_EQ(std::ranges::count(text, '\n'), 1);
}

TEST_F(CpuDecisions, ManyNarrowBoxesAreOneSweep) {
  const Layout src = Layout::contiguous({16384, 23});
  const Layout dst = Layout::contiguous({16384, int64_t{64} * 23});
  const std::vector<TensorSpec> sources(64, {&src, DType::kBFloat16});
  const std::string text = describe(plan_cat({&dst, DType::kBFloat16}, sources, 1));
  EXPECT_TRUE(contains(text, "64 in, 1 out"));
  EXPECT_EQ(std::ranges::count(text, '\n'), 1);
}

Traced rotate(const Traced& x, const Traced& cosines, const Traced& sines) {
  const std::vector<Traced> halves = chunk(x, 2, -1);
  return x * cosines + cat({-halves[1], halves[0]}, -1) * sines;
}

TEST_F(CpuDecisions, RopeIsOneSweepAndOneStepForEachHalf) {
  if (!cpu::generates_loops(*options_.kernels)) GTEST_SKIP() << "this machine has no AVX2";
  const std::string text =
      describe({{32, 4096, 128}, {4096, 128}, {4096, 128}},
               [](const auto& in) { return std::vector{rotate(in[0], in[1], in[2])}; });
  EXPECT_TRUE(contains(text, "8 in, 1 out: 1 steps on 128x64, 1 steps on 128x64, stream runs"));
  EXPECT_EQ(std::ranges::count(text, '\n'), 1);
}

TEST_F(CpuDecisions, QueriesAndRepeatedKeysTakeTurnsAndKeysAreComputedOnce) {
  const std::string text =
      describe({{4096, 8, 5, 128}, {4096, 128}, {4096, 128}}, [](const auto& in) {
        const std::vector<Traced> qk = split(in[0].permute({1, 2, 0, 3}), {4, 1}, 1);
        return std::vector{rotate(qk[0], in[1], in[2]),
                           rotate(qk[1].expand(qk[0].shape()), in[1], in[2])};
      });
  EXPECT_TRUE(contains(text, "\n  and "));
  EXPECT_TRUE(contains(text, "8 in, 4 out"));
}

TEST_F(CpuDecisions, CosinesThatBothHalvesShareStayInTiles) {
  const std::string text = describe({{32, 4096, 128}, {4096, 64}}, [](const auto& in) {
    const Traced angles = cat({in[1], in[1]}, 1);
    return std::vector{rotate(in[0], cos(angles), sin(angles))};
  });
  EXPECT_TRUE(contains(text, "once {"));
}

TEST_F(CpuDecisions, ANormIsOneLoopForItsSumOneForItsScaleAndOneForItsResult) {
  if (!cpu::generates_loops(*options_.kernels)) GTEST_SKIP() << "this machine has no AVX2";
  const std::string text = describe({{4096, 1024}, {1024}}, [](const auto& in) {
    return std::vector{in[0] * rsqrt(mean(in[0] * in[0], {1}, /*keepdim=*/true)) * in[1]};
  });
  EXPECT_TRUE(contains(text, "3 loops of 1, 1, 1 steps"));
}

TEST_F(CpuDecisions, AValueIsComputedOnceForItselfAndForItsColumnSums) {
  const std::string text = describe({{200, 1024}}, [](const auto& in) {
    const Traced y = gelu(in[0]);
    return std::vector{y, sum(y, {0})};
  });
  EXPECT_TRUE(contains(text, "bands of"));
  EXPECT_EQ(std::ranges::count(text, '\n'), 1);
}

TEST_F(CpuDecisions, CosinesAreComputedOnceForAllHeadsOfATile) {
  const std::string text = describe({{32, 4096, 128}, {4096, 128}}, [](const auto& in) {
    return std::vector{rotate(in[0], cos(in[1]), sin(in[1]))};
  });
  EXPECT_TRUE(contains(text, "tiles of (32, "));
  EXPECT_TRUE(contains(text, "once {"));
}

template <class T>
void expect_within_tolerance(const cpu::Kernels& kernels, DType dtype) {
  using Limits = std::numeric_limits<T>;
  using Exact = long double (*)(long double);
  std::vector<T> x = {0,
                      -0.0,
                      1,
                      Limits::infinity(),
                      -Limits::infinity(),
                      Limits::quiet_NaN(),
                      Limits::denorm_min(),
                      Limits::max()};
  for (int i = -5000; i <= 5000; ++i) {
    x.insert(x.end(), {static_cast<T>(i * 0.0213), static_cast<T>(i * 7.85398),
                       static_cast<T>(std::pow(1.017, i))});
  }
  for (const auto& [op, exact] : std::initializer_list<std::pair<Pointwise, Exact>>{
           {Pointwise::kExp, expl},
           {Pointwise::kLog, logl},
           {Pointwise::kSin, sinl},
           {Pointwise::kCos, cosl},
           {Pointwise::kTanh, tanhl},
           {Pointwise::kSigmoid, [](long double v) { return 1 / (1 + expl(-v)); }},
           {Pointwise::kGelu, [](long double v) { return v / 2 * erfcl(-v / sqrtl(2)); }}}) {
    std::vector<T> y(x.size());
    const auto* in = reinterpret_cast<const std::byte*>(x.data());
    kernels.find_map(op, dtype)(reinterpret_cast<std::byte*>(y.data()), &in, std::ssize(x));
    const T floor = op == Pointwise::kSin || op == Pointwise::kCos || op == Pointwise::kGelu
                        ? Limits::epsilon()
                        : Limits::min();
    for (size_t i = 0; i < x.size(); ++i) {
      const long double expected = exact(x[i]);
      const bool is_right =
          expected > Limits::max() || std::isinf(expected)
              ? std::isinf(y[i]) && (y[i] > 0) == (expected > 0)
              : std::abs(y[i] - expected) <= 4 * Limits::epsilon() * std::abs(expected) + floor;
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(y[i]) : is_right)
          << kernels.name << ": " << to_string(op) << "(" << x[i] << ") gave " << y[i];
    }
  }
}

TEST(Kernels, TranscendentalFunctionsKeepTheirToleranceOnEveryTarget) {
  for (const cpu::Kernels& kernels : cpu::supported_kernels()) {
    expect_within_tolerance<float>(kernels, DType::kFloat32);
    expect_within_tolerance<double>(kernels, DType::kFloat64);
  }
}

TEST(Kernels, AnUnknownTargetListsTheKnownOnes) {
  EXPECT_TRUE(
      contains(message_of([] { cpu::find_kernels("mmx"); }), cpu::supported_kernels()[0].name));
}

TEST(HostAllocator, ReusesLargeBlocksWithinItsLimit) {
  const auto allocator = std::make_shared<cpu::HostAllocator>(20 * kMiB);
  const std::byte* first = allocator->allocate(8 * kMiB)->data;
  EXPECT_EQ(reinterpret_cast<uintptr_t>(first) % (2 * kMiB), 0) << "on a huge page's boundary";
  EXPECT_EQ(allocator->cached_bytes(), 8 * kMiB);
  EXPECT_EQ(allocator->allocate(8 * kMiB - 100)->data, first);
  EXPECT_NE(allocator->allocate(4 * kMiB)->data, first) << "half of the block would be wasted";
  allocator->allocate(12 * kMiB);
  EXPECT_EQ(allocator->cached_bytes(), 16 * kMiB) << "the oldest block makes room";
  allocator->allocate(22 * kMiB);
  EXPECT_EQ(allocator->cached_bytes(), 16 * kMiB);
  allocator->empty_cache();
  EXPECT_EQ(allocator->cached_bytes(), 0);
  EXPECT_TRUE(contains(message_of<MemoryError>([&] { allocator->allocate(int64_t{1} << 60); }),
                       "cannot allocate"));
}

}  // namespace
}  // namespace restride::test
