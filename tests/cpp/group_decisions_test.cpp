// Which way a group's data goes, and what happens when its ranks disagree or fail.

#include <gtest/gtest.h>

#include <barrier>
#include <csignal>
#include <future>
#include <numeric>

#include "distributed/collective.h"
#include "plan/schedule/changes.h"
#include "plan/schedule/collectives.h"
#include "plan/schedule/rounds.h"
#include "ranks.h"
#include "restride/restride.h"
#include "support.h"

namespace restride::test {
namespace {

Part whole(int buffer, const Dims& shape, DType dtype = DType::kFloat32) {
  return {shape, Operand::of(buffer, dtype, Layout::contiguous(shape))};
}

Exchange all_reduce_of(const std::vector<int>& hosts, int64_t count,
                       DType dtype = DType::kFloat32) {
  return plan_all_reduce(
      {hosts, 0, whole(1, {count}, dtype), whole(0, {count}, dtype), Expr::reduce(ReduceOp::kSum)});
}

TEST(Exchange, SmallReductionsTakeOneShotAndLargeOnesTwo) {
  const std::vector<int> eight(8, 0);
  EXPECT_EQ(all_reduce_of(eight, 2).size(), 1);
  EXPECT_EQ(all_reduce_of(eight, 1 << 16).size(), 2);
  EXPECT_EQ(all_reduce_of({0, 0}, 1 << 24).size(), 1) << "two ranks read no more in one shot";
  EXPECT_EQ(all_reduce_of({0, 0, 1, 1}, 1 << 16).size(), 4);
  EXPECT_EQ(all_reduce_of({0, 0, 1, 1}, 1 << 16, DType::kBFloat16).size(), 2) << "it rounds once";
}

TEST(Exchange, BoxesAreCutIntoSlabsThatFitACell) {
  const Phase phase{.sends = {{1, whole(0, {2, 3, 4})}}};
  std::vector<std::string> shapes;
  for (const Round& round : cut_into_rounds(phase, {.cells = {1}, .cell_bytes = 36})) {
    shapes.push_back(to_string(round.pack.at(0).shape));
  }
  EXPECT_EQ(shapes, (std::vector<std::string>{"(1, 2, 4)", "(1, 1, 4)", "(1, 2, 4)", "(1, 1, 4)"}));
}

TEST(Exchange, TheRoundsOfALongOneShareTheirPlans) {
  const Schedule schedule =
      schedule_exchange(all_reduce_of({0}, 1 << 14), {.num_tensors = 2, .shared_cell_bytes = 256});
  EXPECT_EQ(schedule.phases.at(0).rounds.size(), 256);
  EXPECT_EQ(schedule.plans.size(), 1);
}

struct Planned {
  int64_t phases = 0;
  int64_t sent = 0;  // elements, counting a shared box once
  std::vector<int> peers{};
};

Planned plan_change(const Placements& from, const Placements& to,
                    const std::vector<int64_t>& sources, const std::vector<int64_t>& targets,
                    const std::vector<int>& hosts, int rank) {
  const Sharding source("test", {512, 512}, DType::kFloat32, {std::ssize(sources)}, from);
  const Sharding target("test", {512, 512}, DType::kFloat32, {std::ssize(targets)}, to);
  const Layout input = Layout::contiguous(source.local_shape(0));
  const Layout output = Layout::contiguous(target.local_shape(0));
  const auto held = [&](const std::vector<int64_t>& ranks, LocalBuffer local) {
    return std::vector(std::ranges::count(ranks, rank), local);
  };
  const ShardingChange change{{&source, sources, held(sources, {1, &input})},
                              {&target, targets, held(targets, {0, &output})},
                              sources == targets};
  Planned planned;
  for (const Phase& phase : plan_changes({&change, 1}, Process{rank, hosts})) {
    ++planned.phases;
    for (const Phase::Send& send : phase.sends) planned.sent += product(send.part.shape);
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

TEST(GroupDecisions, ACopyThatCastsTravelsInTheNarrowerDtype) {
  for (const auto& dtypes :
       {std::pair(DType::kFloat64, DType::kFloat16), {DType::kFloat16, DType::kFloat64}}) {
    Carried traffic;
    const auto gather = [&](const Group& g) {
      const Mesh mesh(g);
      const Dims shape = {2 << 16};
      const DistTensor out = from_local({zeros(shape, dtypes.second)}, mesh, {Replicate()}, shape);
      from_local({zeros({1 << 16}, dtypes.first)}, mesh, {Shard{0}}, shape)
          .redistribute({Replicate()}, {.out = &out});
    };
    run_ranks({"", {0, 1}, false, {}}, gather, &traffic);
    EXPECT_NEAR(static_cast<double>(traffic.network_bytes), 2 * (2 << 16), 4096);
  }
}

TEST(GroupDecisions, SingleCopyNeedsLargeContiguousPiecesOnAllRanks) {
  run_ranks({"", {0, 0, 0}}, [](const Group& g) {
    if (!g.communicator()->peers().has_single_copy())
      GTEST_SKIP() << "process_vm_readv is not allowed here";
    const auto count = [&](const Tensor& x, const Tensor* out = nullptr) {
      const int64_t before = g.communicator()->lockstep().num_single_copies();
      g.all_to_all(x, 0, 0, {.out = out});
      return g.communicator()->lockstep().num_single_copies() - before;
    };
    const Tensor large = zeros({300});
    EXPECT_EQ(count(large), 1);
    EXPECT_EQ(count(zeros({3})), 0);
    EXPECT_EQ(count(g.rank() == 1 ? large.flip({0}) : large), 0);
    EXPECT_EQ(count(large, &large), 0);
  });
}

TEST(GroupDecisions, LargeContiguousPiecesAreReadFromTheHeapsIfAllRanksHaveThemThere) {
  run_ranks({"", {0, 0, 0}}, [](const Group& g) {
    const auto count = [&](const Tensor& x) {
      const int64_t before = g.communicator()->lockstep().num_heap_reads();
      g.all_reduce(x, ReduceOp::kSum, {&x});
      return g.communicator()->lockstep().num_heap_reads() - before;
    };
    const Tensor large = g.empty({30'000}).fill_(1);
    EXPECT_EQ(count(large), 2) << "one phase reduces and one gathers";
    EXPECT_EQ(count(large.slice(0, 7, 20'000)), 2);
    EXPECT_EQ(count(large.slice(0, 0, 3)), 0);
    EXPECT_EQ(count(g.rank() == 1 ? large.flip({0}) : large), 0);
    EXPECT_EQ(count(g.rank() == 1 ? large.clone() : large), 0);
  });
}

/// The steps of rank 0's schedule on a device, with the bytes of scratch that it takes.
std::string device_steps(int ranks, const Collective& call) {
  std::string text;
  run_ranks({"", std::vector(ranks, 0), false, {}}, [&](const Group& g) {
    if (g.rank() != 0) return;
    CollectivePlan plan = plan_collective(call, g.communicator()->peers(), /*is_on_device=*/true,
                                          /*may_be_native=*/true);
    const Schedule schedule = schedule_exchange(plan.exchange, {2, plan.endangered, /*place=*/0});
    constexpr std::array kNames = {"plan ", "transfer ", "native "};
    for (const Step& step : schedule.steps) text += kNames.at(step.action.index());
    text += std::to_string(schedule.scratch.at(0).size_bytes);
  });
  return text;
}

TEST(GroupDecisions, ADeviceUsesNativeCollectivesWhereTheBitsAllowAndContiguousTensorsInPlace) {
  using Kind = CollectiveKind;
  const Tensor x = zeros({4, 8});
  const Tensor half = zeros({4, 8}, DType::kBFloat16);
  const Tensor flipped = x.flip({0});
  const auto all_reduce = [](int ranks, const Tensor& in, Reduction op) {
    return device_steps(ranks, {Kind::kAllReduce, {&in, 1}, {&in, 1}, op});
  };
  EXPECT_EQ(all_reduce(3, x, ReduceOp::kSum), "native 0");
  EXPECT_EQ(all_reduce(3, x, ReduceOp::kAvg), "native plan 0");
  EXPECT_EQ(all_reduce(3, x, premul_sum(0.5)), "plan native 128");
  EXPECT_EQ(all_reduce(2, x, ReduceOp::kMax), "transfer plan 128") << "NCCL drops NaNs";
  EXPECT_EQ(all_reduce(2, half, ReduceOp::kSum), "native 0") << "one addition rounds once";
  EXPECT_EQ(all_reduce(4, zeros({1 << 16}, DType::kBFloat16), ReduceOp::kSum),
            "transfer plan native 98304");
  EXPECT_EQ(all_reduce(3, half, ReduceOp::kSum), "transfer plan 128");
  EXPECT_EQ(device_steps(2, {Kind::kAllReduce, {&flipped, 1}, {&x, 1}}), "plan native 128");
  EXPECT_EQ(device_steps(2, {.kind = Kind::kReduceScatter, .inputs = {&x, 1}, .split_dim = 1}),
            "plan native 128");
  EXPECT_EQ(device_steps(2, {.kind = Kind::kAllToAll, .inputs = {&x, 1}}), "transfer plan 0");
  EXPECT_EQ(device_steps(2, {.kind = Kind::kAllToAll, .inputs = {&x, 1}, .split_dim = 1}),
            "plan transfer plan 64");
}

TEST(GroupDecisions, With256RanksOn32HostsOnlyTheLeadersSendMessages) {
  constexpr int kHosts = 32;
  constexpr int kRanks = 256;
  Site site{.name = "", .hosts = {}, .tuning = {}, .timeout = Seconds(500), .has_sums = true};
  for (int rank = 0; rank < kRanks; ++rank) site.hosts.push_back(rank / 8);
  Carried traffic;
  std::barrier all(kRanks);
  run_ranks(
      site,
      [&](const Group& g) {
        // How often each pair of leaders swaps bundles.
        const auto swaps = [&](const auto& call) {
          const int64_t before = traffic.network_messages;
          all.arrive_and_wait();
          call();
          all.arrive_and_wait();
          const int64_t messages = traffic.network_messages - before;
          all.arrive_and_wait();
          return static_cast<double>(messages) / (kHosts * (kHosts - 1));
        };
        const auto rank = static_cast<int32_t>(g.rank());
        const Tensor own = zeros({1}, DType::kInt32).fill_(rank);
        const Tensor row = iota({kRanks, kRanks}).select(0, rank);
        EXPECT_EQ(swaps([&] { g.barrier(); }), 1);
        EXPECT_EQ(swaps([&] { EXPECT_EQ(values_of(g.all_reduce(own))[0], 255 * 128); }), 1);
        EXPECT_EQ(
            swaps([&] { EXPECT_EQ(values_of(g.all_gather(own)), values_of(iota({kRanks}))); }), 1);
        EXPECT_EQ(
            swaps([&] { EXPECT_EQ(values_of(g.all_to_all(row, 0, 0))[9], 9 * kRanks + rank); }), 1);
        EXPECT_EQ(
            swaps([&] { EXPECT_EQ(values_of(g.all_reduce(iota({1 << 16})))[777], 777 * kRanks); }),
            1);
      },
      &traffic);
  EXPECT_EQ(traffic.native_sums, kRanks) << "each sums its piece with one rank of every host";
}

TEST(GroupDecisions, TheTagsOfGroupsThatAreGoneComeBackUnlessRetired) {
  const TagPair kept;
  const int64_t retired = [] {
    TagPair tags;
    tags.retire();
    return tags.first();
  }();
  for (int i = 0; i < 40000; ++i) {
    const int64_t first = TagPair().first();
    ASSERT_TRUE(first < 32767 && first != kept.first() && first != retired) << first;
  }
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
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, {0, 0, 1}, {0, 1, 1}}) {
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
