#include "core/system/host.h"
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

TEST(Huge, SparseOpsPassTwoToThe31Elements) {
  if (read_host_resources().memory_bytes < int64_t{10} << 30)
    GTEST_SKIP() << "needs 10 GB of memory";
  const auto tail = [](const Tensor& x, int64_t count) {
    return values_of(x.view({-1}).slice(0, -count, std::nullopt).to(DType::kInt32));
  };
  const Tensor offsets = zeros({1026}, DType::kInt32);
  offsets.select(0, 1025).fill_(1);
  {
    const Tensor dense =
        sparse::jagged_to_padded_dense(iota({1, 1024}).to(DType::kUInt8), {offsets}, {2048}, 7);
    EXPECT_EQ(tail(dense.select(0, 1024).select(0, 0), 2), (std::vector{254, 255}));
    EXPECT_EQ(tail(dense, 1), std::vector{7});
    EXPECT_EQ(tail(dense.select(0, 0).select(0, 0), 1), std::vector{7});
    EXPECT_EQ(tail(sparse::dense_to_jagged(dense, {offsets}), 2), (std::vector{254, 255}));
    // The last two segments change places.
    const Tensor lengths = empty({1025}, DType::kInt32).fill_(2048 * 1024);
    const Tensor picks = cat({iota({1023}), iota({1025}).flip({0}).slice(0, 0, 2)});
    const Tensor moved =
        sparse::permute_1D_sparse_data(picks, lengths, dense.view({-1})).values.view(dense.shape());
    EXPECT_EQ(tail(moved.select(0, 1023).select(0, 0), 2), (std::vector{254, 255}));
    EXPECT_EQ(tail(moved.select(0, 1024).select(0, 0), 1), std::vector{7});
  }
  empty_cache();
  constexpr int64_t kRows = (int64_t{1} << 26) + 1;
  std::array<float, 4> last = {-1, -0.5, 0, 6.5};
  const Tensor table = zeros({kRows, 32}, DType::kFloat16);
  copy(table.select(0, kRows - 1).view({8, 4}), Tensor::wrap(last.data(), {4}, DType::kFloat32));
  const Tensor codes = sparse::HalfToFusedNBitRowwiseQuantizedSBHalf(table, 4);
  EXPECT_EQ(tail(codes, 6), (std::vector{0x10, 0xF2, 0x00, 0x38, 0x00, 0xBC}));
  const Tensor bytes(table.storage(), Layout::contiguous({kRows * 64}), DType::kUInt8);
  const Tensor one = empty({1}, DType::kInt32).fill_(1);
  const Tensor row = sparse::int_nbit_split_embedding_codegen_lookup_function(
      {bytes, bytes, iota({1}), iota({1}), one.to(DType::kUInt8), iota({2}), 0, 32},
      one.clone().fill_(kRows - 1), iota({2}), sparse::PoolingMode::kNone);
  EXPECT_EQ(tail(row, 4), (std::vector{-1, 0, 0, 6}));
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
