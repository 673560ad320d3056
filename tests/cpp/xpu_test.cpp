// What is special to the SYCL backend. The schedules need no device.

#include <semaphore>

#include "backends/gpu/formulas/micro_op_writer.h"
#include "backends/gpu/launch_table.h"
#include "core/system/shared_library.h"
#include "gpu_support.h"
#include "runtime/interop/framework.h"
#include "support.h"

namespace restride::test {
namespace {

using enum DType;
using Values = std::vector<int32_t>;

gpu::FixedLaunchTable schedule_for(DType to, const Layout& from, DType dtype, uint8_t residue,
                                   const gpu::Options& options) {
  const Plan plan({{from.shape(),
                    Operand::of(0, to, Layout::contiguous(from.shape())),
                    {Operand::of(1, dtype, from)},
                    Expr()}});
  return gpu::make_fixed_launch_table(plan, {{0, residue}}, options);
}

gpu::FixedKernel kernel_for(DType to, const Layout& from, DType dtype, uint8_t residue = 0) {
  return schedule_for(to, from, dtype, residue, {}).kernel;
}

TEST(FixedKernels, OnlyWhatComputesIsInterpretedAndOnlyFloat64NeedsFp64) {
  const Layout rows({64, 512}, {600, 1});
  const Layout transposed({64, 512}, {1, 64});
  const auto decisions = [](const gpu::FixedKernel& k) {
    return std::tuple(k.plain_bytes, k.has_tiles, k.has_fp64);
  };
  EXPECT_EQ(decisions(kernel_for(kFloat16, rows, kFloat16)), std::tuple(2, false, false));
  EXPECT_EQ(decisions(kernel_for(kComplex128, transposed, kComplex128)),
            std::tuple(16, true, false));
  EXPECT_EQ(decisions(kernel_for(kFloat64, transposed, kFloat64, 1)), std::tuple(0, true, false));
  EXPECT_EQ(decisions(kernel_for(kFloat16, rows, kInt64)), std::tuple(0, false, false));
  EXPECT_EQ(decisions(kernel_for(kFloat16, transposed, kFloat64)), std::tuple(0, true, true));
}

TEST(FixedKernels, ByLinesAnyCopyAvoidsTheInterpreterAndTakesTheLongWay) {
  const auto by_lines = [](DType to, const Layout& from, DType dtype, uint8_t residue = 0) {
    return schedule_for(to, from, dtype, residue, {.line_elements = 1024});
  };
  const Layout rows({512, 2500}, {2600, 1});
  const gpu::FixedLaunchTable misaligned = by_lines(kFloat64, rows, kFloat64, 1);
  EXPECT_TRUE(misaligned.kernel.goes_by_lines);
  EXPECT_EQ(misaligned.kernel.plain_bytes, 8);
  EXPECT_EQ(misaligned.launch_table.blocks, 512 * 3 / gpu::kBlockThreads);
  EXPECT_EQ(by_lines(kFloat16, rows, kFloat64).kernel.plain_bytes, 0);
  const Layout channels({3, 1000}, {1, 3});
  EXPECT_TRUE(contains(by_lines(kUInt8, channels, kUInt8).launch_table.description,
                       "along 1000 elements, in groups of 1000"));
}

/// Of (the sum of `count` terms) + (their product), where a term is a load or else its magnitude.
std::vector<gpu::MicroOp> steps_for_shared_terms(int count, bool computes) {
  FormulaBuilder builder;
  gpu::Assignment assignment{
      {.shape = {8}, .outputs = {Operand::of(0, kFloat32, Layout::contiguous({8}))}}};
  std::array<int, 2> totals{};
  for (int i = 0; i < count; ++i) {
    assignment.inputs.push_back(assignment.outputs[0]);
    const int load = builder.load(i, kFloat32);
    const int term = computes ? builder.apply(Pointwise::kAbs, {load}, kFloat32) : load;
    totals = {i == 0 ? term : builder.apply(Pointwise::kAdd, {totals[0], term}, kFloat32),
              i == 0 ? term : builder.apply(Pointwise::kMul, {totals[1], term}, kFloat32)};
  }
  assignment.formula =
      builder.finish(builder.apply(Pointwise::kAdd, {totals[0], totals[1]}, kFloat32));
  assignment.results = {static_cast<int>(assignment.formula.size()) - 1};
  return gpu::write_micro_ops(
      assignment,
      gpu::Body::of(assignment, false, 4, gpu::Access::kAligned,
                    std::vector<gpu::BodyInput>(count, {kFloat32, gpu::Access::kAligned})));
}

TEST(FixedKernels, InputsAreLoadedAgainOnlyIfTheRegistersAreTooFew) {
  const auto loads = [](int count, bool computes) {
    return std::ranges::count(steps_for_shared_terms(count, computes), gpu::MicroOp::Kind::kLoad,
                              &gpu::MicroOp::kind);
  };
  EXPECT_EQ(loads(20, false), 20);
  EXPECT_EQ(loads(200, false), 400);
  EXPECT_EQ(loads(200, true), 400);
}

class Xpu : public testing::Test {
 protected:
  void SetUp() override {
    try {
      options_ = real_xpu();
      options_.devices = 2;
      devices_.emplace(options_);
    } catch (const DeviceError& error) {
      GTEST_SKIP() << error.what();
    }
  }

