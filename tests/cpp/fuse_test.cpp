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

TEST(Fuse, ReducesRowsOnceAndBroadcastsThemBack) {
  const Fused centred = fuse([](const Inputs& in) -> Inputs {
    return {in[0] - amax(in[0], {-1}, /*keepdim=*/true), sum(in[0], {-1})};
  });
  const std::vector<Tensor> results = centred({iota({2, 1000})});
  EXPECT_EQ(values_of(results[0].slice(1, 998, 1000)), (Values{-1, 0, -1, 0}));
  EXPECT_EQ(values_of(results[1].to(DType::kInt32)), (Values{499'500, 1'499'500}));
  const Explanation explanation = centred.explain({iota({2, 1000})});
  EXPECT_EQ(explanation.passes, 1);
  EXPECT_EQ(explanation.bytes, 2 * 8000 + 16);
}

TEST(Fuse, HasWhatModelsAreMadeOf) {
  const auto of = [](const std::function<Traced(const Traced&)>& function) {
    const Fused fused = fuse([&](const Inputs& in) -> Inputs { return {function(in[0])}; });
    return values_of(fused({iota({4})})[0].to(DType::kInt32));
  };
  EXPECT_EQ(of([](const Traced& x) { return pad(x, {2, 1}, PadMode::kReflect); }),
            (Values{2, 1, 0, 1, 2, 3, 2}));
  EXPECT_EQ(of([](const Traced& x) { return pad(x, {2, 1}, PadMode::kReplicate); }),
            (Values{0, 0, 0, 1, 2, 3, 3}));
  EXPECT_EQ(of([](const Traced& x) { return pad(x, {2, 1}, PadMode::kCircular); }),
            (Values{2, 3, 0, 1, 2, 3, 0}));
  EXPECT_EQ(
      of([](const Traced& x) { return pixel_shuffle(traced::arange(x, 8).reshape({4, 1, 2}), 2); }),
      (Values{0, 2, 1, 3, 4, 6, 5, 7}));
  EXPECT_EQ(of([](const Traced& x) { return masked_fill(clamp(x, 1, 2), eq(x, 1), 7); }),
            (Values{1, 7, 2, 2}));
  EXPECT_EQ(of([](const Traced& x) { return bitwise_xor(pow(relu(x - 1), 3), 1); }),
            (Values{1, 1, 0, 9}));
  EXPECT_EQ(of([](const Traced& x) { return (x * 2).as_strided({3, 2}, {1, 1}); }),
            (Values{0, 2, 2, 4, 4, 6}));
  EXPECT_EQ(of([](const Traced& x) {
              const Traced pairs = view_as_complex(x.to(DType::kFloat32).reshape({2, 2}));
              return view_as_real(pairs * pairs);
            }),
            (Values{-1, 0, -5, 12}));
  EXPECT_EQ(of([](const Traced& x) { return var(x.to(DType::kFloat32) * 6, {0}); }), Values{60});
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
