// The CUDA backend's dealings with its driver, on one that needs no GPU.

#include "backends/cuda/compiling/disk_cache.h"
#include "backends/cuda/gpu.h"
#include "core/system/shared_library.h"
#include "gpu_support.h"
#include "ops/trace.h"
#include "runtime/exec/executor.h"
#include "support.h"

namespace restride::test {
namespace {

class Cuda : public testing::Test {
 protected:
  void start(const cuda::BackendOptions& options = emulated_cuda()) { devices_.emplace(options); }
  void TearDown() override { driver_.finish_all(); }

  static std::vector<Tensor> columns_of(const Tensor& x) {
    std::vector<Tensor> columns;
    for (int64_t i = x.shape()[1] - 1; i >= 0; --i) columns.push_back(x.slice(1, i, i + 1));
    return columns;
  }

  FakeDriver driver_{2};
  std::optional<GpuDevices> devices_;
};

TEST_F(Cuda, SaysWhatIsTooOldOrMissing) {
  driver_.version = 11080;
  EXPECT_TRUE(
      contains(message_of<DeviceError>([&] { start(); }), "for CUDA 11.8; restride needs 12.1"));
  driver_.version = 12010;
  driver_.capability = 75;
  cuda::BackendOptions options = emulated_cuda();
  options.load_compiler = []() -> std::unique_ptr<cuda::Compiler> {
    throw DeviceError("NVRTC is missing");
  };
  start(options);
  EXPECT_TRUE(contains(config().at("cuda"), "7.5; 8.0 is needed), driver 12.1, NVRTC is missing"));
  EXPECT_TRUE(contains(message_of<DeviceError>([] { empty({1}, DType::kInt8, cuda_device(1)); }),
                       "cuda:1 (F) has compute capability 7.5"));
}

TEST_F(Cuda, StartsOnlyTheGpuThatItUsesAndRestoresTheContext) {
  start();
  EXPECT_EQ(device_count(), 2);
  EXPECT_EQ(values_of(pad(iota({2}).to(cuda_device(1)), {1, 0})), (std::vector{0, 0, 1}));
  EXPECT_FALSE(driver_.contexts[0].is_retained);
  EXPECT_EQ(driver_.current, nullptr);
}

TEST_F(Cuda, TheCurrentDeviceIsTheThreadsOwnInEveryLibrary) {
  start();
  {
    const DeviceGuard guard(cuda_device(1));
    EXPECT_EQ(driver_.current, &driver_.contexts[1]);
  }
  EXPECT_EQ(driver_.current, nullptr);
  EXPECT_FALSE(driver_.contexts[0].is_retained);
  EXPECT_EQ(current_device(), 0);

  driver_.current = &driver_.contexts[1];  // as torch.cuda.set_device(1) leaves it
  EXPECT_EQ(empty({1}, DType::kInt8, parse_device("cuda")).device(), cuda_device(1));
  synchronize();
  EXPECT_FALSE(driver_.contexts[0].is_retained);
  {
    const StreamGuard guard{Stream(cuda_device(0))};
    EXPECT_EQ(driver_.current, &driver_.contexts[0]);
  }
  EXPECT_EQ(driver_.current, &driver_.contexts[1]);
}

TEST_F(Cuda, MemoryThatPeerAccessDoesNotCoverIsStaged) {
  start();
  const Tensor host = iota({4, 6});
  for (const bool is_pool : {false, true}) {
    for (const bool is_open : {true, false}) {
      const Tensor block = host.to(cuda_device(0));
      const Tensor theirs =
          Tensor::wrap(block.data_ptr(), {4, 6}, host.dtype(), {.device = cuda_device(0)});
      const std::span bytes(static_cast<std::byte*>(block.data_ptr()), block.nbytes());
      driver_.mappings = {{bytes, is_pool, is_open ? std::vector{0, 1} : std::vector{0}}};
      const int before = driver_.launches + driver_.copies;
      const Tensor moved = theirs.transpose(0, 1).to(cuda_device(1));
      EXPECT_EQ(driver_.launches + driver_.copies - before, is_open ? 1 : 2);
      EXPECT_EQ(values_of(moved), values_of(contiguous(host.transpose(0, 1))));
      const std::vector<Tensor> pair = {theirs, theirs.to(cuda_device(1))};
      EXPECT_EQ(values_of(all_reduce(pair)[1]), values_of(add(host, host)));
      // Taken for restride's own, it is read directly whatever the driver would say.
      theirs.storage()->kind = Storage::Kind::kPlain;
      EXPECT_EQ(values_of(theirs.to(cuda_device(1))) == values_of(host), is_open);
      driver_.mappings.clear();
    }
  }
}

/// One GPU has no peer, so this asks about itself, and about one that does not exist.
TEST(RealDriver, SaysWhoReachesEachKindOfMemory) {
  std::optional<cuda::Driver> driver;
  try {
    driver = cuda::load_driver();
    driver->check(driver->init(0), "start");
  } catch (const DeviceError& error) {
    GTEST_SKIP() << error.what();
  }
  cuda::Gpu gpu(*driver, 0);
  const cuda::OnGpu on(gpu);
  const auto call = [library = SharedLibrary("libcuda.so.1")]<class... Args>(const char* name,
                                                                             Args... args) {
    cuda::Status (*function)(Args...) = nullptr;
    library.find(function, name);
    ASSERT_EQ(function(args...), cuda::kSuccess) << name;
  };
  constexpr size_t kBytes = 2 * kMiB;
  constexpr int kAbsent = 63;
  std::byte* plain = nullptr;
  std::byte* pooled = nullptr;
  std::byte* mapped = nullptr;
  call("cuMemAlloc_v2", &plain, kBytes);
  call("cuMemAllocAsync", &pooled, kBytes, cuda::Handle());
  const std::array<unsigned, 8> on_gpu_0 = {1, 0, 1, 0};  // a CUmemAllocationProp
  uint64_t memory = 0;
  call("cuMemCreate", &memory, kBytes, on_gpu_0.data(), uint64_t{0});
  call("cuMemAddressReserve", &mapped, kBytes, size_t{0}, uint64_t{0}, uint64_t{0});
  call("cuMemMap", mapped, kBytes, size_t{0}, memory, uint64_t{0});
  EXPECT_FALSE(gpu.is_open_to(0, mapped, kBytes));
  const std::array<unsigned, 3> for_gpu_0 = {1, 0, cuda::kReadWriteAccess};  // a CUmemAccessDesc
  call("cuMemSetAccess", mapped, kBytes, for_gpu_0.data(), size_t{1});
  for (const std::byte* data : {plain, pooled, mapped}) {
    EXPECT_TRUE(gpu.is_open_to(0, data, kBytes));
    EXPECT_EQ(gpu.is_open_to(kAbsent, data, kBytes), data == plain);
  }
}

TEST_F(Cuda, ATableOfAnySizeIsOneLaunchAndNoWait) {
  start();
  for (const int64_t count : {2, 64, 1000}) {
    const Tensor host = iota({3, count});
    const Tensor x = host.to(cuda_device(0));
    const int launches = driver_.launches;
    const int waits = driver_.host_waits;
    const Tensor joined = cat(columns_of(x), 0);
    EXPECT_EQ(driver_.launches, launches + 1);
    EXPECT_EQ(driver_.host_waits, waits);
    EXPECT_EQ(values_of(joined), values_of(cat(columns_of(host), 0)));
  }
}

TEST_F(Cuda, ALargeTableIsUploadedOnceAndOutlivesItsLaunches) {
  start();
  const Tensor host = iota({3, 1000});
  const std::vector<Tensor> columns = columns_of(host.to(cuda_device(0)));
  std::vector<Tensor> results;
  results.reserve(20);
  // More sets of addresses than a program keeps, and none has run yet.
  for (int i = 0; i < 20; ++i) results.push_back(cat(columns, 0));
  for (const Tensor& result : results)
    EXPECT_EQ(values_of(result), values_of(cat(columns_of(host), 0)));
  const int copies = driver_.copies;
  cat(columns, 0, {&results.back()});
  EXPECT_EQ(driver_.copies, copies);
}

TEST_F(Cuda, NewShapesAndNumbersNeedNoCompiler) {
  start();
  const auto use = [](int64_t n) {
    const Tensor x = iota({n, 40 * n + 1}).to(cuda_device(0));
    contiguous(x.transpose(0, 1));
    pad(x.slice(1, 0, {}, 2), {1, 2}, {.value = n});
    contiguous(x.slice(1, 1, -2));
    mul(x.view({-1}).slice(0, 0, 16 * n), n);
    synchronize();
  };
  use(4);
  use(17);
  const int compilations = HostCompiler::compilations;
  for (const int64_t n : {2, 5, 8, 33, 64, 100}) use(n);
  EXPECT_EQ(HostCompiler::compilations, compilations);
}

TEST_F(Cuda, AKernelThatWasLoadedAheadIsNotCompiledAgain) {
  start();
  const std::vector<Tensor> inputs = {iota({4, 64}).to(cuda_device(0))};
  const ops::Trace trace = ops::make_trace({"test", inputs}, [](const std::vector<Traced>& in) {
    return std::vector<Argument>{in[0] - amax(in[0], {1}, /*keepdim=*/true)};
  });
  const int before = HostCompiler::compilations;
  runtime::load_kernel(cuda_device(0), trace.passes[0].plan, trace.passes[0].tensors.size());
  EXPECT_EQ(HostCompiler::compilations, before + 1);
  ops::run_trace(trace, {"test", inputs});
  synchronize();
  EXPECT_EQ(HostCompiler::compilations, before + 1);
}

TEST_F(Cuda, KernelsComeFromTheDiskUnlessTheEntryIsDamaged) {
  const TempFolder folder;
  const auto compilations_of_a_process = [&] {
    const int before = HostCompiler::compilations;
    cuda::BackendOptions options = emulated_cuda();
    options.cache_folder = folder / "kernels";
    const GpuDevices devices(options);
    EXPECT_EQ(values_of(zeros({1}, DType::kInt32, cuda_device(0))), std::vector{0});
    return HostCompiler::compilations - before;
  };
  EXPECT_EQ(compilations_of_a_process(), 1);
  EXPECT_EQ(compilations_of_a_process(), 0);
  const std::filesystem::path entry = *std::filesystem::directory_iterator(folder / "kernels");
  const uintmax_t size = file_size(entry);
  for (const uintmax_t damaged : {uintmax_t{0}, size / 2, size - 1, size + 1}) {
    resize_file(entry, damaged);
    EXPECT_EQ(compilations_of_a_process(), 1);
    EXPECT_EQ(file_size(entry), size);
  }
  driver_.capability = 100;
  EXPECT_EQ(compilations_of_a_process(), 1);
}

TEST(DiskCache, AFolderThatCannotBeWrittenIsNoError) {
  const TempFolder folder;
  folder.write("file", "");
  const cuda::DiskCache cache(folder / "file/kernels");
  cache.store("key", "value");
  EXPECT_EQ(cache.find("key"), std::nullopt);
}

TEST_F(Cuda, FailuresNameTheOpAndPass) {
  start();
  const Tensor x = iota({2}).to(cuda_device(0));
  driver_.launch_status = 701;
  EXPECT_EQ(message_of<DeviceError>([&] { pad(x, {1, 1}); }),
            "pad: cannot launch a kernel: a fake failure (FAKE_ERROR)");
  EXPECT_TRUE(contains(message_of<MemoryError>([&] { pad(x, {0, int64_t{1} << 40}); }),
                       "pad: out of memory on cuda:0"));
  current_stream().launch([](auto, auto) { throw std::runtime_error("boom"); }, {.name = "mine"});
  EXPECT_EQ(message_of<DeviceError>([] { synchronize(); }), "synchronize: 'mine' failed: boom");
  EXPECT_EQ(values_of(pad(x, {1, 0}, {.value = 5})), (std::vector{5, 0, 1}));
}

TEST_F(Cuda, AFunctionGetsCopiesAndItsWritesGoBack) {
  start();
  const Tensor x = iota({2, 2}).to(cuda_device(0));
  const Tensor y = zeros({2, 4}, DType::kInt32, cuda_device(0));
  current_stream().launch([](auto reads, auto writes) { copy(writes[0], reads[0]); },
                          {.reads = {x.transpose(0, 1)}, .writes = {y.slice(1, 0, {}, 2)}});
  EXPECT_EQ(values_of(y), (std::vector{0, 0, 2, 0, 1, 0, 3, 0}));
}

TEST_F(Cuda, AFunctionsCopiesShareMemoryAsItsTensorsDo) {
  start();
  const Tensor x = iota({6}).to(cuda_device(0));
  current_stream().launch(
      [](auto reads, auto writes) {
        fill(writes[0], 7);
        copy(writes[1].slice(0, 2, 3), reads[0]);
      },
      {.reads = {x.slice(0, 1, 2)}, .writes = {x.slice(0, 1, 4).flip({0}), x.slice(0, 2, 5)}});
  EXPECT_EQ(values_of(x), (std::vector{0, 7, 7, 7, 7, 5}));
}

TEST_F(Cuda, PageableMemoryCrossesInChunksThroughLittlePinnedMemory) {
  start();
  devices_->runtime->executor().chunk_bytes = 64 * kKiB;
  const Tensor host = iota({600, 700});
  for (const Tensor& view : {host, host.transpose(0, 1), host.slice(1, 1, -1, 3).flip({0})}) {
    const int transfers = driver_.copies + driver_.launches;
    const Tensor x = view.to(cuda_device(0));
    EXPECT_GE(driver_.copies + driver_.launches - transfers, view.nbytes() / (64 * kKiB));
    const Tensor back = zeros(view.shape(), DType::kInt32).flip({1});
    copy(back, x, /*non_blocking=*/true);
    EXPECT_EQ(values_of(back), values_of(view));
  }
  EXPECT_LE(driver_.pinned_blocks.size(), 4);

  const int waits = driver_.host_waits;
  const Tensor x = host.to(cuda_device(1), /*non_blocking=*/true);
  EXPECT_EQ(driver_.host_waits, waits);
  host.fill_(0);
  EXPECT_EQ(values_of(x), values_of(iota({600, 700})));
  const Tensor row = iota({700}).expand({600, 700});
  EXPECT_EQ(values_of(row.to(cuda_device(0))), values_of(row));
}

TEST_F(Cuda, CopyEnginesTakePinnedRowsAndKernelsTheRest) {
  start();
  const Tensor host = empty({50, 100}, DType::kInt32, {}, /*pinned=*/true).copy_(iota({50, 100}));
  EXPECT_TRUE(Tensor::wrap(host.data_ptr(), {5}, DType::kInt32).is_pinned());
  for (const auto& [view, launches] :
       {std::pair(host, 0), {host.slice(1, 3, 90), 0}, {host.transpose(0, 1), 1}}) {
    driver_.launches = driver_.copies = 0;
    const Tensor x = view.to(cuda_device(0), /*non_blocking=*/true);
    EXPECT_EQ(driver_.launches, launches);
    EXPECT_EQ(driver_.copies, 1 - launches);
    EXPECT_EQ(values_of(x), values_of(view));
  }
}

TEST_F(Cuda, TheHostPacksScatteredPinnedElementsUnlessItMayNotWait) {
  start();
  const Tensor host = empty({400, 400}, DType::kInt32, {}, /*pinned=*/true).copy_(iota({400, 400}));
  const Tensor view = host.slice(1, 0, {}, 2);
  for (const bool non_blocking : {false, true}) {
    driver_.launches = 0;
    const Tensor x = view.to(cuda_device(0), non_blocking);
    EXPECT_EQ(driver_.launches, non_blocking ? 1 : 0);
    EXPECT_EQ(values_of(x), values_of(view));
  }
}

TEST_F(Cuda, PeersAreReadDirectlyWhereHardwareAndSettingsAllow) {
  struct Case {
    bool has_peers;
    PeerAccess access;
    int target;
    bool is_direct;
  };
  for (const Case c :
       {Case{true, PeerAccess::kAll, 1, true}, Case{false, PeerAccess::kAll, 1, false},
        Case{false, PeerAccess::kAll, 2, true}, Case{true, PeerAccess::kNone, 2, false},
        Case{true, PeerAccess::kRing, 3, true}, Case{true, PeerAccess::kLine, 3, false}}) {
    driver_.has_peers = c.has_peers;
    cuda::BackendOptions options = emulated_cuda();
    options.devices = 4;
    options.peer_access = c.access;
    const GpuDevices devices(options);
    const Tensor x = iota({4}).to(cuda_device(0));
    driver_.launches = driver_.copies = 0;
    const Tensor y = x.to(cuda_device(c.target));
    EXPECT_EQ(driver_.launches, c.is_direct ? 1 : 0);
    EXPECT_EQ(driver_.copies, c.is_direct ? 0 : 2);
    EXPECT_EQ(can_device_access_peer(y.device(), x.device()), c.is_direct);
    x.fill_(9);
    synchronize(x.device());
    EXPECT_EQ(values_of(y), (std::vector{0, 1, 2, 3}));
  }
  EXPECT_EQ(driver_.contexts[1].peers, std::vector{&driver_.contexts[0]});
}

TEST_F(Cuda, AGraphKeepsWhatItUsesUntilItIsDestroyed) {
  start();
  const Stream stream(cuda_device(0));
  const StreamGuard guard(stream);
  const Tensor host = iota({3, 1000});
  const Tensor result = empty({3000, 1}, DType::kInt32, cuda_device(0));
  const int64_t allocated = memory_allocated();
  auto graph = std::make_unique<FakeDriver::Graph>();
  {
    const Tensor x = host.to(cuda_device(0));
    const Tensor elsewhere = host.to(cuda_device(1));
    FakeDriver::stream(stream.native_handle()).graph = graph.get();
    cat(columns_of(x), 0, {&result});
    EXPECT_TRUE(contains(message_of<DeviceError>([&] { copy(x, host); }), "pageable memory"));
    EXPECT_TRUE(contains(message_of<DeviceError>([&] { copy(x, elsewhere); }), "only 1 of their"));
    EXPECT_TRUE(contains(message_of<DeviceError>([&] { stream.synchronize(); }), "cannot wait"));
    FakeDriver::stream(stream.native_handle()).graph = nullptr;
  }
  for (int i = 0; i < 20; ++i) cat(columns_of(zeros({3, 1000}, DType::kInt32, cuda_device(0))), 0);
  synchronize();
  graph->replay();
  EXPECT_EQ(values_of(result), values_of(cat(columns_of(host), 0)));
  EXPECT_GT(memory_allocated(), allocated);
  graph.reset();
  synchronize();
  EXPECT_EQ(memory_allocated(), allocated);
}

}  // namespace
}  // namespace restride::test
