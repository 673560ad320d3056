// Devices, streams, events and the allocator from C++, and from many threads at once.

#include <atomic>
#include <latch>
#include <thread>

#include "support.h"

namespace restride::test {
namespace {

using Tensors = std::span<const Tensor>;
using Values = std::vector<int32_t>;

TEST(Devices, GuardsRestoreAndThreadsAreApart) {
  EXPECT_EQ(device_count(DeviceType::kSim), 0);
  Simulation simulation({.devices = 3});
  {
    const DeviceGuard guard(sim_device(2));
    const DeviceGuard nothing(std::nullopt);
    EXPECT_EQ(empty({1}, DType::kBool, parse_device("sim")).device(), sim_device(2));
    std::thread([] { EXPECT_EQ(current_device(), 0); }).join();
    const Stream side(sim_device(1));
    {
      const StreamGuard on_side(side);
      EXPECT_EQ(current_stream(), side);
    }
    EXPECT_EQ(current_device(), 2);
    EXPECT_EQ(current_stream(sim_device(1)), default_stream(sim_device(1)));
  }
  EXPECT_EQ(current_device(), 0);
  EXPECT_TRUE(contains(message_of<IndexError>([] { set_device(sim_device(3)); }), "[0, 3)"));
  simulation.finish();
}

TEST(Streams, AFunctionHeldOnALatchStopsOnlyItsOwnStream) {
  Simulation simulation({.max_delay = 0.01});
  const Stream held;
  const Tensor x = zeros({2}, DType::kInt32, sim_device(0));
  held.wait_stream(current_stream());
  std::latch release(1);
  held.launch(
      [&](Tensors, Tensors writes) {
        release.wait();
        copy(writes[0], iota({2}));
      },
      {.writes = {x}});
  for (int i = 0; i < 5000; ++i)
    zeros({1}, DType::kInt32, sim_device(0));  // past the queue's limit
  current_stream().synchronize();
  for (int i = 0; i < 10; ++i) EXPECT_FALSE(held.query());
  release.count_down();
  held.synchronize();
  EXPECT_EQ(values_of(x), (Values{0, 1}));
  simulation.finish();
}

TEST(Streams, AFailureSurfacesOnceAtTheNextSynchronization) {
  Simulation simulation;
  const int line = __LINE__ + 1;
  current_stream().launch([](Tensors, Tensors) { throw std::runtime_error("boom"); });
  const std::string message = message_of<DeviceError>([] { synchronize(); });
  EXPECT_TRUE(contains(message, "runtime_test.cpp:" + std::to_string(line)));
  EXPECT_TRUE(contains(message, "boom"));
  synchronize();
  current_stream().launch([](Tensors, Tensors) { synchronize(); });
  EXPECT_TRUE(
      contains(message_of<DeviceError>([&] { simulation.finish(); }), "may not use a device"));
}

TEST(Simulation, WhatOutlivesItIsSafeToDestroyAndRefusedInTheNext) {
  std::optional<Simulation> first(std::in_place);
  const Tensor x = zeros({4}, DType::kInt32, sim_device(0));
  const Stream stream;
  x.record_stream(stream);
  const Event event = stream.record_event();
  first.reset();
  const Simulation second;
  EXPECT_TRUE(contains(message_of<DeviceError>([&] { x.clone(); }), "has ended"));
  EXPECT_TRUE(contains(message_of<DeviceError>([&] { stream.synchronize(); }), "has ended"));
  EXPECT_TRUE(contains(message_of<DeviceError>([&] { event.wait(); }), "has ended"));
}

TEST(Allocator, LiveBlocksNeverOverlapAndEverythingComesBack) {
  Simulation simulation({.total_memory = 96 * kMiB});
  const std::vector<Stream> streams = {current_stream(), Stream()};
  Random random(1);
  std::map<std::byte*, Tensor> live;
  int refused = 0;
  for (int i = 0; i < 3000; ++i) {
    if (!live.empty() && random.one_in(2)) {
      const auto victim = std::next(live.begin(), random.between(0, std::ssize(live) - 1));
      if (random.one_in(3)) victim->second.record_stream(random.pick(streams));
      live.erase(victim);
      continue;
    }
    const StreamGuard guard(random.pick(streams));
    const int64_t size =
        random.between(1, random.pick<int64_t>({600, 600, 100'000, 3 * kMiB, 12 * kMiB}));
    try {
      const Tensor x = empty({size}, DType::kUInt8, sim_device(0));
      auto* const data = static_cast<std::byte*>(x.data_ptr());
      const auto after = live.lower_bound(data);
      ASSERT_TRUE(after == live.end() || data + size <= after->first);
      ASSERT_TRUE(after == live.begin() ||
                  std::prev(after)->first + std::prev(after)->second.nbytes() <= data);
      live.emplace(data, x);
    } catch (const MemoryError&) {
      ++refused;
    }
  }
  live.clear();
  empty_cache();
  const std::map<std::string, int64_t> stats = memory_stats();
  EXPECT_EQ(stats.at("num_ooms"), refused);
  EXPECT_GT(stats.at("num_alloc_retries"), refused);
  for (const auto& [key, value] : stats) {
    if (key.ends_with("current")) {
      EXPECT_EQ(value, 0) << key;
    }
  }
  simulation.finish();
}

/// With a delay this short, the scheduler's own threads compete with the callers throughout.
TEST(Threads, ShareTheRuntime) {
  constexpr int kThreads = 4;
  Simulation simulation(
      {.devices = 3, .peer_access = PeerAccess::kLine, .seed = 5, .max_delay = 0});
  const Tensor shared = iota({6, 50}).to(sim_device(0));
  const Event busy;
  std::atomic<int> calls{0};
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int t = 0; t < kThreads; ++t) {
    threads.emplace_back([&, t] {
      for (int round = 0; round < 60; ++round) {
        // The last thread works on the default streams, which the others only read from.
        const auto stream_on = [&](int d) {
          return t + 1 < kThreads ? Stream(sim_device(d)) : default_stream(sim_device(d));
        };
        const StreamGuard two(stream_on(2));
        const StreamGuard one(stream_on(1));
        const StreamGuard zero(stream_on(0));
        const std::vector<Tensor> xs = {shared, shared.to(sim_device(1)), shared.to(sim_device(2))};
        const Tensor sum = all_reduce(xs, ReduceOp::kSum, {.num_links = 2})[0];
        sum.record_stream(default_stream());
        current_stream().launch([&](Tensors reads, Tensors) { calls += values_of(reads[0])[1]; },
                                {.reads = {sum}});
        const Tensor host = sum.to(Device(), /*non_blocking=*/true);
        busy.record();
        const Event done = current_stream().record_event();
        while (round % 2 == 0 && !done.query()) std::this_thread::yield();
        done.synchronize();
        EXPECT_EQ(values_of(host).back(), 3 * 299);
        if (round % 20 == t) empty_cache();
        EXPECT_GT(memory_allocated(), 0);
      }
    });
  }
  threads.clear();
  simulation.finish();
  EXPECT_EQ(calls, kThreads * 60 * 3);
}

TEST(Threads, OneMayEndTheSimulationWhileOthersUseIt) {
  for (int round = 0; round < 20; ++round) {
    Simulation simulation({.max_delay = 0});
    std::latch started(2);
    const auto work = [&] {
      const Tensor x = zeros({100}, DType::kInt32, sim_device(0));
      started.count_down();
      EXPECT_NE(message_of<DeviceError>([&] {
                  while (true) x.to(sim_device(1)).to(Device(), /*non_blocking=*/true);
                }),
                "nothing thrown");
    };
    const std::jthread first(work);
    const std::jthread second(work);
    started.wait();
    round % 2 == 0 ? simulation.finish() : simulation.abandon();
  }
}

}  // namespace
}  // namespace restride::test
