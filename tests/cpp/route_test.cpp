// What the router decides, with no device involved.

#include "plan/schedule/route.h"

#include <numeric>

#include "plan/schedule/collectives.h"
#include "reference.h"
#include "support.h"

namespace restride::test {
namespace {

enum class Kind : uint8_t { kReduceScatter, kAllReduce, kAllGather, kAllToAll };

/// A collective among `count` devices, each with `count` rows of `width` elements.
class Routed {
 public:
  Routed(Kind kind, int count, PeerAccess wiring, RouteOptions options, DType dtype = DType::kInt32,
         int64_t width = 64)
      : count_(count), input_(Layout::contiguous({count, width})) {
    const std::array<Dims, 4> shapes = {
        {{1, width}, {count, width}, {count * count, width}, {count, width}}};
    output_ = Layout::contiguous(shapes.at(static_cast<size_t>(kind)));
    const std::vector<TensorSpec> outputs(count, {&output_, dtype});
    const std::vector<TensorSpec> inputs(count, {&input_, dtype});
    const bool splits = kind == Kind::kReduceScatter || kind == Kind::kAllToAll;
    const std::optional<int> split = splits ? std::optional(0) : std::nullopt;
    plan = kind <= Kind::kAllReduce
               ? plan_local_collective({outputs, inputs}, split, 0, Expr::reduce(ReduceOp::kSum))
               : plan_local_collective({outputs, inputs}, split, 0, {});
    for (int i = 0; i < 2 * count; ++i) places.push_back(i % count);
    options.order.assign(places.begin(), places.begin() + count);
    schedule = plan_route(
        plan, places,
        [&](Place a, Place b) {
          return wiring == PeerAccess::kAll ||
                 (wiring != PeerAccess::kNone && std::abs(a - b) == 1) ||
                 (wiring == PeerAccess::kRing && std::abs(a - b) == count - 1);
        },
        options);
    for (const ScratchBuffer& buffer : schedule.scratch) places.push_back(buffer.place);
  }

  /// The bytes that go from one place to another.
  std::map<std::pair<Place, Place>, int64_t> traffic() const {
    std::map<std::pair<Place, Place>, int64_t> bytes;
    for (const Plan& step : schedule.plans) {
      for (const Move& move : step.moves()) {
        for (const Operand& source : move.sources) {
          const std::pair link(places[source.buffer], places[move.dst.buffer]);
          if (link.first != link.second)
            bytes[link] += product(move.shape) * itemsize(source.dtype);
        }
      }
    }
    return bytes;
  }

  int64_t total_traffic() const {
    int64_t total = 0;
    for (const auto& [link, bytes] : traffic()) total += bytes;
    return total;
  }

  /// The reference executor's outputs, from the steps or from the plan as written.
  std::vector<std::vector<int32_t>> run(bool routed) const {
    std::vector<std::vector<int32_t>> buffers(count_, std::vector<int32_t>(output_.numel()));
    for (int rank = 0; rank < count_; ++rank) {
      std::vector<int32_t>& input = buffers.emplace_back(input_.numel());
      std::iota(input.begin(), input.end(), 1000 * rank * rank);
    }
    for (const ScratchBuffer& buffer : schedule.scratch)
      buffers.emplace_back(buffer.size_bytes / 4);
    std::vector<std::byte*> addresses;
    addresses.reserve(buffers.size());
    for (auto& buffer : buffers) addresses.push_back(reinterpret_cast<std::byte*>(buffer.data()));
    if (routed) {
      for (const Plan& step : schedule.plans) run_reference(step.moves(), addresses);
    } else {
      run_reference(plan.moves(), addresses);
    }
    buffers.resize(count_);
    return buffers;
  }

  Plan plan;
  std::vector<Place> places;
  Schedule schedule;

