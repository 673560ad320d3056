// A scalar fallback gives right answers too, so the choice of kernel needs tests of its own.

#include "backends/cpu/host_allocator.h"
#include "backends/cpu/program.h"
#include "plan/tensor_moves.h"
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

  cpu::Options options_{.kernels = &cpu::find_kernels("")};
};

TEST_F(CpuDecisions, TransposesUseRegisterTiles) {
  for (const DType dtype : {DType::kUInt8, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    for (const Dims& shape : {Dims{4096, 4096}, Dims{8193, 4099}}) {
      const std::string text = describe(Layout::contiguous(shape).transpose(0, 1), dtype);
      EXPECT_TRUE(contains(text, "transpose of " + std::to_string(itemsize(dtype)) + " B"));
      EXPECT_TRUE(contains(text, "stream runs"));
    }
  }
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
