// What the GPU kernels are told to do, and that NVRTC compiles them. Neither needs a GPU.

#include "backends/cuda/compiling/compiler.h"
#include "backends/gpu/formulas/body_source.h"
#include "backends/gpu/table_writer.h"
#include "backends/gpu/tiles/tile_levels.h"
#include "core/numbers/dtype_traits.h"
#include "core/system/settings.h"
#include "generators.h"
#include "plan/move/tensor_moves.h"
#include "plan/move/vector_width.h"
#include "runtime/device/library_folders.h"
#include "tasks/task.h"

namespace restride::test {
namespace {

using enum DType;

gpu::LaunchTable schedule_of(const Plan& plan, std::vector<uint8_t> residues = {}) {
  residues.resize(100);
  return gpu::make_launch_table(plan, {residues}, {});
}

Plan packing(const Layout& source, DType dtype) {
  const Layout result = Layout::contiguous(source.shape());
  const TensorSpec spec{&source, dtype};
  return plan_elementwise({&result, dtype}, {&spec, 1}, Expr());
}

/// Both halves of RoPE, with tables that all heads share.
Plan rope() {
  const Layout x = Layout::contiguous({32, 4096, 128});
  const Layout table = Layout::contiguous({4096, 128}).expand(x.shape());
  std::vector<Move> moves;
  for (const int64_t start : {0, 64}) {
    FormulaBuilder builder;
    const auto term = [&](int first) {
      return builder.apply(Pointwise::kMul,
                           {builder.cast(builder.load(first, kBFloat16), kFloat32),
                            builder.cast(builder.load(first + 1, kBFloat16), kFloat32)},
                           kFloat32);
    };
    const int sum =
        builder.apply(start == 0 ? Pointwise::kSub : Pointwise::kAdd, {term(0), term(2)}, kFloat32);
    const auto half = [](int buffer, const Layout& layout, int64_t at) {
      return Operand::of(buffer, kBFloat16, layout, {0, 0, at});
    };
    moves.push_back(
        {{32, 4096, 64},
         half(0, x, start),
         {half(1, x, start), half(2, table, start), half(1, x, 64 - start), half(3, table, start)},
         Expr::compute(builder.finish(builder.cast(sum, kBFloat16)))});
  }
  return Plan(moves);
}

TEST(GpuSchedule, DivisorsAreExact) {
  Random random(1);
  for (int i = 0; i < 100'000; ++i) {
    const int64_t size = random.between(1, int64_t{1} << random.between(0, 31));
    const int64_t number = std::clamp<int64_t>(
        random.between(0, INT32_MAX) / size * size - random.between(0, 1), 0, INT32_MAX);
    auto quotient = static_cast<uint32_t>(number);
    ASSERT_EQ(gpu::divisor(size).divide(quotient), number % size);
    ASSERT_EQ(quotient, number / size);
  }
}

TEST(GpuSchedule, LevelsNeedNoRemainders) {
  const gpu::Levels levels({{.size = 3, .dim = 1}, {.size = 5, .dim = 0}});
  EXPECT_EQ(levels.steps({100, 4}), (std::vector<int64_t>{4, 88}));
  for (uint32_t size = 2; size < 1 << 16; ++size) {
    const uint32_t multiple = 0xFFFF / size * size;
    for (const uint32_t number : {multiple - 1, multiple, 0xFFFFU}) {
      ASSERT_EQ(gpu::small_quotient(number, gpu::reciprocal(size)), number / size);
    }
  }
}

TEST(GpuSchedule, RowsAreAlignedWhereTheAnalysisSaysSoAndElseShifted) {
  const Layout rows({1000, 256}, {264, 1});
  for (const int64_t address : {0, 2, 8, 16}) {
    const Plan plan = packing(rows, kBFloat16);
    const std::array<int64_t, 2> addresses = {0, address};
    const bool is_whole = analyze_widths(plan.moves()[0], addresses).operands[1].elements == 8;
    EXPECT_TRUE(contains(schedule_of(plan, {0, static_cast<uint8_t>(address)}).description,
                         is_whole ? "16 B aligned <- aligned" : "16 B aligned <- shifted"));
  }
  EXPECT_TRUE(contains(schedule_of(packing(Layout({1000, 4093}, {4096, 1}), kBFloat16)).description,
                       "rows (1000, 8186): 16 B shifted <- shifted"));
}

TEST(GpuSchedule, TransposesMoveWholeVectorsThroughPaddedTiles) {
  const auto describe = [](const Dims& shape, const Dims& order, DType dtype) {
    return schedule_of(packing(Layout::contiguous(shape).permute(order), dtype)).description;
  };
  EXPECT_TRUE(contains(describe({16384, 4096}, {1, 0}, kFloat32), "16 B <- aligned"));
  EXPECT_TRUE(contains(describe({64, 262144}, {1, 0}, kFloat32), "runs of 256 B, pitch 260"));
  EXPECT_TRUE(contains(describe({32769, 4099}, {1, 0}, kBFloat16), "16 B <- shifted"));
  EXPECT_TRUE(contains(describe({32769, 4099}, {1, 0}, kBFloat16), "overlapping"));
  EXPECT_TRUE(
      contains(describe({256, 224, 224, 3}, {0, 3, 1, 2}, kUInt8), "16 B <- aligned along"));
  EXPECT_TRUE(contains(describe({256, 224, 224, 3}, {0, 3, 1, 2}, kUInt8), "that wrap"));
}

TEST(GpuSchedule, ShortSourceRowsStayWhole) {
  const Plan plan = packing(Layout::contiguous({157935, 51}).transpose(0, 1), kFloat32);
  EXPECT_TRUE(contains(schedule_of(plan).description, "tiles (51, "));
}

TEST(GpuSchedule, NarrowNeighboursShareTiles) {
  const Layout piece = Layout::contiguous({65536, 17});
  const Layout whole = Layout::contiguous({65536, 60 * 17});
  const std::string description =
      schedule_of(
          plan_cat({&whole, kBFloat16}, std::vector<TensorSpec>(60, {&piece, kBFloat16}), 1))
          .description;
  EXPECT_EQ(std::ranges::count(description, '\n'), 2);
  EXPECT_TRUE(contains(description, "30 parts, 16 B <- aligned"));
}

TEST(GpuSchedule, RopeLoadsEachElementOnceAndItsTablesOnceForTwoHeads) {
  EXPECT_EQ(
      schedule_of(rope()).description,
      "rows (32, 4096, 64): 16 B aligned x 2 <- aligned, aligned once, aligned, aligned once, "
      "aligned once, aligned once; 2 repeats along dimension 0\n");
}

TEST(GpuSchedule, CopiesOfOneElementSizeNeedTwoKernelsWhateverTheShape) {
  Random random(2);
  for (const DType dtype : {kUInt8, kBFloat16, kFloat32, kInt64, kComplex128}) {
    std::set<std::vector<gpu::Body>> kernels;
    for (int i = 0; i < 300; ++i) {
      const Dims shape = random_shape(random, 1 << 26);
      const Move move{shape,
                      Operand::of(0, dtype, random_layout(random, shape, false)),
                      {Operand::of(1, dtype, random_layout(random, shape, true))},
                      Expr()};
      const auto residue = static_cast<uint8_t>(random.between(0, 1) * itemsize(dtype));
      kernels.insert(schedule_of(Plan({move}), {0, residue}).bodies);
    }
    EXPECT_EQ(kernels.size(), 2) << to_string(dtype);
  }
}

class Nvrtc : public testing::Test {
 protected:
  void SetUp() override {
    try {
      compiler_ = cuda::load_nvrtc(settings().nvrtc, /*driver_version=*/13000);
    } catch (const DeviceError& error) {
      ASSERT_EQ(settings().nvrtc, "") << error.what();
      GTEST_SKIP() << error.what();
    }
  }