 private:
  int count_;
  Layout input_;
  Layout output_;
};

constexpr std::array kKinds = {Kind::kReduceScatter, Kind::kAllReduce, Kind::kAllGather,
                               Kind::kAllToAll};
constexpr int64_t kRowBytes = 256;

TEST(Route, WithPeerAccessEachDeviceHasOneLaunchAndNoScratch) {
  for (const Kind kind : kKinds) {
    const Routed routed(kind, 4, PeerAccess::kAll, {.topology = Topology::kAuto});
    EXPECT_EQ(routed.schedule.steps.size(), 4);
    EXPECT_TRUE(routed.schedule.scratch.empty());
  }
}

TEST(Route, RingsAndLinesUseNeighbourLinksOnly) {
  for (const Kind kind : kKinds) {
    for (const int count : {2, 3, 4, 7, 8}) {
      for (const Topology topology : {Topology::kRing, Topology::kLine}) {
        const Routed routed(kind, count, PeerAccess::kAll, {.topology = topology, .num_links = 2});
        for (const auto& [link, bytes] : routed.traffic()) {
          const int apart = std::abs(link.first - link.second);
          EXPECT_TRUE(apart == 1 || (topology == Topology::kRing && apart == count - 1));
          EXPECT_FALSE(is_host(link.first) || is_host(link.second));
        }
        EXPECT_EQ(routed.run(true), routed.run(false));
      }
    }
  }
}

TEST(Route, AutoFollowsTheWiring) {
  const auto links = [](PeerAccess wiring) {
    return Routed(Kind::kAllGather, 5, wiring, {.topology = Topology::kAuto}).traffic().size();
  };
  EXPECT_EQ(links(PeerAccess::kAll), 20);
  EXPECT_EQ(links(PeerAccess::kRing), 10);
  EXPECT_EQ(links(PeerAccess::kLine), 8);
  EXPECT_EQ(links(PeerAccess::kNone), 10);  // each device to the host and back
}

TEST(Route, ARingMovesNoMoreThanItMust) {
  const RouteOptions ring{.topology = Topology::kRing};
  EXPECT_EQ(Routed(Kind::kReduceScatter, 8, PeerAccess::kRing, ring).total_traffic(),
            8 * 7 * kRowBytes);
  EXPECT_EQ(Routed(Kind::kAllReduce, 8, PeerAccess::kRing, ring).total_traffic(),
            2 * 8 * 7 * kRowBytes);
  const Routed gather(Kind::kAllGather, 8, PeerAccess::kRing, ring);
  EXPECT_EQ(gather.total_traffic(), 8 * 7 * 8 * kRowBytes);
  EXPECT_TRUE(gather.schedule.scratch.empty());  // neighbours read each other's outputs
}

TEST(Route, WithoutPeerAccessEachBoxGoesToTheHostOnce) {
  const Routed routed(Kind::kAllGather, 4, PeerAccess::kNone, {});
  ASSERT_EQ(routed.schedule.scratch.size(), 1);
  EXPECT_EQ(routed.schedule.scratch[0].place, kPinnedHost);
  EXPECT_EQ(routed.schedule.scratch[0].size_bytes, 4 * 4 * kRowBytes);
  EXPECT_EQ(routed.run(true), routed.run(false));
}

TEST(Route, ALargeAllReduceIsSharedOut) {
  const Routed small(Kind::kAllReduce, 4, PeerAccess::kAll, {});
  EXPECT_EQ(small.total_traffic(), 4 * 3 * 4 * kRowBytes);
  const Routed large(Kind::kAllReduce, 4, PeerAccess::kAll,
                     {.shared_reduction_bytes = 4 * kRowBytes});
  EXPECT_EQ(large.total_traffic(), 2 * 4 * 3 * kRowBytes);
  EXPECT_EQ(large.run(true), large.run(false));
}

TEST(Route, PartialSumsOfHalvesTravelAsFloat32) {
  const Routed routed(Kind::kReduceScatter, 4, PeerAccess::kLine, {.topology = Topology::kLine},
                      DType::kBFloat16);
  for (const Plan& step : routed.schedule.plans) {
    for (const Move& move : step.moves()) {
      EXPECT_EQ(move.dst.dtype, move.dst.buffer < 4 ? DType::kBFloat16 : DType::kFloat32);
    }
  }
}

TEST(Route, LinksShareAHopEvenly) {
  const Routed routed(Kind::kReduceScatter, 2, PeerAccess::kAll, {.num_links = 4});
  ASSERT_EQ(routed.schedule.steps.size(), 8);
  for (size_t i = 0; i < 8; ++i) {
    EXPECT_EQ(routed.schedule.steps[i].link, i % 4);
    EXPECT_EQ(routed.schedule.plans[i].bytes_written(), kRowBytes / 4);
  }
}

}  // namespace
}  // namespace restride::test
