// One correct program, run with each of the runtime's waits and retentions left out in turn.

#include "runtime/exec/safeguard.h"

#include "gpu_support.h"
#include "ranks.h"
#include "runtime/interop/framework.h"
#include "support.h"

namespace restride::runtime {
namespace {

std::atomic<Safeguard> omitted_safeguard{Safeguard::kNone};

}  // namespace

bool upholds(Safeguard safeguard) { return omitted_safeguard != safeguard; }

}  // namespace restride::runtime

namespace restride::test {
namespace {

using Values = std::vector<int32_t>;

void expect(const Tensor& x, const Values& values) {
  if (values_of(x) != values) throw Error("wrong values");
}

/// The device is still writing it.
Tensor pending(int32_t value, int device) {
  return empty({2}, DType::kInt32, sim_device(device)).fill_(value);
}

void use_peers() {
  const Tensor x = pending(1, 0);
  const Tensor y = x.to(sim_device(1));
  x.fill_(2);
  expect(y, {1, 1});
  // Without peer access, as 0 and 2 are on a line.
  expect(x.to(sim_device(2)), {2, 2});
}

void use_links() {
  pending(9, 0);  // leaves a block that is still busy for the result
  const Tensor x = pending(3, 0);
  pending(9, 0);
  expect(all_reduce({x, pending(4, 1)}, ReduceOp::kSum, {.num_links = 2})[0], {7, 7});
}

void use_the_host() {
  const Tensor x = empty({2}, DType::kInt32, sim_device(0));
  const Tensor pageable = iota({2});
  copy(x, pageable, /*non_blocking=*/true);
  pageable.fill_(5);
  expect(x, {0, 1});
  copy(x, empty({2}, DType::kInt32, {}, /*pinned=*/true).fill_(6), /*non_blocking=*/true);
  expect(x, {6, 6});
}

void overlap() {
  const Tensor x = iota({400, 400}).to(sim_device(0));
  copy(x, x.transpose(0, 1));
  expect(x, values_of(iota({400, 400}).transpose(0, 1)));
}

void resize_on_a_side_stream() {
  Tensor x = pending(7, 0);
  const Stream side;
  side.wait_stream(current_stream());
  {
    const StreamGuard guard(side);
    x.resize_({1000});
  }
  const Tensor next = pending(8, 0);
  side.synchronize();
  expect(x.slice(0, 0, 2), {7, 7});
}

void release_memory() {
  pending(1, 0).to(sim_device(1));
  empty_cache();
}

/// Stands for PyTorch.
class SideFramework final : public Framework {
 public:
  uintptr_t current_stream(Device /*device*/) const override { return stream.native_handle(); }
  Tensor empty(const Dims& shape, DType dtype, Device device) const override {
    const StreamGuard guard(stream);
    Tensor result = restride::empty(shape, dtype, device);
    result.storage()->framework = this;
    return result;
  }

