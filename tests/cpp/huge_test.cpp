#include "core/host.h"
#include "support.h"

namespace restride::test {
namespace {

TEST(Huge, OffsetsAndCountsPassTwoToThe32) {
  constexpr int64_t kRows = 65'539;
  constexpr int64_t kColumns = 65'541;
  static_assert(kRows * kColumns > int64_t{1} << 32);
  if (read_host_resources().memory_bytes < 3 * kRows * kColumns)
    GTEST_SKIP() << "needs 13 GB of memory";
  // A period that divides no power of two, so an offset that wraps finds another value.
  constexpr int64_t kPeriod = 251;
  const Tensor period = contiguous(iota({kPeriod}), {.dtype = DType::kUInt8});
  const Tensor source = contiguous(period.expand({ceil_div(kRows * kColumns, kPeriod), kPeriod}))
                            .as_strided({kRows, kColumns}, {kColumns, 1});
  const Tensor result = empty({kColumns, kRows}, DType::kUInt8);
  const auto* bytes = static_cast<const uint8_t*>(result.data_ptr());
  const auto check = [&](const auto& expected) {
    Random random(4);
    for (int64_t i = 0; i < 1'000'000; ++i) {
      const int64_t at =
          i < 600'000 ? result.numel() - 1 - i : random.between(0, result.numel() - 1);
      ASSERT_EQ(bytes[at], expected(at) % kPeriod) << at;
    }
  };
  copy(result, source.transpose(0, 1));
  check([](int64_t at) { return at % kRows * kColumns + at / kRows; });
  copy(result.view({-1}), source.view({-1}).flip({0}));
  check([](int64_t at) { return kRows * kColumns - 1 - at; });
}

TEST(Huge, ReduceScattersAMatrixByColumnsAndGathersItBack) {
  constexpr int64_t kRows = 8192;
  constexpr int64_t kColumns = 16384;
  Simulation simulation({.devices = 2});
  // Element (r, c) is r on one device and 8192 c on the other.
  const Tensor rows = contiguous(iota({kRows, 1}), {.dtype = DType::kFloat32});
  const Tensor columns =
      reduce({contiguous(iota({kColumns}), {.dtype = DType::kFloat32})}, premul_sum(kRows));
  const std::vector<Tensor> pieces =
      reduce_scatter({rows.expand({kRows, kColumns}).to(sim_device(0)),
                      columns.expand({kRows, kColumns}).to(sim_device(1))},
                     1);
  for (const Tensor& piece : pieces) EXPECT_EQ(piece.shape(), (Dims{kRows, kColumns / 2}));
  for (const Tensor& whole : all_gather(pieces, 1)) {
    ASSERT_EQ(whole.shape(), (Dims{kRows, kColumns}));
    const Tensor host = whole.to(Device());
    const auto* values = static_cast<const float*>(host.data_ptr());
    for (int64_t i = 0; i < host.numel(); i += 61) {
      const int64_t row = i / kColumns;
      ASSERT_EQ(values[i], static_cast<float>(row + i % kColumns * kRows)) << i;
    }
  }
  simulation.finish();
}

}  // namespace
}  // namespace restride::test
