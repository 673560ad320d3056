// Every backend, and every way to configure one, against the reference executor.

#include <algorithm>
#include <bit>

#include "backends/cpu/options.h"
#include "core/numbers/dtype_traits.h"
#include "generators.h"
#include "gpu_support.h"
#include "scenario.h"

namespace restride::test {
namespace {

struct BackendUnderTest {
  std::string name;
  /// The CPU or a GPU, so configured; with neither, a simulated device.
  std::optional<cpu::Options> options{};
  std::optional<gpu::Options> gpu{};
  /// The GPU's kernels run on the host.
  bool is_emulated = false;

  bool is_xpu() const { return name.starts_with("xpu"); }
};

std::vector<BackendUnderTest> all_backends() {
  const gpu::Options small{.tile_bytes = 1024,
                           .least_tile_bytes = 1024,
                           .short_row_bytes = 32,
                           .short_ragged_row_bytes = 40,
                           .joined_row_bytes = 256,
                           .least_round_blocks = 2,
                           .most_items = 20'000};
  gpu::Options small_lines = small;
  small_lines.line_elements = 300;
  std::vector<BackendUnderTest> all = {{"sim"},
                                       {"cuda_usual", {}, gpu::Options()},
                                       {"cuda_tiny", {}, small},
                                       {"emulated_usual", {}, gpu::Options(), true},
                                       {"emulated_tiny", {}, small, true},
                                       {"xpu_usual", {}, gpu::Options()},
                                       {"xpu_groups", {}, gpu::Options()},
                                       {"xpu_groups_tiny", {}, small},
                                       {"xpu_lines_tiny", {}, small_lines}};
  for (const cpu::Kernels& kernels : cpu::supported_kernels()) {
    const cpu::Options usual{.kernels = &kernels};
    cpu::Options streaming = usual;
    streaming.non_temporal_bytes = streaming.prefetching_bytes = streaming.search_bytes = 0;
    streaming.grain_bytes = 4096;
    cpu::Options tiny = streaming;
    tiny.aligned_runs = {.src = 64, .dst = 128};
    tiny.unaligned_runs = {.src = 64, .dst = 256};
    tiny.min_tile_bytes = 512;
    tiny.max_tile_bytes = 4096;
    tiny.stretch_runs = 100;
    tiny.band_elements = 200;
    for (const auto& [name, options] :
         {std::pair("usual", usual), {"streaming", streaming}, {"tiny", tiny}}) {
      all.push_back({"cpu_" + kernels.name + "_" + name, options});
    }
  }
  return all;
}

class BackendTest : public testing::TestWithParam<BackendUnderTest> {
 protected:
  void SetUp() override {
    set_num_threads(3);
    const BackendUnderTest& backend = GetParam();
    if (backend.options) {
      bench_ = {std::make_shared<Runtime>(DeviceType::kCpu, cpu::make_backend(*backend.options))};
    } else if (!backend.gpu) {
      simulation_.emplace();
      bench_ = {Runtime::find(DeviceType::kSim)};
    } else {
      if (backend.is_emulated) driver_.emplace(1);
      try {
        if (backend.is_xpu()) {
          xpu::BackendOptions options = real_xpu();
          if (backend.name != "xpu_usual") options.kernels = backend.gpu;
          bench_ = {devices_.emplace(options).runtime, /*needs_copies=*/true,
                    /*misaligns_one_in=*/10};
          return;
        }
        cuda::BackendOptions options = backend.is_emulated ? emulated_cuda() : real_cuda();
        options.kernels = *backend.gpu;
        bench_ = {devices_.emplace(options).runtime, !backend.is_emulated, /*misaligns_one_in=*/30};
      } catch (const DeviceError& error) {
        GTEST_SKIP() << error.what();
      }
    }
  }
  void TearDown() override {
    if (simulation_) simulation_->finish();
  }

  /// CUDA compiles a kernel for each expression, so it takes a sample of those cases, which is
  /// another for each configuration.
  bool leaves_out(int64_t index) const {
    const BackendUnderTest& backend = GetParam();
    return backend.gpu && !backend.is_xpu() &&
           !is_sampled(index + (backend.name.ends_with("tiny") ? 3 : 0),
                       backend.is_emulated ? 113 : 7);
  }

  /// A SYCL device compiles kernels for each size, so a short run can ask for a sample of them.
  static std::vector<DType> one_of_each_size() {
    const bool takes_all = !GetParam().name.starts_with("xpu_groups");
    std::vector<DType> dtypes;
    int64_t index = 2;
    for (const DType dtype :
         {DType::kUInt8, DType::kUInt16, DType::kUInt32, DType::kUInt64, DType::kComplex128}) {
      if (takes_all || is_sampled(index++, 1)) dtypes.push_back(dtype);
    }
    return dtypes;
  }

  testing::AssertionResult copies(const Layout& dst, DType to, const Layout& src, DType from) {
    Scenario scenario(random_, bench_);
    const Operand output = scenario.add(dst, to);
    scenario.moves = {{dst.shape(), output, {scenario.add(src, from)}, Expr()}};
    return scenario.matches_reference();
  }

  Expr random_expr(int num_sources, DType dtype, DType result) {
    const bool is_cuda = GetParam().name.starts_with("cuda");
    return Expr::compute(random_formula(random_, num_sources, dtype, result, is_cuda));
  }

  Layout random_output(const Dims& shape) {
    return random_.one_in(3) ? random_layout(random_, shape, false) : Layout::contiguous(shape);
  }
  DType random_dtype() { return static_cast<DType>(random_.between(0, kNumDTypes - 1)); }

  std::optional<Simulation> simulation_;
  std::optional<FakeDriver> driver_;
  std::optional<GpuDevices> devices_;
  Bench bench_;
  Random random_{20261225};
};

TEST_P(BackendTest, RunsOfEveryLengthAndAlignment) {
  for (int64_t length = 0; length <= 400; ++length) {
    for (const int64_t dst_slack : {int64_t{0}, int64_t{1}, int64_t{63}, random_.between(2, 62)}) {
      Scenario scenario(random_, bench_);
      const Dims shape = {3, length};
      const Operand dst = scenario.add(Layout(shape, {length + 5, 1}), DType::kUInt8, dst_slack);
      scenario.moves = {
          {shape, dst, {scenario.add(Layout::contiguous(shape), DType::kUInt8)}, Expr()}};
      ASSERT_TRUE(scenario.matches_reference());
    }
  }
}

TEST_P(BackendTest, TransposesOfEverySizeNearAVector) {
  for (const DType dtype : one_of_each_size()) {
    for (int64_t rows = 1; rows <= 70; rows += rows < 18 ? 1 : 13) {
      for (const int64_t columns : {2, 3, 7, 15, 16, 17, 33, 64, 131}) {
        for (const Dims& shape : {Dims{rows, columns}, Dims{columns, 8 * rows}}) {
          ASSERT_TRUE(
              copies(Layout::contiguous(shape), dtype, Layout(shape, {1, shape[0]}), dtype));
        }
      }
    }
  }
}

TEST_P(BackendTest, RandomViews) {
  for (int i = 0; i < 1500; ++i) {
    const DType dtype = random_.pick(one_of_each_size());
    const Dims shape = random_shape(random_, i % 25 == 0 ? 400'000 : 12'000);
    ASSERT_TRUE(copies(random_output(shape), dtype, random_layout(random_, shape, true), dtype));
  }
}

TEST_P(BackendTest, CastsBetweenAllDTypes) {
  for (int i = 0; i < kNumDTypes * kNumDTypes; ++i) {
    if (leaves_out(i)) continue;
    const auto from = static_cast<DType>(i / kNumDTypes);
    const auto to = static_cast<DType>(i % kNumDTypes);
    const Layout row = Layout::contiguous({random_.between(1500, 1600)});
    ASSERT_TRUE(copies(row, to, row, from));
    const Dims shape = random_shape(random_, 6000);
    ASSERT_TRUE(copies(random_output(shape), to, random_layout(random_, shape, true), from));
  }
}

/// Random bits almost never make a tie, or a double within a small float's range.
TEST_P(BackendTest, CastsOfTiesAndTheirNeighbours) {
  std::vector<double> values;
  for (int exponent = -140; exponent <= 129;
       exponent += std::abs(exponent) < 34 || std::abs(exponent) > 120 ? 1 : 3) {
    for (const int bits : {1, 3, 4, 8, 11, 24}) {
      for (const double steps : {1, 3, (1 << bits) - 1, (1 << bits) - 3}) {
        const double tie = std::ldexp(1 + std::ldexp(steps, -bits), exponent);
        values.insert(values.end(),
                      {tie, -tie, std::nextafter(tie, 0), std::nextafter(tie, HUGE_VAL)});
      }
    }
  }
  values.insert(values.end(),
                {0.0, -0.0, HUGE_VAL, -HUGE_VAL, std::nan(""), 0x1p31, -0x1p31, 0x1p63, 0x1p64});
  const std::vector<float> floats(values.begin(), values.end());
  const Layout row = Layout::contiguous({std::ssize(values)});
  for (const bool wide : {true, false}) {
    Scenario scenario(random_, bench_);
    for (int to = 0; to < kNumDTypes; ++to) {
      scenario.moves.push_back(
          {row.shape(), scenario.add(row, static_cast<DType>(to), 0), {}, Expr()});
    }
    const Operand src = scenario.add(row, wide ? DType::kFloat64 : DType::kFloat32, 0);
    std::ranges::copy(wide ? std::as_bytes(std::span(values)) : std::as_bytes(std::span(floats)),
                      scenario.address(src));
    for (Move& move : scenario.moves) move.sources = {src};
    ASSERT_TRUE(scenario.matches_reference(kNumDTypes));
  }
}

TEST_P(BackendTest, ReductionsOfEveryKind) {
  for (int i = 0; i < kNumDTypes * 8 * 3; ++i) {
    if (leaves_out(i)) continue;
    const auto dtype = static_cast<DType>(i % kNumDTypes);
    const auto op = static_cast<ReduceOp>(i / kNumDTypes % 8);
    if (message_of([&] { check_reduction("test", op, dtype); }) != "nothing thrown") continue;
    Scenario scenario(random_, bench_);
    const bool plain = i < kNumDTypes * 8;
    const Dims shape = plain ? Dims{random_.between(1100, 1300)} : random_shape(random_, 5000);
    const int64_t count = plain ? 3 : random_.pick<int64_t>({1, 2, 7, 20});
    const bool premultiplies =
        op <= ReduceOp::kAvg && is_floating(real_dtype(dtype)) && i >= kNumDTypes * 16;
    Move move{
        shape,
        scenario.add(random_output(shape), plain || random_.one_in(2) ? dtype : random_dtype()),
        {},
        Expr::reduce(op, op == ReduceOp::kAvg ? count + 1 : 1, premultiplies ? 0.3 : 1)};
    for (int64_t s = 0; s < count; ++s) {
      move.sources.push_back(scenario.add(plain || random_.one_in(2)
                                              ? Layout::contiguous(shape)
                                              : random_layout(random_, shape, true),
                                          dtype));
    }
    scenario.moves = {move};
    ASSERT_TRUE(scenario.matches_reference());
  }
}

/// Pads and cats: neighbouring boxes, each a fill or a copy, written to one or two outputs.
TEST_P(BackendTest, BoxesSideBySide) {
  for (int i = 0; i < 600; ++i) {
    Scenario scenario(random_, bench_);
    const DType dtype = random_.pick(one_of_each_size());
    std::vector<int64_t> widths(random_.pick<size_t>({2, 3, 4, 20}));
    const auto widest = random_.pick<int64_t>({1, 4, 40, 400});
    int64_t total = 0;
    for (int64_t& width : widths)
      total += width = random_.between(random_.one_in(10) ? 0 : 1, widest);
    Dims shape = random_shape(random_, 20'000 / (total + 1) + 1);
    const int dim =
        random_.one_in(5) ? static_cast<int>(random_.between(0, shape.size())) : shape.size();
    shape.insert(dim, total);
    const Layout layout = random_output(shape);
    const int num_outputs = random_.one_in(4) ? 2 : 1;
    for (int output = 0; output < num_outputs; ++output) scenario.add(layout, dtype);

    Dims start = Dims::filled(shape.size(), 0);
    for (const int64_t width : widths) {
      shape[dim] = width;
      Move move{shape, {}, {}, Expr()};
      if (random_.one_in(4)) {
        move.expr = Expr::fill(encode_element(dtype, random_.bits()));
      } else {
        move.sources = {scenario.add(
            random_.one_in(3) ? random_layout(random_, shape, true) : Layout::contiguous(shape),
            dtype)};
      }
      for (int output = 0; output < num_outputs; ++output) {
        move.dst = Operand::of(output, dtype, layout, start);
        scenario.moves.push_back(move);
      }
      start[dim] += width;
    }
    ASSERT_TRUE(scenario.matches_reference(num_outputs));
  }
}

/// One formula, or several side by side as in RoPE, some with a copy or a fill between them.
TEST_P(BackendTest, Formulas) {
  for (int i = 0; i < 700; ++i) {
    if (leaves_out(i)) continue;
    Scenario scenario(random_, bench_);
    const auto dtype = random_.pick<DType>(
        {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kBFloat16,
         DType::kFloat64, DType::kFloat8E5M2, static_cast<DType>(random_.between(1, 8))});
    const DType result = random_.one_in(5) ? random_dtype() : dtype;
    const int64_t parts = random_.pick<int64_t>({1, 1, 2, 3});
    const int64_t width = random_.pick<int64_t>({1, 3, 16, 32, 48, 64, random_.between(1, 700)});
    Dims shape = random_shape(random_, (i % 50 == 0 ? 30'000 : 1500) / (parts * width) + 1);
    shape.push_back(parts * width);
    const Layout layout = random_output(shape);
    const int num_outputs = random_.one_in(5) ? 2 : 1;
    for (int output = 0; output < num_outputs; ++output) scenario.add(layout, result);
    shape.back() = width;
    for (Dims start = Dims::filled(shape.size(), 0); start.back() < parts * width;
         start.back() += width) {
      const int count = static_cast<int>(random_.between(parts > 1 ? 0 : 1, 4));
      Move move{shape, {}, {}, Expr()};
      if (count == 0) move.expr = Expr::fill(encode_element(result, 2));
      if (count > 1 || (count == 1 && random_.one_in(2)))
        move.expr = random_expr(count, dtype, result);
      for (int s = 0; s < count; ++s) {
        move.sources.push_back(scenario.add(
            random_.one_in(3) ? random_layout(random_, shape, true) : Layout::contiguous(shape),
            dtype));
      }
      for (int output = 0; output < num_outputs; ++output) {
        move.dst = Operand::of(output, result, layout, start);
        scenario.moves.push_back(move);
      }
    }
    ASSERT_TRUE(scenario.matches_reference(num_outputs)) << "case " << i;
  }
}

/// Rows of every length, with sources that repeat along some dimensions or are the destination.
TEST_P(BackendTest, Arithmetic) {
  const std::vector<DType> floats = {DType::kBFloat16, DType::kBFloat16, DType::kFloat16,
                                     DType::kFloat32};
  for (int64_t i = 0; i < 450; ++i) {
    if (leaves_out(i)) continue;
    Scenario scenario(random_, bench_);
    const DType dtype = random_.pick(floats);
    const int64_t width = i % 30 == 0 ? random_.between(500, 1100) : i % 150 + 1;
    const Dims shape = {random_.between(1, 3), random_.between(1, i % 7 == 0 ? 40 : 6), width};
    const auto rows = [&](const Dims& of) {
      return Layout::contiguous({of[0], of[1], of[2] + 3}).slice(2, 0, of[2]);
    };
    Move move{shape, scenario.add(rows(shape), dtype), {}, Expr()};
    FormulaBuilder builder;
    std::vector<int> leaves;
    for (int s = 0; s < 5; ++s) {
      Dims distinct = shape;
      for (int64_t& extent : distinct) extent = i % 3 == 0 && random_.one_in(3) ? 1 : extent;
      const DType from = i % 4 == 0 ? random_.pick(floats) : dtype;
      move.sources.push_back(
          s == 0 && i % 2 == 1 ? move.dst : scenario.add(rows(distinct).expand(shape), from));
      leaves.push_back(builder.cast(builder.load(s, move.sources[s].dtype), DType::kFloat32));
    }
    const float number = random_.one_in(20) ? std::bit_cast<float>(0x7FFFFFFF) : 0.3F;
    leaves.push_back(builder.constant(encode_element(DType::kFloat32, number), DType::kFloat32));
    const int value =
        random_arithmetic(random_, builder, leaves, i % 25 == 0 ? 7 : random_.between(1, 3));
    move.expr = Expr::compute(builder.finish(builder.cast(value, dtype)));
    scenario.moves = {move};
    ASSERT_TRUE(scenario.matches_reference()) << "case " << i;
  }
}

/// Totals alone, broadcast back, or both; of rows, columns and blocks; in up to three stages.
TEST_P(BackendTest, FormulasWithReductions) {
  using enum Pointwise;
  for (int64_t i = 0; i < 240; ++i) {
    if (leaves_out(i) && leaves_out(i + 38)) continue;
    Scenario scenario(random_, bench_);
    const auto dtype = random_.pick<DType>({DType::kFloat32, DType::kBFloat16, DType::kBFloat16,
                                            DType::kFloat16, DType::kFloat64, DType::kInt8});
    const DType wide =
        !is_floating(dtype) ? DType::kInt64 : (is_minifloat(dtype) ? DType::kFloat32 : dtype);
    const int reduced = random_.one_in(4) ? 2 : 1;
    const auto length = random_.pick<int64_t>(
        {i + 2, 8 * random_.between(1, 40), i % 4 == 0 ? random_.between(1000, 9000) : 64});
    Dims shape = random_shape(random_, (i % 8 == 0 ? 40'000 : 4000) / length + 1);
    if (reduced == 2) shape.push_back(random_.between(1, 5));
    shape.push_back(length);
    Dims totals = shape;
    std::fill(totals.end() - reduced, totals.end(), 1);
    const int64_t outputs = random_.between(1, 3);  // as bits: the whole, and the totals
    std::vector<Operand> results;
    if ((outputs & 1) != 0) results.push_back(scenario.add(random_output(shape), dtype));
    if ((outputs & 2) != 0) {
      Dims& strides = results.emplace_back(scenario.add(random_output(totals), wide)).strides_bytes;
      std::fill(strides.end() - reduced, strides.end(), 0);
    }
    const Layout weights = Layout::contiguous(random_.pick<Dims>({shape, {length}, totals}));
    const std::vector<Operand> sources = {
        scenario.add_small_numbers(
            random_.one_in(2) ? Layout::contiguous(shape) : random_layout(random_, shape, true),
            dtype),
        scenario.add_small_numbers(weights.expand(shape), dtype)};

    FormulaBuilder builder;
    const int x = builder.cast(builder.load(0, dtype), wide);
    const int w = builder.cast(builder.load(1, dtype), wide);
    int term = random_.one_in(3) ? x : builder.apply(kMul, {x, w}, wide);
    if (random_.one_in(3)) term = builder.apply(kSub, {term, builder.reduce(kMaximum, x)}, wide);
    const int total =
        builder.reduce(random_.pick<Pointwise>({kAdd, kAdd, kMinimum, kMaximum}), term);
    for (const Operand& result : results) {
      const bool is_whole = (outputs & 1) != 0 && result.buffer == 0;
      const int value =
          is_whole ? builder.cast(builder.apply(kSub, {term, total}, wide), dtype) : total;
      scenario.moves.push_back(
          {shape, result, sources, Expr::compute(builder.finish(value), reduced)});
    }
    ASSERT_TRUE(scenario.matches_reference(results.size())) << "case " << i;
  }
}

TEST_P(BackendTest, HalvesAtOddAddresses) {
  const Layout row = Layout::contiguous({500});
  for (const DType half : {DType::kFloat16, DType::kBFloat16}) {
    for (const auto& [to, from] : {std::pair(half, DType::kFloat32), {DType::kFloat32, half}}) {
      Scenario scenario(random_, bench_);
      const Operand dst = scenario.add(row, to, /*slack_bytes=*/1);
      scenario.moves = {{row.shape(), dst, {scenario.add(row, from, /*slack_bytes=*/1)}, Expr()}};
      EXPECT_TRUE(scenario.matches_reference());
    }
  }
}

TEST_P(BackendTest, AReductionOfMisalignedSteppedAndBroadcastSources) {
  const Layout row = Layout::contiguous({100});
  for (const int64_t stride : {0, 2}) {
    Scenario scenario(random_, bench_);
    const Operand dst = scenario.add(row, DType::kInt32, /*slack_bytes=*/0);
    scenario.moves = {{row.shape(),
                       dst,
                       {scenario.add(row, DType::kInt32, /*slack_bytes=*/1),
                        scenario.add(Layout({100}, {stride}), DType::kInt32, /*slack_bytes=*/0)},
                       Expr::reduce(ReduceOp::kSum)}};
    EXPECT_TRUE(scenario.matches_reference());
  }
}

TEST_P(BackendTest, AFormulaMayIgnoreSources) {
  Scenario scenario(random_, bench_);
  const Layout row = Layout::contiguous({100});
  Move move{row.shape(), scenario.add(row, DType::kInt32), {}, Expr()};
  move.sources = {scenario.add(row, DType::kInt8), scenario.add(row, DType::kInt32)};
  FormulaBuilder builder;
  move.expr = Expr::compute(builder.finish(builder.load(1, DType::kInt32)));
  scenario.moves = {move};
  EXPECT_TRUE(scenario.matches_reference());
}

/// More sources than a GPU thread holds at once, some of them used twice.
TEST_P(BackendTest, LongFormulas) {
  for (const Dims& strides : {Dims{96, 1}, Dims{1, 40}}) {
    Scenario scenario(random_, bench_);
    const Layout layout = Layout::contiguous({40, 96});
    Move move{layout.shape(), scenario.add(layout, DType::kInt32, 0), {}, Expr()};
    FormulaBuilder builder;
    int value = builder.constant(encode_element(DType::kInt32, 3), DType::kInt32);
    for (int s = 0; s < 40; ++s) {
      move.sources.push_back(scenario.add(Layout(layout.shape(), s % 9 == 0 ? Dims{0, 1} : strides),
                                          DType::kInt32, 0));
      const int term = builder.apply(
          Pointwise::kSub, {builder.load(s, DType::kInt32), builder.load(s / 2, DType::kInt32)},
          DType::kInt32);
      value = builder.apply(Pointwise::kAdd, {value, term}, DType::kInt32);
    }
    move.expr = Expr::compute(builder.finish(value));
    scenario.moves = {move};
    EXPECT_TRUE(scenario.matches_reference());
  }
}

/// Each term is used twice, far apart, so two vectors of each outnumber a CPU's registers.
TEST_P(BackendTest, FormulasThatSpill) {
  Scenario scenario(random_, bench_);
  const DType dtype = DType::kFloat32;
  const Layout layout = Layout::contiguous({3, 117});
  Move move{layout.shape(), scenario.add(layout, dtype, 0), {}, Expr()};
  FormulaBuilder builder;
  std::vector<int> terms;
  int value = builder.constant(encode_element(dtype, 3), dtype);
  for (int s = 0; s < 24; ++s) {
    move.sources.push_back(
        scenario.add(Layout(layout.shape(), s % 9 == 0 ? Dims{1, 0} : Dims{120, 1}), dtype, 0));
    terms.push_back(builder.apply(Pointwise::kSub, {builder.load(s, dtype), value}, dtype));
    value = builder.apply(Pointwise::kMinimum, {value, terms.back()}, dtype);
  }
  for (const int term : terms) value = builder.apply(Pointwise::kSub, {term, value}, dtype);
  move.expr = Expr::compute(builder.finish(value));
  scenario.moves = {move};
  EXPECT_TRUE(scenario.matches_reference());
}

/// Long rows and many tiles, cropped on both sides.
TEST_P(BackendTest, LargeOddBoxes) {
  for (const DType dtype : one_of_each_size()) {
    const int64_t rows = 700 / itemsize(dtype) + 3;
    const Layout wide({rows, 2199}, {2203, 1});
    const Layout tall(wide.shape(), {1, rows + 2});
    EXPECT_TRUE(copies(wide, dtype, Layout::contiguous(wide.shape()), dtype));
    EXPECT_TRUE(copies(wide, dtype, tall, dtype));
    EXPECT_TRUE(copies(tall, dtype, wide, dtype));
    const Layout line = Layout::contiguous({100'001});
    EXPECT_TRUE(copies(line, dtype, line, dtype));
  }
}

TEST_P(BackendTest, RowsThatShareTheirCacheSets) {
  const std::vector<DType> dtypes = one_of_each_size();
  for (const DType dtype : dtypes) {
    const int64_t pitch = (64 << 10) / itemsize(dtype) - random_.between(0, 1);
    const Dims shape = {random_.between(1, 2), random_.between(130, 300), random_.between(33, 70)};
    const Layout rows(shape, {0, random_.between(1, 2), pitch});
    const DType to = dtype == dtypes.front() ? DType::kFloat32 : dtype;
    EXPECT_TRUE(copies(Layout::contiguous(shape), to, rows, dtype));
  }
}

TEST_P(BackendTest, SixteenDimensions) {
  Dims shape = Dims::filled(kMaxDims, 2);
  const Layout reversed = Layout::contiguous(shape).permute(random_.permutation(kMaxDims));
  EXPECT_TRUE(copies(Layout::contiguous(shape), DType::kUInt16, reversed, DType::kUInt16));
  shape = {2, 3, 2, 2, 3, 2, 2, 64};
  const Layout rows =
      Layout::contiguous({2, 2, 3, 2, 2, 3, 2, 64}).permute({6, 5, 4, 3, 2, 1, 0, 7});
  EXPECT_TRUE(copies(Layout::contiguous(shape), DType::kUInt64, rows, DType::kUInt64));
}

TEST_P(BackendTest, RepeatedBoxes) {
  for (const int64_t count : {2, 7, 17}) {
    const Layout src = Layout::contiguous({41, 3, 1, 1, 30})
                           .permute({2, 1, 3, 0, 4})
                           .expand({2, 3, count, 41, 30});
    const Layout dst = Layout::contiguous(src.shape());
    EXPECT_TRUE(copies(dst, DType::kFloat32, src, DType::kFloat32));
    EXPECT_TRUE(copies(dst, DType::kFloat64, src, DType::kFloat16));
  }
}

/// Some of the boxes read nothing, and the others repeat along some or all outer dimensions.
TEST_P(BackendTest, RepeatedNarrowNeighbours) {
  for (int i = 0; i < 200; ++i) {
    if (leaves_out(i)) continue;
    Scenario scenario(random_, bench_);
    const auto dtype = random_.pick<DType>({DType::kFloat32, DType::kBFloat16, DType::kInt64});
    Dims shape = {random_.between(1, 4), random_.between(1, 5), 0};
    const Dims distinct = {random_.one_in(3) ? shape[0] : 1, random_.one_in(3) ? shape[1] : 1};
    const Layout layout = Layout::contiguous({shape[0], shape[1], 2100});
    scenario.add(layout, dtype);
    Dims start = {0, 0, 0};
    for (int64_t box = random_.between(1, 4); box > 0; --box, start[2] += shape[2]) {
      shape[2] = random_.pick<int64_t>({1, 2, 16, random_.between(1, 500)});
      Move move{shape, Operand::of(0, dtype, layout, start), {}, Expr()};
      const int count = i % 10 == 0 ? 0 : static_cast<int>(random_.between(1, 2));
      if (count == 0) {
        FormulaBuilder builder;
        const int number = builder.constant(encode_element(DType::kFloat64, box), DType::kFloat64);
        const int root = builder.apply(Pointwise::kSqrt, {number}, DType::kFloat64);
        move.expr = Expr::compute(builder.finish(builder.cast(root, dtype)));
      } else if (count == 2 || random_.one_in(2)) {
        move.expr = random_expr(count, dtype, dtype);
      }
      for (int s = 0; s < count; ++s) {
        const Layout source = random_layout(random_, {distinct[0], distinct[1], shape[2]}, true);
        move.sources.push_back(scenario.add(source.expand(shape), dtype));
      }
      scenario.moves.push_back(move);
    }
    ASSERT_TRUE(scenario.matches_reference()) << "case " << i;
  }
}

INSTANTIATE_TEST_SUITE_P(All, BackendTest, testing::ValuesIn(all_backends()),
                         [](const auto& test_info) { return test_info.param.name; });

}  // namespace
}  // namespace restride::test
