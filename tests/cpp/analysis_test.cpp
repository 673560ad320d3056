// The vectorization analysis, with no kernel and no memory. Figures marked nvFuser are those that
// its tests assert.

#include <algorithm>

#include "plan/fusion/inner_extent.h"
#include "plan/fusion/lowering.h"
#include "plan/move/plan.h"
#include "plan/move/vector_width.h"
#include "support.h"

namespace restride::test {
namespace {

using Widths = std::vector<int64_t>;
constexpr int64_t kM = 1 << 20;

NodePtr input(const Layout& layout, int buffer = 1, DType dtype = DType::kFloat32) {
  return graph::input(buffer, layout, dtype);
}
NodePtr input(const Dims& shape, int buffer = 1) {
  return input(Layout::contiguous(shape), buffer);
}
NodePtr padded(const NodePtr& x, int64_t before, int64_t after, int dim = -1) {
  return graph::pad(x, dim < 0 ? x->shape.size() - 1 : dim, before, after, {});
}
NodePtr sliced(const NodePtr& x, int dim, int64_t begin, int64_t end) {
  return graph::slice(x, dim, begin, 1, end - begin);
}
NodePtr plus(const NodePtr& a, const NodePtr& b) {
  return graph::pointwise(Pointwise::kAdd, {graph::expand(a, b->shape), b}, a->dtype);
}
NodePtr sine(const NodePtr& x) { return graph::pointwise(Pointwise::kSin, {x}, x->dtype); }

TEST(InnerExtent, AResizeLeavesWhatDividesItsAmounts) {
  const NodePtr x = input({4, 8, 16});
  for (const auto& [before, after] : {std::pair(2, 2), {4, 2}, {-2, -2}, {-2, -4}, {-2, 4}}) {
    EXPECT_EQ(padded(x, before, after)->inner_extent, 2);
  }
  EXPECT_EQ(padded(x, 0, 4)->inner_extent, 4);
  EXPECT_EQ(padded(x, 32, 32)->inner_extent, 16);
  EXPECT_EQ(padded(x, -8, -8)->inner_extent, 0);
  EXPECT_EQ(padded(x, 2, 2, 1)->inner_extent, 32);
  EXPECT_EQ(padded(x, -2, -2, 1)->inner_extent, 32);
  EXPECT_EQ(padded(padded(input({4, 8, 32}), 8, 8), 4, 4, 1)->inner_extent, 8);
}

TEST(InnerExtent, IsCappedByTheDestination) {
  EXPECT_EQ(inner_extent_after_resize(4 * 8 * 56, {4, 8, 56}, 2, -24, -24), 8);
  EXPECT_EQ(padded(input({4, 8, 8}), 24, 24)->inner_extent, 8);
}

TEST(InnerExtent, StacksResizes) {
  const NodePtr x = input({4, 8, 36});
  EXPECT_EQ(padded(padded(x, -6, -6), 9, 9)->inner_extent, 3);
  EXPECT_EQ(padded(padded(x, -9, -9), -9, -9)->inner_extent, 0);
  EXPECT_EQ(padded(padded(x, -18, -18), 4, 4)->inner_extent, 0);
}

TEST(InnerExtent, PassesThroughSplitsMergesAndBroadcasts) {
  EXPECT_EQ(inner_extent_after_reshape(6, {3, 4}), 2);
  EXPECT_EQ(inner_extent_after_reshape(8, {6, 4}), 8);
  EXPECT_EQ(graph::reshape(sliced(input({4, 8, 16}), 1, 0, 4), {256})->inner_extent, 64);
  EXPECT_EQ(graph::expand(input({4, 1, 16}), {4, 8, 16})->inner_extent, 16);
  EXPECT_EQ(plus(input({4, 8, 1}), input({4, 8, 16}, 2))->inner_extent, 512);
  EXPECT_EQ(inner_extent(Layout({4, 1, 6}, {12, 99, 1})), 6);
}

/// The destination's and the sources' widths in the move that reads most. The result is buffer 0,
/// and the first input begins `offset` elements past an aligned address.
Widths widths_of(const NodePtr& node, int64_t offset = 0, std::optional<Layout> out = {}) {
  const LoweringTarget target{
      node, {0, out.value_or(Layout::contiguous(node->shape))}, node->dtype};
  Lowered lowered = lower({&target, 1}, 9);
  EXPECT_EQ(lowered.passes.size(), 1);
  const Plan plan(std::move(lowered.passes[0]));
  const Move& move = *std::ranges::max_element(
      plan.moves(), {}, [](const Move& m) { return product(m.shape) * std::ssize(m.sources); });
  const std::vector<int64_t> addresses = {4096, 4096 + offset * itemsize(node->dtype), 4096, 4096};
  Widths widths;
  for (const OperandWidth width : analyze_widths(move, addresses).operands)
    widths.push_back(width.elements);
  return widths;
}

TEST(VectorWidth, OfPads) {
  EXPECT_EQ(widths_of(padded(input({kM}), 4, 4)), (Widths{4, 4}));
  EXPECT_EQ(widths_of(padded(input({kM}), 2, 2)), (Widths{4, 2})) << "nvFuser: 2";
  EXPECT_EQ(widths_of(padded(input({kM}), 0, 2)), (Widths{4, 4})) << "nvFuser: 2";
  EXPECT_EQ(widths_of(padded(input({1024, 1024, 2}), 4, 4, 1)), (Widths{4, 4}));
}

TEST(VectorWidth, OfSlices) {
  EXPECT_EQ(widths_of(sliced(input({kM}), 0, 4, kM - 4)), (Widths{4, 4}));
  for (const int64_t extra : {8, 7}) {
    EXPECT_EQ(
        widths_of(plus(sliced(input({64 * kM + extra}), 0, 4, 64 * kM + 4), input({64 * kM}, 2))),
        (Widths{4, 4, 4}));
  }
  EXPECT_EQ(widths_of(sliced(input({kM, 2}), 0, 4, kM - 4)), (Widths{4, 4}));
  EXPECT_EQ(widths_of(sliced(graph::reshape(sine(input({2048})), {1024, 2}), 0, 0, 2)),
            (Widths{4, 4}))
      << "nvFuser: 2";
}

TEST(VectorWidth, AnOffsetRealignsAMisalignedBase) {
  EXPECT_EQ(widths_of(sliced(input({kM - 4}), 0, 1, kM - 7), 3), (Widths{4, 4}));
}

TEST(VectorWidth, ResizesCancel) {
  EXPECT_EQ(widths_of(padded(padded(sine(input({64, 64})), 3, 1), -3, -1)), (Widths{4, 4}));
  EXPECT_EQ(widths_of(padded(padded(input({64, 64}), -3, -1), 3, 1)), (Widths{4, 4}));
}

TEST(VectorWidth, EachSliceOfOneTensorHasItsOwn) {
  const NodePtr s = sine(input({128}));
  EXPECT_EQ(widths_of(plus(plus(sliced(s, 0, 4, 128), sliced(s, 0, 2, 126)), sliced(s, 0, 0, 124))),
            (Widths{4, 4, 2, 4}));
  const NodePtr x = input({36});
  EXPECT_EQ(widths_of(plus(sliced(x, 0, 4, 32), sliced(x, 0, 3, 31))), (Widths{4, 4, 1}));
}

TEST(VectorWidth, ABrokenStrideLimitsOnlyItsOperand) {
  EXPECT_EQ(widths_of(sliced(input({1024, 1025, 3}), 1, 4, 1024)), (Widths{4, 1}));
  const auto doubled = [](const NodePtr& x) { return plus(x, x); };
  for (const auto& [size, width] : {std::pair(17, 1), {18, 2}, {32, 4}}) {
    EXPECT_EQ(widths_of(doubled(sliced(input({1'000'000, size}), 1, 0, 16))), (Widths{4, width}));
  }
  for (const auto& [size, width] : {std::pair(17, 1), {10, 2}, {16, 4}}) {
    EXPECT_EQ(widths_of(doubled(sliced(input({1'000'000, size, 3}), 1, 0, 8))), (Widths{4, width}));
  }
  for (const int64_t offset : {4, 2, 1}) {
    const Layout layout({4, 4, 12345, 4, 3}, {4, 49380, 4, 3, 1});
    EXPECT_EQ(widths_of(doubled(input(layout)), offset), (Widths{4, offset}));
  }
}

TEST(VectorWidth, OfACatThatIsPermutedAndViewed) {
  std::vector<NodePtr> parts;
  for (const int64_t k : {4, 1, 1}) {
    parts.push_back(input(Layout::contiguous({1, 8, k, 8192, 128}),
                          static_cast<int>(parts.size()) + 1, DType::kBFloat16));
  }
  EXPECT_EQ(widths_of(graph::reshape(graph::permute(graph::cat(parts, 2), {0, 3, 1, 2, 4}),
                                     {1, 8192, 6144})),
            (Widths{8, 8}));
}

TEST(VectorWidth, FollowsMemoryOrderAndBroadcasts) {
  const Layout permuted({1024, 128, 25}, {3200, 1, 128});
  EXPECT_EQ(widths_of(plus(graph::constant(1, DType::kFloat32), input(permuted)), 0, permuted),
            (Widths{4, 4}));
  EXPECT_EQ(widths_of(plus(input({1024, 2, 1}), input({1024, 2, 512}, 2))), (Widths{4, 1, 4}));
  EXPECT_EQ(widths_of(plus(input({1024, 1, 2}), input({1024, 512, 2}, 2))), (Widths{4, 2, 4}));
}

TEST(VectorWidth, PeelsAHeadAndATail) {
  const Layout row = Layout::contiguous({1001});
  const Move move{row.shape(),
                  Operand::of(0, DType::kFloat32, row),
                  {Operand::of(1, DType::kFloat32, row)},
                  Expr()};
  const MoveWidths both = analyze_widths(move, std::vector<int64_t>{4, 20});
  EXPECT_EQ(both.head, 3);
  EXPECT_EQ(both.tail, 2);
  EXPECT_EQ(both.operands[1].elements, 4);
  const MoveWidths apart = analyze_widths(move, std::vector<int64_t>{4, 16});
  EXPECT_EQ(apart.operands[0].elements, 4);
  EXPECT_EQ(apart.operands[1].limit, WidthLimit::kAddress);
  EXPECT_TRUE(apart.operands[1].can_shift());
}

/// Whether the elements that are not peeled fall, in order, into aligned, consecutive groups.
bool is_legal(const Move& move, const Operand& operand, int64_t base, const MoveWidths& peel,
              int64_t width) {
  const int64_t size = itemsize(operand.dtype);
  const bool is_peeled = peel.head + peel.tail > 0;
  int64_t count = 0;
  int64_t previous = 0;
  Dims index = Dims::filled(move.shape.size(), 0);
  do {
    if (index.back() < peel.head || index.back() >= move.shape.back() - peel.tail) continue;
    const int64_t address = base + operand.offset_bytes + dot(index, operand.strides_bytes);
    const bool leads = count++ % width == 0;
    if (leads ? address % (width * size) != 0 : address != previous + size) return false;
    if (is_peeled && !leads && index.back() == peel.head) return false;
    previous = address;
  } while (next_index(index, move.shape));
  return count % width == 0;
}

TEST(VectorWidth, IsLegalAndTheNextIsNot) {
  Random random(4);
  std::map<int64_t, int> seen;
  int peeled = 0;
  for (int i = 0; i < 3000; ++i) {
    Move move;
    for (int64_t d = random.between(0, 2); d > 0; --d) move.shape.push_back(random.between(1, 4));
    move.shape.push_back(random.one_in(2) ? random.between(1, 70)
                                          : int64_t{1} << random.between(0, 6));
    std::vector<int64_t> addresses;
    for (int buffer = 0; buffer < 3; ++buffer) {
      const auto dtype =
          random.pick<DType>({DType::kUInt8, DType::kFloat16, DType::kFloat32, DType::kFloat64});
      Dims strides = move.shape;
      int64_t stride = random.one_in(10) ? 2 : 1;
      for (int d = strides.size() - 1; d >= 0; --d) {
        strides[d] = buffer > 0 && random.one_in(10) ? stride * random.between(-1, 0) : stride;
        stride = stride * move.shape[d] + random.pick<int64_t>({0, 0, 0, 1, 2, 4, 16});
      }
      (buffer == 0 ? move.dst : move.sources.emplace_back()) =
          Operand::of(buffer, dtype, Layout(move.shape, strides));
      addresses.push_back(kM + random.pick<int64_t>({0, 0, 0, 1, 2, 3, 4, 8}) * itemsize(dtype));
    }
    canonicalize(move);
    const MoveWidths widths = analyze_widths(move, addresses);
    peeled += widths.head + widths.tail > 0 ? 1 : 0;
    for (int buffer = 0; buffer < 3; ++buffer) {
      const Operand& operand = buffer == 0 ? move.dst : move.sources[buffer - 1];
      const int64_t width = widths.operands[buffer].elements;
      ++seen[width];
      ASSERT_TRUE(is_legal(move, operand, addresses[buffer], widths, width)) << to_string(move);
      ASSERT_TRUE(width * itemsize(operand.dtype) == 16 ||
                  !is_legal(move, operand, addresses[buffer], widths, 2 * width))
          << to_string(move) << " operand " << buffer;
    }
  }
  for (const int64_t width : {1, 2, 4, 8, 16}) EXPECT_GT(seen[width], 50) << width;
  EXPECT_GT(peeled, 50);
}

}  // namespace
}  // namespace restride::test