  Stream stream{sim_device(0)};
};

void mix_with_a_framework() {
  const SideFramework framework;
  const Tensor theirs = framework.empty({2}, DType::kInt32, sim_device(0)).fill_(1);
  const Tensor ours = pending(2, 0);
  const Tensor joined = cat({theirs, ours});
  ours.fill_(3);
  if (joined.storage()->framework != &framework) throw Error("wrong allocator");
  expect(take_over(joined), {1, 1, 2, 2});
}

void look_up_into_a_peer() {
  const sparse::EmbeddingBagCollection tables(
      {{.name = "t", .weights = iota({2, 1}).to(DType::kFloat32)}},
      Mesh(std::vector{sim_device(1)}));
  const Tensor one = pending(1, 1).slice(0, 0, 1);
  pending(9, 0);  // leaves a block that is still busy for the result
  expect(tables(one, one, {}, sim_device(0)).to(DType::kInt32), {1});
}

void reduce_asynchronously() {
  std::array<Values, 2> sums;
  run_ranks({"", {0, 0}}, [&](const Group& g) {
    const int device = static_cast<int>(g.rank());
    const Work work = g.async().all_reduce(pending(device + 1, device));
    const Tensor next = pending(9, device);
    sums[device] = values_of(work.wait());
    // Nothing waits for this one, and its tensors are gone.
    g.async().all_reduce(pending(5, device));
    const std::array later = {pending(9, device), pending(9, device), pending(9, device)};
  });
  if (sums != std::array{Values{3, 3}, Values{3, 3}}) throw Error("wrong values");
}

void download() {
  const Tensor pageable = iota({2});
  copy(pageable, empty({2}, DType::kInt32, cuda_device(0)).fill_(7), /*non_blocking=*/true);
  expect(pageable, {7, 7});
}

void upload() {
  const Tensor pageable = iota({2});
  current_stream(cuda_device(0))
      .launch([](auto, auto writes) { writes[0].fill_(7); }, {.writes = {pageable}});
  expect(pageable.to(cuda_device(0)), {7, 7});
}

void replay_a_graph() {
  const Stream stream(cuda_device(0));
  const StreamGuard guard(stream);
  const Tensor result = empty({2}, DType::kInt32, cuda_device(0));
  FakeDriver::Graph graph;
  {
    const Tensor x = iota({2}).to(cuda_device(0));
    FakeDriver::stream(stream.native_handle()).graph = &graph;
    copy(result, x);
    FakeDriver::stream(stream.native_handle()).graph = nullptr;
  }
  const Tensor next = empty({2}, DType::kInt32, cuda_device(0)).fill_(7);
  stream.synchronize();
  graph.replay();
  expect(result, {0, 1});
}

/// What went wrong, or nothing.
std::string run_without(Safeguard safeguard, uint64_t seed) {
  omitted_safeguard = safeguard;
  std::string failures;
  std::vector parts = {
      use_peers,      use_links,           use_the_host, overlap, resize_on_a_side_stream,
      release_memory, mix_with_a_framework};
  // A lookup is sent pointers, so it would crash without the safeguards of copies.
  if (safeguard >= Safeguard::kWaitForTaskPeers) parts.push_back(look_up_into_a_peer);
  if (safeguard >= Safeguard::kWaitForCaller) parts.push_back(reduce_asynchronously);
  for (const auto part : parts) {
    Simulation simulation(
        {.devices = 3, .peer_access = PeerAccess::kLine, .seed = seed, .max_delay = 1000});
    for (const std::string& message :
         {message_of<Error>(part), message_of<Error>([&] { simulation.finish(); })}) {
      if (message != "nothing thrown") failures += message + "\n";
    }
  }
  // These concern discrete devices, on which no checker would catch a use after free.
  if (safeguard >= Safeguard::kWaitForDownloads) {
    const FakeDriver driver(1);
    const GpuDevices devices(emulated_cuda());
    for (const auto part : {download, upload, replay_a_graph}) {
      const std::string message = message_of<Error>(part);
      if (message != "nothing thrown") failures += message + "\n";
      synchronize(cuda_device(0));
    }
  }
  omitted_safeguard = Safeguard::kNone;
  return failures;
}

TEST(Safeguards, WithAllOfThemNothingFails) {
  for (uint64_t seed = 0; seed < 5; ++seed) EXPECT_EQ(run_without(Safeguard::kNone, seed), "");
}

TEST(Safeguards, WithoutAnyOneSomethingFails) {
  const std::array<std::string, static_cast<size_t>(Safeguard::kNone)> symptoms = {
      "read after write",                 // kWaitForInputs
      "memory reused while in use",       // kWaitForOutputs
      "read after write",                 // kWaitForHops
      "write after read",                 // kJoinInputs
      "read after write",                 // kJoinOutputs
      "wrong values",                     // kBlockHost
      "host access with work in flight",  // kStagePageable
      "wrong values",                     // kStageOverlap
      "freed before it ran",              // kRetain
      "memory reused while in use",       // kRecordResized
      "memory reused while in use",       // kHoldRecorded
      "'empty_cache' writes",             // kSyncBeforeRelease
      "read after write",                 // kWaitForOwnStream
      "write after read",                 // kJoinOwnStream
      "wrong values",                     // kWaitForDownloads
      "wrong values",                     // kWaitBeforePacking
      "wrong values",                     // kHoldForGraph
      "memory reused while in use",       // kWaitForTaskPeers
      "read after write",                 // kJoinTaskPeers
      "read after write",                 // kWaitForCaller
      "read after write",                 // kJoinAsyncWork
      "memory reused while in use",       // kHoldUntilJoined
      "memory reused while in use",       // kHoldUnjoined
  };
  for (size_t i = 0; i < symptoms.size(); ++i) {
    ASSERT_FALSE(symptoms[i].empty());
    for (uint64_t seed = 0; seed < 3; ++seed) {
      EXPECT_TRUE(contains(run_without(static_cast<Safeguard>(i), seed), symptoms[i]))
          << "safeguard " << i;
    }
  }
}

}  // namespace
}  // namespace restride::test
