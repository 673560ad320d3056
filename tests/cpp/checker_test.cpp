#include "backends/sim/check/checker.h"

#include <bitset>
#include <set>

#include "support.h"

namespace restride::test {
namespace {

using Tensors = std::span<const Tensor>;

TEST(Checker, AReportNamesBothLinesBothStreamsAndTheWait) {
  Simulation simulation;
  const Tensor x = empty({4}, DType::kInt32, sim_device(0));
  const int line = __LINE__ + 1;
  fill(x, 1);
  const StreamGuard guard((Stream()));
  pad(x.slice(0, 0, 3), {1, 1});
  const auto at = [](int number) { return std::string(__FILE__) + ":" + std::to_string(number); };
  EXPECT_EQ(
      message_of<RaceError>([&] { simulation.finish(); }),
      "1 race\n\nread after write\n"
      "  first:  'fill' writes 16 bytes of sim:0 memory, on the default stream of sim:0, at " +
          at(line) + "\n  second: 'pad' reads 12 bytes of sim:0 memory, on stream 1 of sim:0, at " +
          at(line + 2) +
          "\n  fix:    between the two, make stream 1 of sim:0 wait for the default stream of "
          "sim:0 (wait_stream or wait_event)");
}

/// The reference keeps, for each operation, the set of all that come before it, and the elements
/// that it touches.
TEST(Checker, AgreesWithABruteForceOnRandomPrograms) {
  using Before = std::bitset<64>;
  struct Done {
    std::set<int64_t> elements;
    bool writes;
  };
  Random random(3);
  int racy_operations = 0;
  int operations = 0;
  for (int program = 0; program < 150; ++program) {
    Simulation simulation({.devices = 1, .seed = random.bits()});
    const std::vector<Stream> streams = {current_stream(), Stream(), Stream()};
    const Tensor x = empty({6, 8}, DType::kInt16, sim_device(0));
    std::vector<Before> before(streams.size());
    Before host;
    std::vector<std::pair<Event, Before>> events(2, {Event(), Before()});
    events[1].first = Event();
    std::vector<Done> done;
    for (int step = 0; step < 60; ++step) {
      const auto s = static_cast<size_t>(random.between(0, 2));
      auto& [event, recorded] = events[random.between(0, 1)];
      const int64_t action = random.between(0, 19);
      if (action < 4) {
        event.record(streams[s]);
        recorded = before[s];
      } else if (action < 9) {
        event.wait(streams[s]);
        before[s] |= recorded;
      } else if (action == 9) {
        event.synchronize();
        host |= recorded;
      } else {
        Tensor view = x;
        for (int d = 0; d < 2; ++d) {
          view = view.slice(d, random.between(0, 5), std::nullopt,
                            random.pick<int64_t>({2, 3, 5, -4}));
        }
        const std::vector<int64_t> offsets = offsets_of(view.layout());
        const Done now{{offsets.begin(), offsets.end()}, random.one_in(2)};
        bool is_racy = false;
        for (size_t i = 0; i < done.size(); ++i) {
          is_racy |=
              !(before[s] | host)[i] && (now.writes || done[i].writes) &&
              std::ranges::any_of(offsets, [&](int64_t e) { return done[i].elements.contains(e); });
        }
        const size_t reports = simulation.races().size();
        LaunchOptions options{.name = std::to_string(step)};
        (now.writes ? options.writes : options.reads).push_back(view);
        streams[s].launch([](Tensors, Tensors) {}, options);
        if (reports == 100) break;
        ASSERT_EQ(simulation.races().size() > reports, is_racy) << program << " " << step;
        before[s].set(done.size());
        done.push_back(now);
        racy_operations += is_racy ? 1 : 0;
        ++operations;
      }
    }
    simulation.abandon();
  }
  EXPECT_GT(racy_operations, operations / 5);
  EXPECT_LT(racy_operations, operations * 4 / 5);
}

TEST(Checker, AColumnIsComparedWithFewOthers) {
  constexpr int64_t kColumns = 5000;
  const auto column = [](int64_t index, int64_t rows) {
    return sim::Access{.address = (1 << 20) + 4 * index,
                       .layout = Layout({rows}, {kColumns}),
                       .dtype = DType::kFloat32,
                       .writes = true};
  };
  sim::AccessLog log;
  for (int64_t i = 0; i < kColumns; i += 2) log.add({column(i, 8), i, nullptr});
  for (int64_t i = 0; i < kColumns; ++i) {
    std::set<int64_t> visited;
    log.visit(column(i, 3), true,
              [&](const sim::Record& record) { return !visited.insert(record.tick).second; });
    ASSERT_LE(visited.size(), 2) << i;
    ASSERT_EQ(visited.contains(i), i % 2 == 0) << i;
  }
}

/// The best fit would be the other block, which nobody is using.
TEST(Checker, ABlockThatIsStillInUseIsReusedFirst) {
  Simulation simulation;
  std::vector<Tensor> blocks;
  for (const int64_t size : {512, 512, 1024, 512})
    blocks.push_back(zeros({size}, DType::kUInt8, sim_device(0)));
  const Stream side;
  side.wait_stream(current_stream());
  side.launch([](Tensors, Tensors) {}, {.reads = {blocks[2]}});
  blocks = {blocks[1], blocks[3]};
  zeros({512}, DType::kUInt8, sim_device(0));
  EXPECT_NE(message_of<RaceError>([&] { simulation.finish(); }).find("memory reused"),
            std::string::npos);
}

TEST(Checker, ItsHistoryIsBoundedAndABusyStreamSparesAQuietOnes) {
  sim::Checker checker;
  for (const char* name : {"busy", "quiet"}) checker.add_stream({name});
  const auto operation = std::make_shared<const sim::Operation>();
  const auto write_at = [&](int stream, int64_t address) {
    checker.launch(stream, operation, {{.address = address, .writes = true, .lease_id = 1}});
  };
  write_at(1, 0);
  for (int i = 0; i < 1000; ++i) write_at(0, 1);
  EXPECT_EQ(checker.num_records(), 2);
  for (int i = 0; i < 100'000; ++i) write_at(0, 1 + i);
  EXPECT_LE(checker.num_records(), sim::Checker::kMaxRecords);
  EXPECT_TRUE(checker.reports().all().empty());
  write_at(0, 0);
  EXPECT_EQ(checker.reports().all().size(), 1);
  sim::UploadWatch::Storages borrowed;
  checker.host_wait(checker.clock_of(0), borrowed);
  EXPECT_EQ(checker.num_records(), 1);
}

}  // namespace
}  // namespace restride::test
