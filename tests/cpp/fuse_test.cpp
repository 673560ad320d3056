// The expression builder. Python's tests compare the same code with PyTorch at length.

#include <algorithm>

#include "support.h"

namespace restride::test {
namespace {

using Values = std::vector<int32_t>;
using Inputs = std::vector<Traced>;

TEST(Fuse, RotatesInOnePass) {
  const Fused rope = fuse([](const Inputs& in) -> Inputs {
    const Inputs halves = chunk(in[0], 2, -1);
    return {in[0] * in[1] + cat({-halves[1], halves[0]}, -1) * in[2]};
  });
  const std::vector<Tensor> inputs = {iota({4}) + 1, iota({4}) + 1, iota({4}) + 5};
  EXPECT_EQ(values_of(rope(inputs)[0]), (Values{-14, -20, 16, 32}));
  const Explanation explanation = rope.explain(inputs);
  EXPECT_EQ(explanation.passes, 1);
  EXPECT_EQ(explanation.moves, 2);
  EXPECT_EQ(explanation.bytes, 64);
}

TEST(Fuse, TracesOncePerLayoutAndForgetsTheOldest) {
  int traces = 0;
  const Fused negate = fuse([&](const Inputs& in) -> Inputs {
    ++traces;
    return {-in[0]};
  });
  const Tensor x = iota({400});
  for (int64_t start = 0; start < 3; ++start) {
    EXPECT_EQ(values_of(negate({x.slice(0, start, start + 1)})[0]),
              Values{-static_cast<int32_t>(start)});
  }
  EXPECT_EQ(traces, 1);
  for (int64_t size = 2; size <= 400; ++size) negate({x.slice(0, 0, size)});
  negate({x});
  EXPECT_EQ(traces, 400);
  negate({x.slice(0, 0, 1)});
  EXPECT_EQ(traces, 401);
}

TEST(Fuse, WritesToItsInputsAndReadsCapturedTensors) {
  const Tensor step = iota({2}) + 1;
  const Fused shift = fuse([&](const Inputs& in) -> Inputs {
    in[0].slice(0, 1, 3).copy_(in[0].slice(0, 0, 2));
    in[0] += step;
    return {sum(in[0], {1}).to(DType::kInt32)};
  });
  const Tensor x = iota({3, 2});
  EXPECT_EQ(values_of(shift({x})[0]), (Values{4, 4, 8}));
  EXPECT_EQ(values_of(x), (Values{1, 3, 1, 3, 3, 5}));
  step.fill_(0);
  EXPECT_EQ(values_of(shift({x})[0]), (Values{4, 4, 4}));
}

TEST(Fuse, TheSameOpsRunEagerlyOnAnyDevice) {
  Simulation simulation;
  for (const Device device : {Device(), sim_device(1)}) {
    const Tensor x = iota({2, 3}).to(device);
    EXPECT_EQ(values_of(where(x > 2, x * x, -x)), (Values{0, -1, -2, 9, 16, 25}));
    EXPECT_EQ(values_of(sqrt(x * x).to(DType::kInt32)), values_of(x));
    EXPECT_EQ(values_of(stack({roll(x, {1}, {1}), repeat(x.slice(0, 0, 1), {2, 1})}, 1)),
              (Values{2, 0, 1, 0, 1, 2, 5, 3, 4, 0, 1, 2}));
    x -= x.flip({0});
    EXPECT_EQ(values_of(x), (Values{-3, -3, -3, 3, 3, 3}));
  }
  simulation.finish();
}

TEST(Fuse, SurvivesTheDeepestGraphAndRefusesADeeperOne) {
  const auto chain = [](int length) {
    return fuse([=](const Inputs& in) -> Inputs {
      Traced x = in[0];
      for (int i = 0; i < length; ++i) x = x + 1;
      return {x};
    })({iota({2})})[0];
  };
  EXPECT_EQ(values_of(chain(2000)), (Values{2000, 2001}));
  EXPECT_TRUE(contains(message_of([&] { chain(2001); }), "more than 2000 ops"));
}

/// Index arithmetic against the eager ops, which copy after every step.
TEST(Fuse, ChainsOfRearrangementsMatchTheirSteps) {
  for (uint64_t seed = 0; seed < 500; ++seed) {
    const auto chain = [seed]<class T>(T x) {
      Random random(seed);
      for (int step = 0; step < 6; ++step) {
        const int64_t dim = random.between(0, x.ndim() - 1);
        const int64_t kind = random.between(0, 5);
        if (kind == 0) x = x.permute(random.permutation(x.ndim()));
        if (kind == 1)
          x = x.slice(dim, std::nullopt, std::nullopt, random.pick<int64_t>({-2, -1, 2, 3}));
        if (kind == 2) x = pad(x, {random.between(-1, 2), random.between(1, 2)});
        if (kind == 3) x = cat(std::vector<T>{x, x * 3}, dim);
        if (kind == 4) x = roll(x, {random.between(-5, 5)});
        if (kind == 5) {
          const Dims shape = {x.shape()[static_cast<int>(dim)], -1};
          if constexpr (std::same_as<T, Tensor>) {
            x = reshape(x, shape);
          } else {
            x = x.reshape(shape);
          }
        }
      }
      return x;
    };
    const Tensor x = iota({3, 4, 10});
    const Tensor fused = fuse([&](const Inputs& in) -> Inputs { return {chain(in[0])}; })({x})[0];
    ASSERT_EQ(values_of(fused), values_of(chain(x))) << "seed " << seed;
  }
}

}  // namespace
}  // namespace restride::test
