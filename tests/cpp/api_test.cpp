// The public C++ functions. Python's tests compare the same code with NumPy and PyTorch at length.

#include "support.h"

namespace restride::test {
namespace {

using Values = std::vector<int32_t>;

TEST(Api, PadCatAndReduce) {
  const Tensor x = iota({2, 3});
  EXPECT_EQ(values_of(pad(x.transpose(0, 1), {-1, 1}, {.value = 9})), (Values{3, 9, 4, 9, 5, 9}));
  EXPECT_EQ(values_of(cat({x, x.slice(1, 2, 3)}, -1)), (Values{0, 1, 2, 2, 3, 4, 5, 5}));
  EXPECT_EQ(values_of(reshape(x.transpose(0, 1), {-1})), (Values{0, 3, 1, 4, 2, 5}));
  reduce({x, x.flip({0}), x}, ReduceOp::kSum, {.out = &x});
  EXPECT_EQ(values_of(x), (Values{3, 6, 9, 6, 9, 12}));
}

TEST(Api, WrapHoldsItsOwnerForEveryView) {
  auto owner = std::make_shared<Values>(Values{1, 2, 3});
  const std::weak_ptr<Values> watch = owner;
  std::optional<Tensor> view =
      Tensor::wrap(&owner->back(), {3}, DType::kInt32, {.strides = Dims{-1}, .owner = owner})
          .slice(0, 1, 3);
  owner.reset();
  EXPECT_EQ(values_of(*view), (Values{2, 1}));
  EXPECT_TRUE(contains(message_of([&] { view->as_strided({3}, {1}); }), "the storage has 3"));
  view.reset();
  EXPECT_TRUE(watch.expired());
}

Placements random_placements(Random& random, int axes) {
  Placements placements;
  const auto op =
      random.pick<ReduceOp>({ReduceOp::kSum, ReduceOp::kMax, ReduceOp::kProduct, ReduceOp::kBxor});
  for (int axis = 0; axis < axes; ++axis) {
    const int64_t dim = random.between(0, 2);
    placements.push_back(
        random.pick<Placement>({Replicate(), Shard{dim}, Shard{dim},
                                StridedShard{dim, random.between(1, 4)}, Partial{op}}));
  }
  return placements;
}

TEST(Api, RedistributeKeepsTheTensor) {
  Random random(7);
  const auto random_mesh = [&] {
    const auto shape = random.pick<Dims>({{1}, {3}, {7}, {2, 2}, {2, 3}, {2, 1, 2}});
    return Mesh(std::vector<Device>(product(shape)), shape);
  };
  for (int i = 0; i < 300; ++i) {
    const Tensor x = iota({random.between(0, 9), random.between(1, 13), random.between(1, 5)});
    Mesh mesh = random_mesh();
    DistTensor tensor = distribute(x, mesh, random_placements(random, mesh.ndim()));
    for (int step = 0; step < 3; ++step) {
      if (random.one_in(3)) mesh = random_mesh();
      const Placements before = tensor.placements();
      tensor = tensor.redistribute(random_placements(random, mesh.ndim()), {.mesh = mesh});
      ASSERT_EQ(values_of(tensor.full()), values_of(x))
          << to_string(before) << " to " << to_string(tensor.placements());
    }
  }
}

}  // namespace
}  // namespace restride::test
