// Which way a group's data goes, and what happens when its ranks disagree or fail.

#include <gtest/gtest.h>

#include <csignal>
#include <future>
#include <numeric>

#include "plan/group_redistribution.h"
#include "ranks.h"
#include "restride/restride.h"
#include "support.h"

namespace restride::test {
namespace {

Parcel whole(int buffer, const Dims& shape, DType dtype = DType::kFloat32) {
  return {shape, Operand::of(buffer, dtype, Layout::contiguous(shape))};
}

Exchange all_reduce_of(const std::vector<int>& hosts, int64_t count,
                       DType dtype = DType::kFloat32) {
  return plan_all_reduce(hosts, 0, whole(1, {count}, dtype), whole(0, {count}, dtype),
                         ReduceOp::kSum, false);
}

TEST(Exchange, SmallReductionsTakeOneShotAndLargeOnesTwo) {
  const std::vector<int> eight(8, 0);
  EXPECT_EQ(all_reduce_of(eight, 2).size(), 1);
  EXPECT_EQ(all_reduce_of(eight, 1 << 16).size(), 2);
  EXPECT_EQ(all_reduce_of({0, 0}, 1 << 24).size(), 1) << "two ranks read no more in one shot";
  EXPECT_EQ(all_reduce_of({0, 0, 1, 1}, 1 << 16).size(), 4);
  EXPECT_EQ(all_reduce_of({0, 0, 1, 1}, 1 << 16, DType::kBFloat16).size(), 2) << "it rounds once";
}

TEST(Exchange, StreamsAreCutIntoSlabsThatFitACell) {
  const Phase phase{.sends = {{1, whole(0, {2, 3, 4})}}};
  std::vector<std::string> shapes;
  for (const ExchangeStep& step : cut_into_steps(phase, {.num_tensors = 1, .cell_bytes = 36})) {
    shapes.push_back(to_string(step.pack.at(0).shape));
  }
  EXPECT_EQ(shapes, (std::vector<std::string>{"(1, 2, 4)", "(1, 1, 4)", "(1, 2, 4)", "(1, 1, 4)"}));
}

TEST(Exchange, TheStepsOfALongOneShareTheirPlans) {
  run_ranks({"", {0}}, [](const Group& g) {
    const PreparedCall call = g.communicator()->prepare({}, all_reduce_of({0}, 1 << 14), 2, false);
    const std::vector<CompiledStep>& steps = call.program.phases.at(0).steps;
    ASSERT_EQ(steps.size(), 256);
    EXPECT_EQ(steps.front().unpack.at(0).compiled, steps.back().unpack.at(0).compiled);
    EXPECT_EQ(steps.front().unpack[0].compiled->program->describe(), "1 flat moves\n");
  });
}

struct Planned {
  int64_t phases = 0;
  int64_t sent = 0;  // elements, counting a shared stream once
  std::vector<int> peers{};
};

Planned plan_change(const Placements& from, const Placements& to,
                    const std::vector<int64_t>& sources, const std::vector<int64_t>& targets,
                    const std::vector<int>& hosts, int rank) {
  const Sharding source("test", {512, 512}, DType::kFloat32, {std::ssize(sources)}, from);
  const Sharding target("test", {512, 512}, DType::kFloat32, {std::ssize(targets)}, to);
  const Layout input = Layout::contiguous(source.local_shape(0));
  const Layout output = Layout::contiguous(target.local_shape(0));
  const GroupChange change{{&source, sources, {1, &input}}, {&target, targets, {0, &output}}};
  Planned planned;
  for (const Phase& phase : plan_group_changes({&change, 1}, hosts, rank)) {
    ++planned.phases;
    for (const Phase::Send& send : phase.sends) planned.sent += product(send.parcel.shape);
    for (const Move& move : phase.moves) planned.peers.push_back(sender_of(move.sources[0].buffer));
  }
  return planned;
}

TEST(Exchange, ARedistributionSendsEachByteOnceFromTheNearestCopy) {
  const std::vector<int64_t> all = {0, 1, 2, 3};
  const std::vector<int> one_host(4, 0);
  constexpr int64_t kQuarter = 512 * 512 / 4;
  EXPECT_EQ(plan_change({Shard{0}}, {Shard{1}}, all, all, one_host, 0).sent, kQuarter * 3 / 4);
  EXPECT_EQ(plan_change({Shard{1}}, {Replicate()}, all, all, one_host, 0).sent, kQuarter);
  EXPECT_EQ(plan_change({Replicate()}, {Shard{1}}, all, all, one_host, 0).sent, 0);
  const Planned reduced = plan_change({Partial()}, {Replicate()}, all, all, one_host, 0);
  EXPECT_EQ(reduced.phases, 2) << "it reduces in pieces, and gathers";
  EXPECT_EQ(reduced.sent, 4 * kQuarter);

  const auto source_of = [](const std::vector<int>& hosts, int rank) {
    return plan_change({Replicate()}, {Shard{0}}, {0, 1}, {2, 3}, hosts, rank).peers.at(0);
  };
  EXPECT_EQ(source_of({0, 1, 1, 0}, 2), 1);
  EXPECT_EQ(source_of({0, 1, 1, 0}, 3), 0);
  EXPECT_NE(source_of(one_host, 2), source_of(one_host, 3)) << "the replicas share the load";
}

TEST(GroupDecisions, OneCopyOfAnAllReduceLeavesEachHost) {
  Carried traffic;
  run_ranks(
      {"", {0, 0, 0, 1, 1, 1}, false, {}}, [](const Group& g) { g.all_reduce(zeros({3 << 16})); },
      &traffic);
  EXPECT_NEAR(static_cast<double>(traffic.network_bytes), 2 * 4 * (3 << 16), 4096);
}

TEST(GroupDecisions, SingleCopyNeedsLargeContiguousPiecesOnAllRanks) {
  run_ranks({"", {0, 0, 0}}, [](const Group& g) {
    if (!g.communicator()->peers().has_single_copy())
      GTEST_SKIP() << "process_vm_readv is not allowed here";
    const auto count = [&](const Tensor& x, const Tensor* out = nullptr) {
      const int64_t before = g.communicator()->host().num_single_copies();
      g.all_to_all(x, 0, 0, {.out = out});
      return g.communicator()->host().num_single_copies() - before;
    };
    const Tensor large = zeros({300});
    EXPECT_EQ(count(large), 1);
    EXPECT_EQ(count(zeros({3})), 0);
    EXPECT_EQ(count(g.rank() == 1 ? large.flip({0}) : large), 0);
    EXPECT_EQ(count(large, &large), 0);
  });
}

TEST(GroupDecisions, TheFabricRunsItsOwnCollectivesAndReadsContiguousTensorsInPlace) {
  const auto traffic_of = [](const std::function<void(const Group&, const Tensor&)>& call,
                             DType dtype = DType::kFloat32) {
    Carried traffic;
    const Tensor x = zeros({4, 6}, dtype);
    run_ranks({"", {0, 0}, true}, [&](const Group& g) { call(g, x); }, &traffic);
    const auto* const first = static_cast<const std::byte*>(x.data_ptr());
    const bool is_in_place =
        first <= traffic.fabric_source && traffic.fabric_source < first + x.nbytes();
    return std::string(traffic.native_calls > 0 ? "native" : "messages") +
           (is_in_place ? "" : ", packed");
  };
  const auto all_reduce = [](const Group& g, const Tensor& x) { g.all_reduce(x); };
  const auto change = [](const Placement& from, const Placement& to) {
    return [=](const Group& g, const Tensor& x) {
      from_local({x}, Mesh(g), {from}).redistribute({to});
    };
  };
  EXPECT_EQ(traffic_of(all_reduce), "native");
  EXPECT_EQ(traffic_of(all_reduce, DType::kBFloat16), "messages");
  EXPECT_EQ(traffic_of([](const Group& g, const Tensor& x) { g.reduce_scatter(x, 1); }),
            "native, packed");
  EXPECT_EQ(traffic_of([](const Group& g, const Tensor& x) { g.all_to_all(x, 0, 1); }), "messages");
  EXPECT_EQ(traffic_of([](const Group& g, const Tensor& x) { g.all_to_all(x, 1, 0); }),
            "messages, packed");
  EXPECT_EQ(traffic_of(change(Partial(), Shard{0})), "native");
  EXPECT_EQ(traffic_of(change(Shard{1}, Replicate())), "native");
  EXPECT_EQ(traffic_of(change(Shard{1}, Shard{0})), "messages");
}

TEST(GroupFaults, RanksOnAllHostsHearOfADisagreement) {
  run_ranks({"", {0, 0, 1}}, [](const Group& g) {
    const Tensor x = zeros({g.rank() == 2 ? 600 : 400}).fill_(1);
    EXPECT_EQ(message_of<MismatchError>([&] { g.all_reduce(x, ReduceOp::kSum, {&x}); }),
              "all_reduce: the ranks disagree: ranks 0, 1 have all_reduce (sum) of float32 (400,); "
              "rank 2 has all_reduce (sum) of float32 (600,)");
    EXPECT_EQ(*static_cast<float*>(g.all_reduce(x.slice(0, 0, 1)).data_ptr()), 3);
  });
}

TEST(GroupFaults, ATimeoutNamesTheRankOnAnyHost) {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, {0, 0, 1}}) {
    std::array<std::promise<void>, 2> gave_up;
    run_ranks({"", hosts}, [&](const Group& g) {
      g.barrier();
      g.communicator()->peers().set_timeout(Seconds(0.2));
      if (g.rank() == 2) {
        for (std::promise<void>& other : gave_up) other.get_future().wait();
        return;
      }
      EXPECT_TRUE(message_of<TimeoutError>([&] {
                    g.barrier();
                  }).starts_with("barrier: rank 2 did not arrive"));
      gave_up[g.rank()].set_value();
    });
  }
}

TEST(Spawn, RunsRanksInProcessesAndReportsTheFirstCause) {
  spawn(
      [](const Group& g) {
        const Tensor sum = g.all_reduce(zeros({1 << 18}).fill_(g.rank()));
        if (static_cast<float*>(sum.data_ptr())[1 << 17] != 3) throw Error("a wrong sum");
      },
      3);
  const auto failure = [](void (*fault)()) {
    return message_of<Error>(
        [&] { spawn([&](const Group& g) { g.rank() == 1 ? fault() : g.barrier(); }, 3); });
  };
  EXPECT_EQ(failure([] { throw ValueError("no"); }), "spawn: rank 1 failed: no");
  EXPECT_EQ(failure([] { std::raise(SIGKILL); }),
            "spawn: rank 1 failed: it was killed by signal 9");
}

}  // namespace
}  // namespace restride::test