  std::string compile(std::span<const gpu::Body> bodies, int capability = 80,
                      int64_t inline_bytes = cuda::kSmallTableBytes) const {
    return compiler_->compile(cuda::with_entry_point(gpu::kernel_source(bodies), inline_bytes),
                              capability);
  }
  testing::AssertionResult compiles(const std::vector<Move>& moves,
                                    const std::vector<uint8_t>& residues = {}) const {
    return contains(compile(schedule_of(Plan(moves), residues).bodies).substr(0, 4), "ELF");
  }

  std::unique_ptr<cuda::Compiler> compiler_;
};

TEST_F(Nvrtc, IsFoundAmongPythonsPackagesIfTheDriverCanUseIt) {
  const size_t package = settings().nvrtc.find("/nvidia/cuda_nvrtc/");
  if (package == std::string::npos)
    GTEST_SKIP() << "RESTRIDE_NVRTC names no Python package's NVRTC";
  library_folders() = {"/nowhere", settings().nvrtc.substr(0, package)};
  EXPECT_EQ(cuda::load_nvrtc("", 12010)->name(), compiler_->name());
  EXPECT_TRUE(contains(message_of<DeviceError>([] { cuda::load_nvrtc("", 11080); }),
                       "install restride[cuda]"));
  library_folders().clear();
}

TEST_F(Nvrtc, CompilesEveryTask) {
  [&]<class... Work>(std::variant<Work...>* /*all*/) {
    for (int i = 0; const char* name : {Work::kName...}) {
      if (!is_sampled(i++, 2)) continue;
      EXPECT_TRUE(contains(compiler_->compile(cuda::task_source(name, 0), 80).substr(0, 4), "ELF"));
    }
  }(static_cast<tasks::AnyTask*>(nullptr));
}

TEST_F(Nvrtc, CompilesEveryCopyAndFillForEachKindOfTableAndDevice) {
  struct Case {
    int64_t size_bytes;
    int capability;
    int64_t inline_bytes;
  };
  for (int i = 0; const Case c : {Case{1, 80, 0}, Case{2, 90, cuda::kSmallTableBytes},
                                  Case{4, 89, cuda::kLargeTableBytes}, Case{8, 100, 0},
                                  Case{16, 120, cuda::kSmallTableBytes}}) {
    if (!is_sampled(i++, 2)) continue;
    const std::vector<gpu::Body> family = gpu::plain_family(c.size_bytes);
    EXPECT_TRUE(compile(std::vector(family.begin(), family.end()), c.capability, c.inline_bytes)
                    .starts_with("\177ELF"));
  }
  EXPECT_TRUE(contains(compile(schedule_of(rope()).bodies, /*capability=*/990), ".target sm_80"));
}

TEST_F(Nvrtc, CompilesEveryOpOnEveryKindOfNumber) {
  const Layout row = Layout::contiguous({64});
  for (int kind = 0; const DType dtype : {kInt8, kUInt64, kFloat32, kFloat64, kComplex64}) {
    if (!is_sampled(kind++, 2)) continue;
    std::vector<Move> moves;
    for (int i = 0; i < kNumPointwise; ++i) {
      const auto op = static_cast<Pointwise>(i);
      const PointwiseTraits traits = traits_of(op);
      if (is_complex(dtype) ? !traits.takes_complex : traits.needs_floats && is_integer(dtype))
        continue;
      if ((traits.needs_integers && !is_integer(dtype)) || !is_sampled(i + kind, 3)) continue;
      FormulaBuilder builder;
      const int x = builder.load(0, dtype);
      DType result = traits.compares ? kBool : dtype;
      if (op == Pointwise::kAbs || op == Pointwise::kImag) result = real_dtype(dtype);
      if (op == Pointwise::kComplexOf) result = dtype == kFloat32 ? kComplex64 : DType::kComplex128;
      const int value =
          builder.apply(op, {op == Pointwise::kWhere ? builder.cast(x, kBool) : x, x, x}, result);
      moves.push_back({row.shape(),
                       Operand::of(2 * i, result, row),
                       {Operand::of(2 * i + 1, dtype, row)},
                       Expr::compute(builder.finish(value))});
    }
    EXPECT_TRUE(compiles(moves));
  }
}

TEST_F(Nvrtc, CompilesCastsAndReductionsOfEveryDTypeInAnyLayout) {
  Random random(3);
  for (int i = 0; i < kNumDTypes; ++i) {
    if (!is_sampled(i, 3)) continue;
    const auto from = static_cast<DType>(i);
    const auto to = static_cast<DType>((7 * i + 3) % kNumDTypes);
    const Dims shape = {40, random.between(1, 300)};
    const auto operand = [&](int buffer, DType dtype) {
      return Operand::of(buffer, dtype, random_layout(random, shape, buffer > 1));
    };
    const Expr reduction = is_floating(real_dtype(from))
                               ? Expr::reduce(ReduceOp::kSum, 3, 0.5)
                               : Expr::reduce(static_cast<ReduceOp>(2 + i % 6));
    EXPECT_TRUE(
        compiles({{shape, operand(0, to), {operand(2, from)}, Expr()},
                  {shape, operand(1, from), {operand(3, from), operand(4, from)}, reduction}},
                 {static_cast<uint8_t>(i % 5 == 0), 0, static_cast<uint8_t>(i % 3 == 0)}));
  }
}

/// Sums of products, along rows and columns, of factors that repeat in every way.
TEST_F(Nvrtc, CompilesReductionsOfRowsColumnsAndScalars) {
  const Dims shape = {300, 64};
  FormulaBuilder builder;
  const int term = builder.apply(Pointwise::kMul,
                                 {builder.load(0, kFloat32), builder.load(1, kFloat32)}, kFloat32);
  const Expr sum = Expr::compute(builder.finish(builder.reduce(Pointwise::kAdd, term)), 1);
  const auto operand = [&](int buffer, const Layout& layout) {
    return Operand::of(buffer, kFloat32, layout.expand(shape));
  };
  for (const Layout& x :
       {Layout::contiguous(shape), Layout::contiguous({64, 300}).permute({1, 0})}) {
    for (const Dims& factors : {Dims{1, 1}, Dims{300, 1}, Dims{1, 64}}) {
      EXPECT_TRUE(compiles({{shape,
                             operand(0, Layout::contiguous({300, 1})),
                             {operand(1, x), operand(2, Layout::contiguous(factors))},
                             sum}}));
    }
  }
}

}  // namespace
}  // namespace restride::test
