#include <algorithm>
#include <set>

#include "plan/move/cover.h"
#include "plan/move/overlap.h"
#include "plan/move/sweep.h"
#include "plan/move/tensor_moves.h"
#include "plan/sharding/redistribution.h"
#include "support.h"

namespace restride::test {
namespace {

constexpr DType kF32 = DType::kFloat32;
constexpr SweepLimits kLimits{.narrow_bytes = 1024, .wide_bytes = 4096, .max_row_bytes = 65536};

Plan copy_plan(const Layout& dst, const Layout& src) {
  const TensorSpec source{&src, kF32};
  return plan_elementwise({&dst, kF32}, {&source, 1}, Expr());
}

TEST(Plan, MergesAndOrdersDimensions) {
  const Layout box = Layout::contiguous({2, 3, 4});
  EXPECT_EQ(to_string(copy_plan(box, box)), "copy (24,): #0+0 float32 (4,) <- #1+0 float32 (4,)\n");
  const Layout twisted = box.permute({2, 0, 1}).flip({1});
  EXPECT_EQ(copy_plan(twisted, twisted).moves()[0].shape, Dims{24});
  EXPECT_EQ(to_string(copy_plan(Layout::contiguous({4, 2, 3}), box.permute({2, 0, 1}))),
            "copy (4, 6): #0+0 float32 (24, 4) <- #1+0 float32 (4, 16)\n");
  EXPECT_TRUE(copy_plan(Layout::contiguous({0, 3}), Layout::contiguous({0, 3})).moves().empty());
}

TEST(Plan, APadWritesEachByteOnce) {
  const Layout src = Layout::contiguous({4, 8});
  const Layout dst = Layout::contiguous({7, 9});
  const Plan plan = plan_pad({&dst, kF32}, {&src, kF32}, {1, -2}, {});
  EXPECT_EQ(plan.moves().size(), 4);  // above, below, right, and the copy
  EXPECT_EQ(plan.bytes_written(), 7 * 9 * 4);
}

TEST(Sweeps, NarrowNeighboursJoinAndWideOnesDoNot) {
  for (const auto& [width, expected] : {std::pair<int64_t, size_t>(1, 1), {17, 1}, {256, 4}}) {
    const Layout src = Layout::contiguous({100, width});
    const Layout dst = Layout::contiguous({100, 4 * width});
    const std::vector<TensorSpec> sources(4, {&src, kF32});
    EXPECT_EQ(group_into_sweeps(plan_cat({&dst, kF32}, sources, 1).moves(), kLimits).size(),
              expected)
        << width;
  }
}

TEST(Sweeps, FillsFollowTheRowsOfACroppedSource) {
  const Layout src = Layout::contiguous({2, 4, 5}).slice(1, 0, 3);
  const Layout dst = Layout::contiguous({2, 3, 13});
  const std::vector<Sweep> sweeps =
      group_into_sweeps(plan_pad({&dst, kF32}, {&src, kF32}, {0, 0, 8}, {}).moves(), kLimits);
  ASSERT_EQ(sweeps.size(), 1);
  EXPECT_EQ(sweeps[0].shape, (Dims{2, 3, 13}));
}

TEST(Sweeps, ReplicasShareOneRead) {
  const Sharding from("test", {64, 4096}, kF32, {4}, {Shard{0}});
  const Sharding to("test", {64, 4096}, kF32, {4}, {Replicate()});
  const Layout part = Layout::contiguous({16, 4096});
  const Layout whole = Layout::contiguous({64, 4096});
  std::vector<Move> moves;
  for (int rank = 0; rank < 4; ++rank) {
    Redistribution(from, to, true)
        .append_moves(
            rank, {rank, &whole},
            [&](int64_t r) { return LocalBuffer{4 + static_cast<int>(r), &part}; },
            [](int64_t, int64_t) { return 0; }, moves);
  }
  const std::vector<Sweep> sweeps = group_into_sweeps(Plan(moves).moves(), kLimits);
  ASSERT_EQ(sweeps.size(), 4);
  for (const Sweep& sweep : sweeps) EXPECT_EQ(sweep.targets.size(), 4);
}

Layout tangled_layout(Random& random) {
  Dims shape;
  Dims strides;
  for (int64_t d = random.between(0, 4); d > 0; --d) {
    shape.push_back(random.between(1, 4));
    strides.push_back(random.between(-24, 24));
  }
  return {shape, strides};
}

TEST(Overlap, SelfOverlapAgreesWithEnumeration) {
  Random random(2);
  for (int i = 0; i < 5000; ++i) {
    const Layout layout = tangled_layout(random);
    const std::vector<int64_t> offsets = offsets_of(layout);
    const bool repeats = std::set(offsets.begin(), offsets.end()).size() < offsets.size();
    ASSERT_EQ(self_overlap(layout), repeats ? Overlap::kYes : Overlap::kNo)
        << layout.shape() << layout.strides();
  }
}

TEST(Overlap, PairsAgreeWithEnumeration) {
  Random random(3);
  for (int i = 0; i < 3000; ++i) {
    const std::array layouts = {tangled_layout(random), tangled_layout(random)};
    const Footprint a{random.between(0, 40), layouts.data(), random.pick<int64_t>({1, 2, 4})};
    const Footprint b{random.between(0, 40), &layouts[1], random.pick<int64_t>({1, 2, 4})};
    bool shared = false;
    const std::vector<int64_t> of_b = offsets_of(*b.layout);
    for (const int64_t x : offsets_of(*a.layout)) {
      for (const int64_t y : of_b) {
        const int64_t distance = (b.address + y * b.itemsize) - (a.address + x * a.itemsize);
        shared |= -b.itemsize < distance && distance < a.itemsize;
      }
    }
    ASSERT_EQ(overlap(a, b), shared ? Overlap::kYes : Overlap::kNo);
  }
}

TEST(Overlap, HugeInterleavedViewsAreDecided) {
  const Layout columns = Layout::contiguous({1 << 24, 1 << 24}).slice(1, 0, std::nullopt, 2);
  EXPECT_EQ(overlap({0, &columns, 4}, {4, &columns, 4}), Overlap::kNo);
  const Layout half = Layout::contiguous({1 << 24, 1 << 24}).slice(1, 0, 1 << 23);
  EXPECT_EQ(overlap({0, &half, 4}, {4 << 23, &half, 4}), Overlap::kNo);
}

std::vector<std::string> regions_of(const Dims& shape, const Dims& mesh,
                                    const Placements& placements) {
  const Sharding sharding("test", shape, kF32, mesh, placements);
  std::vector<std::string> regions;
  regions.reserve(sharding.num_ranks());
  for (int64_t rank = 0; rank < sharding.num_ranks(); ++rank)
    regions.push_back(to_string(sharding.region(rank)));
  return regions;
}

TEST(Sharding, HasDTensorsMeaning) {
  using Texts = std::vector<std::string>;
  EXPECT_EQ(regions_of({5}, {4}, {Shard{0}}), (Texts{"[0:2]", "[2:4]", "[4:5]", "[none]"}));
  EXPECT_EQ(regions_of({5}, {2, 2}, {Shard{0}, Shard{0}}),
            (Texts{"[0:2]", "[2:3]", "[3:4]", "[4:5]"}));
  EXPECT_EQ(regions_of({5}, {2, 2}, {StridedShard{0, 2}, Shard{0}}),
            (Texts{"[0:2]", "[3:4]", "[2:3]", "[4:5]"}));
  EXPECT_EQ(regions_of({8, 3}, {2}, {StridedShard{0, 2}}),
            (Texts{"[0:2 4:6, 0:3]", "[2:4 6:8, 0:3]"}));
  EXPECT_EQ(regions_of({5}, {3}, {Shard{-1, {1, 0, 4}}}), (Texts{"[0:1]", "[none]", "[1:5]"}));
}

TEST(IndexSet, StoresItsIndicesPacked) {
  IndexSet indices({0, 2});
  indices.append({4, 6});
  EXPECT_EQ(indices.count_below(4), 2);
  EXPECT_EQ(indices.take({2, 3}), IndexSet({4, 5}));
}

TEST(Redistribution, ARankPlansOnlyTheBoxesThatItNeeds) {
  const auto moves = [](const Placements& from, const Placements& to) {
    const auto sharding = [](const Placements& p) {
      return Sharding("test", {8192, 8192}, kF32, {64, 64}, p);
    };
    const Layout any = Layout::contiguous({8192, 8192});
    std::vector<Move> planned;
    Redistribution(sharding(from), sharding(to), /*same_mesh=*/true)
        .append_moves(
            64 * 3 + 5, {0, &any},
            [&](int64_t rank) { return LocalBuffer{1 + static_cast<int>(rank), &any}; },
            [](int64_t, int64_t) { return 0; }, planned);
    return planned;
  };
  const std::vector<Move> swapped = moves({Shard{0}, Shard{1}}, {Shard{1}, Shard{0}});
  ASSERT_EQ(swapped.size(), 1);
  EXPECT_EQ(swapped[0].sources[0].buffer, 1 + 64 * 5 + 3);
  EXPECT_EQ(moves({Shard{0}, Shard{1}}, {Shard{0}, Replicate()}).size(), 64);

  const std::vector<Move> sliced = moves({Replicate(), Replicate()}, {Shard{0}, Shard{1}});
  ASSERT_EQ(sliced.size(), 1);
  EXPECT_EQ(sliced[0].sources[0].buffer, 1 + 64 * 3 + 5) << "a rank reads its own replica";

  const std::vector<Move> reduced = moves({Partial(), Shard{0}}, {Shard{1}, Shard{0}});
  ASSERT_EQ(reduced.size(), 1) << "a reduction is one move";
  EXPECT_EQ(reduced[0].sources.size(), 64);
  EXPECT_TRUE(std::ranges::is_sorted(reduced[0].sources, {}, &Operand::buffer));
}

TEST(Cover, TellsReplicasFromOverlapsAndFindsGaps) {
  const Region top = to_region({{0, 0}, {2, 4}});
  const Region bottom = to_region({{2, 0}, {2, 4}});
  const Region corner = to_region({{1, 0}, {3, 3}});
  const Cover replicas = find_cover({4, 4}, std::array{&top, &bottom, &top});
  EXPECT_EQ(replicas.cells.size(), 2);
  EXPECT_FALSE(replicas.gap || replicas.partial_overlap);
  EXPECT_TRUE(find_cover({4, 4}, std::array{&top, &bottom, &corner}).partial_overlap);
  EXPECT_EQ(find_cover({4, 4}, std::array{&top, &corner}).gap, (Box{{2, 3}, {2, 1}}));
}

}  // namespace
}  // namespace restride::test
