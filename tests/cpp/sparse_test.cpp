// Every backend's tasks against this CPU's, which the Python tests hold to FBGEMM's results.

#include "gpu_support.h"
#include "sparse/lookup.h"
#include "sparse_calls.h"
#include "strict_backend.h"

namespace restride::test {
namespace {

struct TaskBackend {
  std::string name;
  /// Without these, a GPU.
  std::optional<cpu::Options> options{};
  bool is_emulated = false;
};

std::vector<TaskBackend> task_backends() {
  std::vector<TaskBackend> all = {{"cuda_gpu"}, {"xpu_gpu"}, {"emulated_gpu", {}, true}};
  for (const cpu::Kernels& kernels : cpu::supported_kernels()) {
    all.push_back(
        {"cpu_" + kernels.name,
         cpu::Options{.kernels = &kernels, .non_temporal_bytes = 4096, .grain_bytes = 1024}});
  }
  return all;
}

std::string bytes_of(const Tensor& anywhere) {
  const Tensor host = anywhere.to(Device());
  return to_string(host.shape()) +
         std::string(static_cast<const char*>(host.data_ptr()), host.nbytes());
}

class SparseTest : public testing::TestWithParam<TaskBackend> {
 protected:
  void SetUp() override {
    set_num_threads(3);
    const TaskBackend& backend = GetParam();
    if (backend.is_emulated) driver_.emplace(1);
    try {
      if (backend.options) {
        devices_.emplace(std::make_unique<StrictBackend>(*backend.options));
      } else if (backend.name.starts_with("xpu")) {
        devices_.emplace(real_xpu());
      } else {
        devices_.emplace(backend.is_emulated ? emulated_cuda() : real_cuda());
      }
    } catch (const DeviceError& error) {
      GTEST_SKIP() << error.what();
    }
    options_ = {{devices_->runtime->type(), 0}, /*guards=*/backend.options || backend.is_emulated};
  }

  /// Calls `visit(kind, seed)`, with items of all sizes.
  template <class Visit>
  void for_each_call(const Visit& visit) {
    for (int kind = 0; kind < SparseCalls::kNumKinds && !HasFailure(); ++kind) {
      const int seeds =
          (GetParam().is_emulated ? 24 : 60) * (kind + 1 == SparseCalls::kNumKinds ? 4 : 1);
      for (int seed = 0; seed < seeds && !HasFailure(); ++seed) {
        SCOPED_TRACE(testing::Message() << "kind " << kind << ", seed " << seed);
        devices_->runtime->executor().item_bytes = 64 << (seed % 4 * 3);
        visit(kind, 1000 * kind + seed);
      }
    }
  }

