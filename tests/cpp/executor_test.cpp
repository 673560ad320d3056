#include "runtime/executor.h"

#include <deque>

#include "plan/tensor_moves.h"
#include "support.h"

namespace restride::test {
namespace {

/// An asynchronous device at its worst: nothing runs until someone waits for it.
class LazyBackend final : public Backend, private Stream {
 public:
  const Capabilities& capabilities() const override { return capabilities_; }
  std::shared_ptr<Storage> allocate(int index, int64_t size_bytes) override {
    std::shared_ptr<Storage> storage = cpu_->allocate(index, size_bytes);
    last_allocation = storage;
    return storage;
  }
  void empty_cache() override { cpu_->empty_cache(); }
  std::unique_ptr<const Program> compile(const Plan& plan) override { return cpu_->compile(plan); }
  Stream& current_stream(int /*device_index*/) override { return *this; }

  size_t launches = 0;
  std::weak_ptr<Storage> last_allocation;

 private:
  struct Mark final : Event {
    explicit Mark(LazyBackend& on) : backend(on), position(on.launches) {}
    bool query() override { return backend.launches - backend.queue_.size() >= position; }
    void synchronize() override { backend.synchronize(); }

    LazyBackend& backend;
    size_t position;
  };

  void launch(const Program& program, std::span<std::byte* const> addresses) override {
    queue_.emplace_back(&program, std::vector(addresses.begin(), addresses.end()));
    ++launches;
  }
  std::unique_ptr<Event> record() override { return std::make_unique<Mark>(*this); }
  void synchronize() override {
    for (; !queue_.empty(); queue_.pop_front())
      cpu_->current_stream(0).launch(*queue_.front().first, queue_.front().second);
  }

  std::unique_ptr<Backend> cpu_ = make_cpu_backend();
  Capabilities capabilities_{.device_count = 1, .asynchronous = true, .description = "lazy"};
  std::deque<std::pair<const Program*, std::vector<std::byte*>>> queue_;
};

class ExecutorTest : public testing::Test {
 protected:
  static Plan copy_plan(const Tensor& dst, const Tensor& src) {
    const TensorSpec source{&src.layout(), src.dtype()};
    return plan_elementwise({&dst.layout(), dst.dtype()}, {&source, 1}, Expr());
  }
  void enqueue_copy(const Tensor& dst, const Tensor& src) {
    executor_.run("copy", executor_.compile(copy_plan(dst, src)), {std::array{&dst, &src}});
  }

  Executor executor_{std::make_unique<LazyBackend>()};
  LazyBackend& backend_ = static_cast<LazyBackend&>(executor_.backend());
};

using Values = std::vector<int32_t>;

TEST_F(ExecutorTest, KeepsInputsAliveUntilTheLaunchHasRun) {
  const Tensor dst = zeros({3}, DType::kInt32);
  std::weak_ptr<Storage> input;
  {
    const Tensor src = iota({3});
    input = src.storage();
    enqueue_copy(dst, src);
  }
  EXPECT_EQ(values_of(dst), (Values{0, 0, 0}));
  ASSERT_FALSE(input.expired());
  executor_.synchronize(0);
  EXPECT_EQ(values_of(dst), (Values{0, 1, 2}));
  EXPECT_TRUE(input.expired());
}

TEST_F(ExecutorTest, StagesAnOverlapAndKeepsTheScratchAlive) {
  const Tensor x = iota({5});
  enqueue_copy(x.slice(0, 1, 5), x.slice(0, 0, 4));
  EXPECT_EQ(backend_.launches, 2);
  ASSERT_FALSE(backend_.last_allocation.expired());
  executor_.synchronize(0);
  EXPECT_EQ(values_of(x), (Values{0, 0, 1, 2, 3}));
  EXPECT_TRUE(backend_.last_allocation.expired());
}

TEST_F(ExecutorTest, StagesNothingThatItNeedNot) {
  const Tensor x = iota({2, 4});
  enqueue_copy(x, x);
  EXPECT_EQ(backend_.launches, 0);
  enqueue_copy(x.slice(1, 0, 4, 2), x.slice(1, 1, 4, 2));
  EXPECT_EQ(backend_.launches, 1);
  executor_.synchronize(0);
  EXPECT_EQ(values_of(x), (Values{1, 1, 3, 3, 5, 5, 7, 7}));
}

TEST_F(ExecutorTest, RefusesBeforeItLaunches) {
  const Tensor x = iota({4});
  EXPECT_TRUE(contains(message_of([&] { enqueue_copy(x.slice(0, 0, 1).expand({4}), x); }),
                       "overlaps itself"));
  const Tensor frozen = Tensor::wrap(x.data_ptr(), {4}, DType::kInt32, {.read_only = true});
  EXPECT_TRUE(contains(message_of([&] { enqueue_copy(frozen, iota({4})); }), "read-only"));
  const Tensor elsewhere(std::make_shared<Storage>(Storage{.device = {DeviceType::kSim, 1}}),
                         x.layout(), x.dtype());
  EXPECT_TRUE(contains(message_of([&] { enqueue_copy(x, elsewhere); }), "on cpu and sim:1"));
  EXPECT_EQ(backend_.launches, 0);
}

TEST_F(ExecutorTest, TheCacheIsBoundedAndDropsTheLeastRecentlyUsed) {
  const auto plan = executor_.compile(copy_plan(iota({4}), iota({4})));
  const auto key = [](int64_t word) -> const PlanKey& {
    return PlanKey::begin(PlanKind::kFill).add(word);
  };
  const int64_t each = key(0).size_bytes() + plan->plan.size_bytes() + plan->program->size_bytes();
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
  PlanCache& cache = Executor::of(Device()).cache();
  const PlanCache::Stats before = cache.stats();
  EXPECT_EQ(values_of(contiguous(x.slice(0, 5, 8).transpose(0, 1)))[1], 42);
  EXPECT_EQ(cache.stats().hits, before.hits + 1);
  EXPECT_EQ(cache.stats().misses, before.misses);
}

}  // namespace
}  // namespace restride::test