  void restart() {
    devices_.reset();
    devices_.emplace(options_);
  }

  xpu::BackendOptions options_;
  std::optional<GpuDevices> devices_;
};

TEST_F(Xpu, AnErrorAfterEnqueueingRaisesAndEndsNothing) {
  std::unique_ptr<xpu::NativeQueue> queue;
  options_.open = [&queue, open = options_.open](bool wants_cpu, const auto& on_error) {
    xpu::Platform* const platform = open(wants_cpu, on_error);
    queue = platform->make_queue(0, 0);
    return platform;
  };
  restart();
  queue->call([] { throw std::runtime_error("the device is lost"); });
  queue->mark(false)->wait();
  EXPECT_TRUE(contains(message_of<DeviceError>([] { synchronize(xpu_device(0)); }),
                       "work on the device failed: the device is lost"));
  EXPECT_EQ(values_of(pad(iota({2}).to(xpu_device(0)), {1, 0})), (Values{0, 0, 1}));
}

TEST_F(Xpu, ADeviceWithoutFp64CopiesItAndRefusesTheArithmetic) {
  options_.open = [open = options_.open](bool wants_cpu, const auto& on_error) {
    xpu::Platform* const platform = open(wants_cpu, on_error);
    for (const xpu::RootDevice& root : platform->devices())
      const_cast<xpu::RootDevice&>(root).properties.has_fp64 = false;
    return platform;
  };
  restart();
  for (const DType dtype : {kFloat64, kComplex128}) {
    const Tensor x = iota({2, 2}).to(dtype).to(xpu_device(0));
    EXPECT_EQ(values_of(pad(x.transpose(0, 1), {0, 1}, {7}).to(Device()).to(kInt32)),
              (Values{0, 2, 7, 1, 3, 7}));
    EXPECT_TRUE(contains(message_of<DeviceError>([&] { reduce({x, x}); }), "xpu:0 has no fp64"));
  }
}

TEST_F(Xpu, WithoutPeerAccessBothHalvesOfACopyAreOrdered) {
  options_.peer_access = PeerAccess::kNone;
  restart();
  std::binary_semaphore gate(0);
  const Tensor x = zeros({2}, kInt32, xpu_device(0));
  current_stream(xpu_device(0)).launch([&](auto, auto) { gate.acquire(); }, {});
  x.fill_(7);
  const Tensor y = x.to(xpu_device(1), /*non_blocking=*/true);
  x.fill_(8);
  EXPECT_FALSE(current_stream(xpu_device(1)).query());
  gate.release();
  EXPECT_EQ(values_of(y), (Values{7, 7}));
}

/// As the binding has it for PyTorch's XPU tensors.
class OutsideFramework final : public Framework {
 public:
  explicit OutsideFramework(int number) { queue = call<void*>("outside_queue", number, true); }

  uintptr_t current_stream(Device /*device*/) const override {
    return reinterpret_cast<uintptr_t>(queue);
  }
  Tensor empty(const Dims& shape, DType dtype, Device device) const override {
    Tensor result = Tensor::wrap(call<void*>("outside_allocate", queue, product(shape)), shape,
                                 dtype, {.device = device});
    result.storage()->kind = Storage::Kind::kFramework;
    result.storage()->framework = this;
    return result;
  }

  template <class Result = void, class... Arguments>
  Result call(const char* name, Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(library_.address_of(name))(arguments...);
  }

  void* queue = nullptr;

 private:
  SharedLibrary library_{OUTSIDE_LIBRARY};
};

TEST_F(Xpu, AnOpOnAnotherLibrarysTensorsRunsInItsQueue) {
  const int number = devices_->runtime->backend().exchange_number(0);
  const OutsideFramework outside(number);
  const Tensor lengths = outside.empty({3}, kInt32, xpu_device(0));
  outside.call("outside_pause", outside.queue);
  outside.call("outside_count", outside.queue, lengths.data_ptr(), int64_t{3}, int32_t{5});
  const Tensor result = pad(sparse::asynchronous_complete_cumsum(lengths), {0, 1}, {9});
  outside.call("outside_count", outside.queue, lengths.data_ptr(), int64_t{3}, int32_t{0});
  EXPECT_EQ(result.storage()->framework, &outside);
  EXPECT_TRUE(current_stream(xpu_device(0)).query());
  outside.call("outside_resume");
  Values values(5);
  EXPECT_TRUE(outside.call<bool>("outside_read", outside.queue, values.data(), result.data_ptr(),
                                 int64_t{5}));
  EXPECT_EQ(values, (Values{0, 5, 11, 18, 9}));

  const auto unordered = outside.call<uintptr_t>("outside_queue", number, false);
  EXPECT_TRUE(contains(message_of([&] { get_stream_from_external(unordered, xpu_device(0)); }),
                       "is not the handle"));
}

}  // namespace
}  // namespace restride::test
