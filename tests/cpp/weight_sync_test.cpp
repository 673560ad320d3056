#include "restride/checkpoint/weight_sync.h"

#include <future>

#include "checkpoint/sync/receiving/chunks.h"
#include "ranks.h"
#include "support.h"

namespace restride::test {
namespace {

std::future<int64_t> receive_soon(const WeightReceiver& receiver) {
  return std::async(std::launch::async, [=] { return receiver.receive(Seconds(60)); });
}

TEST(WeightSync, TakesRowsOfAGroupIntoColumnsOfAnotherDtype) {
  const TempFolder folder;
  const Mesh pair({Device(), Device()});
  const DistTensor columns = distribute(zeros({7, 5}, DType::kFloat64), pair, {Shard{1}});
  const WeightReceiver receiver({{"w", columns}}, folder / "weights");
  std::future<int64_t> version = receive_soon(receiver);
  run_ranks({"one host", {0, 0, 0}}, [&](const Group& group) {
    const DistTensor rows = distribute(iota({7, 5}), Mesh(group), {Shard{0}});
    const Delivery delivery = WeightSender({{"w", rows}}, folder / "weights").send(Seconds(60));
    EXPECT_EQ(delivery.receivers, 1);
  });
  EXPECT_EQ(version.get(), 1);
  const Tensor whole = empty({7, 5}, DType::kInt32);
  copy(whole, columns.full());
  EXPECT_EQ(values_of(whole), values_of(iota({7, 5})));
}

TEST(WeightSync, AReceiverTakesItsRankOfALayoutFromEachSenderInTurn) {
  const TempFolder folder;
  const Tensor own = zeros({2, 3}, DType::kInt32);
  const WeightReceiver receiver({{"w", own}}, folder / "weights", {.layout = "fsdp=2", .rank = 1});
  for (const Tensor& sent : {iota({4, 3}), iota({3, 4}).transpose(0, 1)}) {
    const WeightSender sender({{"w", sent}}, folder / "weights");
    EXPECT_THROW(sender.send(Seconds(0)), TimeoutError);
    for (int64_t number = 1; number <= 20; ++number) {
      own.fill_(-1);
      std::future<int64_t> version = receive_soon(receiver);
      EXPECT_EQ(sender.send(Seconds(60)).version, number);
      EXPECT_EQ(version.get(), number);
      EXPECT_EQ(values_of(own), values_of(sent.slice(0, 2, 4)));
    }
  }
}

TEST(WeightSync, TheCodesAndScalesOfABoxAreCutAlikeAndPackedTogether) {
  using checkpoint::weight_sync::Read;
  using checkpoint::weight_sync::Task;
  const auto task_for = [](Read::Form form, DType dtype) {
    const Read read{0, {0, 0}, {384, 640}, {0, 1}, form};
    return Task{0, DType::kFloat32, read, empty(read.result_shape(), dtype)};
  };
  const Task codes = task_for(Read::Form::kCodes, DType::kFloat8E4M3FN);
  const Task scales = task_for(Read::Form::kScales, DType::kFloat32);
  const auto bundles = cut_into_bundles(std::array{&codes, &scales}, int64_t{3} * 128 * 128);
  ASSERT_EQ(bundles.size(), 6);
  for (size_t i = 0; i < bundles.size(); ++i) {
    const int64_t blocks = i % 2 == 0 ? 3 : 2;
    ASSERT_EQ(bundles[i].tasks.size(), 2);
    EXPECT_EQ(bundles[i].tasks[0].to.shape(), Dims({128, 128 * blocks}));
    EXPECT_EQ(bundles[i].tasks[1].to.shape(), Dims({1, blocks}));
  }
}

TEST(WeightSync, AnotherThreadEndsAWaitByClosing) {
  const TempFolder folder;
  const WeightReceiver receiver({{"w", iota({3})}}, folder / "weights");
  std::future<int64_t> version = receive_soon(receiver);
  receiver.close();
  EXPECT_TRUE(contains(message_of<ValueError>([&] { version.get(); }), "the receiver is closed"));
}

}  // namespace
}  // namespace restride::test