  std::optional<FakeDriver> driver_;
  std::optional<GpuDevices> devices_;
  SparseCalls::Options options_;
};

TEST_P(SparseTest, GivesTheSameBits) {
  testing::internal::CaptureStderr();
  for_each_call([&](int kind, uint64_t seed) {
    SparseCalls on_host(seed, {});
    SparseCalls on_device(seed, options_);
    const std::vector<Tensor> expected = on_host.run(kind);
    const std::vector<Tensor> actual = on_device.run(kind);
    synchronize(options_.device);
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(bytes_of(actual[i]) == bytes_of(expected[i])) << "result " << i;
    }
  });
  EXPECT_TRUE(contains(testing::internal::GetCapturedStderr(), "bounds_check_indices repaired"));
}

TEST_P(SparseTest, BadDataStaysInBoundsAndFailsAsOnTheHost) {
  testing::internal::CaptureStderr();
  options_.damages = true;
  int refusals = 0;
  for_each_call([&](int kind, uint64_t seed) {
    SparseCalls on_device(seed, options_);
    const auto fails = [](const auto& work) {
      return message_of<std::exception>(work) != "nothing thrown";
    };
    bool has_failed = fails([&] { on_device.run(kind); });
    has_failed = fails([&] { synchronize(options_.device); }) || has_failed;
    const bool should_fail =
        fails([&] { SparseCalls(seed, {Device(), options_.guards, true}).run(kind); });
    refusals += should_fail ? 1 : 0;
    EXPECT_TRUE(GetParam().options || has_failed == should_fail);
  });
  testing::internal::GetCapturedStderr();
  EXPECT_GT(refusals, 60);
}

INSTANTIATE_TEST_SUITE_P(All, SparseTest, testing::ValuesIn(task_backends()),
                         [](const auto& test_info) { return test_info.param.name; });

TEST(Sparse, AbsentWeightsStayAbsent) {
  const Tensor swap = iota({2}).flip({0});
  const Tensor lengths = iota({3, 1}).slice(0, 1, 3);
  const sparse::Permuted once = sparse::permute_2D_sparse_data(swap, lengths, iota({3}));
  const sparse::Permuted twice =
      sparse::permute_2D_sparse_data(swap, once.lengths, once.values, {once.weights});
  EXPECT_FALSE(once.weights || twice.weights);
  EXPECT_EQ(values_of(once.values), (std::vector{1, 2, 0}));
  EXPECT_EQ(values_of(twice.values), (std::vector{0, 1, 2}));
}

TEST(Sparse, ShardedTablesWorkOnGpusWithAndWithoutPeers) {
  const Tensor rows = iota({7, 16}).to(DType::kFloat32);
  const Tensor ids = iota({6}).flip({0});
  const Tensor lengths = iota({4});
  for (const bool has_peers : {true, false}) {
    FakeDriver driver(2);
    driver.has_peers = has_peers;
    const GpuDevices devices(emulated_cuda());
    using enum sparse::TableSharding;
    for (const auto sharding : {kTableWise, kRowWise, kColumnWise}) {
      const std::vector<sparse::Table> tables = {{.name = "t",
                                                  .weights = rows,
                                                  .features = {"a", "b"},
                                                  .pooling = sparse::PoolingMode::kMean,
                                                  .sharding = sharding}};
      const Mesh gpus({cuda_device(0), cuda_device(1)});
      const Mesh host(std::vector{Device()});
      EXPECT_EQ(
          bytes_of(sparse::EmbeddingBagCollection(tables, gpus)(ids, lengths, {}, cuda_device(1))),
          bytes_of(sparse::EmbeddingBagCollection(tables, host)(ids, lengths)));
      EXPECT_EQ(bytes_of(sparse::EmbeddingCollection(tables, gpus)(ids.to(cuda_device(1)),
                                                                   lengths.to(cuda_device(1)))),
                bytes_of(sparse::EmbeddingCollection(tables, host)(ids, lengths)));
    }
  }
}

TEST(Sparse, AGpusLookupComesInFullWavesOfWarps) {
  const FakeDriver driver(1);
  const GpuDevices devices(emulated_cuda());
  const auto warps = [&](int64_t samples, int64_t ids_each) {
    return 32 * sparse::grid_of_bags(*devices.runtime, samples, 32, 128, ids_each, 16).count;
  };
  EXPECT_EQ(warps(8, 20), 64);
  EXPECT_EQ(warps(512, 20), 4096);
  EXPECT_EQ(warps(2048, 20), 4096);
  EXPECT_EQ(warps(5120, 20), 8192);
  EXPECT_EQ(warps(2048, 500), 16384);
}

TEST(Sparse, AGpuIsNotWaitedForAndTellsOfBadDataLater) {
  FakeDriver driver(1);
  const GpuDevices devices(emulated_cuda());
  const Tensor counts = iota({3}).to(cuda_device(0));
  const auto permute = [&](int64_t sum) {
    sparse::permute_1D_sparse_data(counts, counts, counts, {.permuted_lengths_sum = sum});
  };
  permute(3);
  synchronize(cuda_device(0));
  driver.host_waits = driver.launches = 0;
  permute(2);
  EXPECT_EQ(driver.host_waits, 0);
  EXPECT_EQ(driver.launches, 3);
  EXPECT_TRUE(
      contains(message_of<DeviceError>([] { synchronize(cuda_device(0)); }),
               "an earlier permute_1D_sparse_data failed on cuda:0: permuted_lengths_sum is 2"));
  synchronize(cuda_device(0));
}

}  // namespace
}  // namespace restride::test
