#include "runtime/exec/executor.h"

#include "plan/move/tensor_moves.h"
#include "runtime/device/runtime.h"
#include "support.h"

namespace restride::test {
namespace {

using Values = std::vector<int32_t>;

class ExecutorTest : public testing::Test {
 protected:
  void TearDown() override { simulation_.finish(); }

  static Plan copy_plan(const Tensor& dst, const Tensor& src) {
    const TensorSpec source{&src.layout(), src.dtype()};
    return plan_elementwise({&dst.layout(), dst.dtype()}, {&source, 1}, Expr());
  }
  size_t phases_of_copy(const Tensor& dst, const Tensor& src) {
    return executor_
        .bind({"copy", {std::array{&dst, &src}}}, executor_.compile(copy_plan(dst, src)))
        ->phases.size();
  }

  Simulation simulation_{{.max_delay = 1000}};
  Executor& executor_ = Runtime::find(DeviceType::kSim)->executor();
};

TEST_F(ExecutorTest, KeepsWrappedMemoryAliveUntilTheLaunchHasRun) {
  const Tensor dst = zeros({3}, DType::kInt32, sim_device(0));
  auto memory = std::make_shared<Values>(Values{7, 8, 9});
  const std::weak_ptr<Values> watched = memory;
  void* const data = memory->data();
  copy(dst, Tensor::wrap(data, {3}, DType::kInt32,
                         {.owner = std::move(memory), .device = sim_device(0)}));
  ASSERT_FALSE(watched.expired());
  synchronize();
  EXPECT_TRUE(watched.expired());
  EXPECT_EQ(values_of(dst), (Values{7, 8, 9}));
}

TEST_F(ExecutorTest, StagesOnlyWhatOverlaps) {
  const Tensor x = iota({2, 4}).to(sim_device(1));
  EXPECT_EQ(phases_of_copy(x, x), 0);
  EXPECT_EQ(phases_of_copy(x.slice(1, 0, 4, 2), x.slice(1, 1, 4, 2)), 1);
  EXPECT_EQ(phases_of_copy(x.slice(1, 1, 4), x.slice(1, 0, 3)), 2);
  copy(x.slice(1, 1, 4), x.slice(1, 0, 3));
  EXPECT_EQ(values_of(x), (Values{0, 0, 1, 2, 4, 4, 5, 6}));
  EXPECT_EQ(memory_allocated(sim_device(1)), 512);
}

TEST_F(ExecutorTest, RefusesBeforeItLaunches) {
  const Tensor x = iota({4}).to(sim_device(0));
  EXPECT_TRUE(
      contains(message_of([&] { copy(x.slice(0, 0, 1).expand({4}), x); }), "overlaps itself"));
  const Tensor frozen =
      Tensor::wrap(x.data_ptr(), {4}, DType::kInt32, {.read_only = true, .device = x.device()});
  EXPECT_TRUE(contains(message_of([&] { copy(frozen, iota({4})); }), "read-only"));
  const Tensor elsewhere = empty({4}, DType::kInt32, sim_device(1));
  EXPECT_TRUE(
      contains(message_of([&] { contiguous(elsewhere, {.out = &x}); }), "on sim:0 and sim:1"));
  EXPECT_TRUE(current_stream(sim_device(0)).query());
}

TEST_F(ExecutorTest, TheCacheIsBoundedAndDropsTheLeastRecentlyUsed) {
  const auto plan = executor_.compile(copy_plan(iota({4}), iota({4})));
  const auto key = [](int64_t word) -> const PlanKey& {
    return PlanKey::begin(PlanKind::kFill).add(word);
  };
  const int64_t each = key(0).size_bytes() + plan->size_bytes();
  PlanCache cache(3 * each);
  for (int64_t i = 0; i < 100; ++i) {
    cache.insert(key(i), plan);
    EXPECT_TRUE(cache.find(key(0)));
  }
  EXPECT_EQ(cache.stats().size_bytes, 3 * each);
  EXPECT_TRUE(cache.find(key(99)) && cache.find(key(98)));
  EXPECT_FALSE(cache.find(key(97)));
}

TEST(PlanCache, OnePlanServesEveryOffset) {
  const Tensor x = iota({9, 7});
  contiguous(x.slice(0, 0, 3).transpose(0, 1));
  PlanCache& cache = Runtime::cpu().executor().cache();
  const PlanCache::Stats before = cache.stats();
  EXPECT_EQ(values_of(contiguous(x.slice(0, 5, 8).transpose(0, 1)))[1], 42);
  EXPECT_EQ(cache.stats().hits, before.hits + 1);
  EXPECT_EQ(cache.stats().misses, before.misses);
}

}  // namespace
}  // namespace restride::test
