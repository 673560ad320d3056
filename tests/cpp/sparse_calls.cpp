#include "sparse_calls.h"

#include <cstring>
#include <numeric>

#include "tasks/rows.h"

namespace restride::test {
namespace {

using enum DType;

using Counts = std::vector<int64_t>;

Counts complete_sums(const Counts& lengths) {
  Counts sums(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), sums.begin() + 1);
  return sums;
}

int64_t total(const Counts& lengths) { return complete_sums(lengths).back(); }

Counts picked(const Counts& values, const Counts& picks) {
  Counts result;
  for (const int64_t pick : picks) result.push_back(values[pick]);
  return result;
}

Counts inclusive_sums(const Counts& lengths) {
  const Counts sums = complete_sums(lengths);
  return {sums.begin() + 1, sums.end()};
}

Tensor as_bytes(const Tensor& rows) {
  return {rows.storage(),
          Layout::contiguous({rows.shape()[0], rows.shape()[1] * itemsize(rows.dtype())}), kUInt8};
}

}  // namespace

std::vector<Tensor> SparseCalls::run(int kind) {
  constexpr std::array<std::vector<Tensor> (SparseCalls::*)(), kNumKinds> kCallOfKind = {
      &SparseCalls::bucketize, &SparseCalls::permute,         &SparseCalls::expand,
      &SparseCalls::scan,      &SparseCalls::permute_columns, &SparseCalls::select,
      &SparseCalls::pad,       &SparseCalls::check_bounds,    &SparseCalls::quantize,
      &SparseCalls::look_up};
  return (this->*kCallOfKind.at(kind))();
}

Tensor SparseCalls::place(const Tensor& host) {
  if (!options_.guards || host.numel() == 0) return host.to(options_.device);
  std::byte* const data = buffers_.emplace_back(host.nbytes(), 0, !damage_.one_in(4), 0).data();
  std::memcpy(data, host.data_ptr(), host.nbytes());
  return Tensor::wrap(data, host.shape(), host.dtype(), {.device = options_.device});
}

Tensor SparseCalls::ints(Counts values, std::optional<DType> dtype) {
  while (options_.damages && !values.empty() && damage_.one_in(3)) {
    int64_t& value = values[damage_.bits() % values.size()];
    value =
        damage_.pick<int64_t>({-1, -2, 0, value / 2 + 1, value % 1000 + 1, damage_.between(0, 99),
                               INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN});
  }
  return place(contiguous(Tensor::wrap(values.data(), {std::ssize(values)}, kInt64),
                          {dtype.value_or(index_type_)}));
}

Tensor SparseCalls::floats(const Dims& shape, DType dtype) {
  const Tensor values = empty(shape, kFloat32);
  for (float& value : std::span(static_cast<float*>(values.data_ptr()), values.numel())) {
    value = static_cast<float>(random_.between(-30'000, 30'000)) / 7001;
  }
  return values.to(dtype);
}

Counts SparseCalls::between(int64_t count, int64_t low, int64_t high) {
  Counts values(count);
  for (int64_t& value : values) value = random_.between(low, high);
  return values;
}

Counts SparseCalls::shuffled(int64_t count) {
  Counts order;
  for (int64_t i = 0; i < count; ++i) order.insert(order.begin() + random_.between(0, i), i);
  return order;
}

std::vector<Tensor> SparseCalls::bucketize() {
  const int64_t features = random_.between(1, 3);
  const int64_t buckets = random_.pick<int64_t>({1, 3, 40});
  const Counts batches = between(features, 1, 9);
  const bool varies = random_.one_in(2);
  const Counts lengths =
      between(varies ? total(batches) : features * batches[0], 0, random_.pick<int64_t>({3, 70}));
  sparse::BucketizeOptions options{.weights = place(floats({total(lengths)}, kFloat32)),
                                   .keep_orig_idx = random_.one_in(3),
                                   .return_bucket_mapping = true};
  if (varies) options.batch_size_per_feature = ints(batches);
  if (random_.one_in(3)) options.total_num_blocks = ints(Counts(features, 2 * buckets));
  for (int64_t i = random_.one_in(3) ? features : 0; i > 0; --i) {
    options.block_bucketize_pos.push_back(ints(complete_sums(between(buckets, 1, 30))));
  }
  const Tensor bags = ints(lengths);
  const Tensor ids = ints(between(total(lengths), -2, 400));
  const auto out = sparse::block_bucketize_sparse_features_inference(
      bags, ids, true, true, ints(between(features, 0, 40)), buckets, options);
  return {out.lengths,
          out.indices,
          *out.weights,
          *out.pos,
          *out.unbucketize_permute,
          *out.bucket_mapping,
          sparse::populate_bucketized_permute(bags, out.lengths, *out.bucket_mapping)};
}

std::vector<Tensor> SparseCalls::permute() {
  const int64_t features = random_.between(1, 40);
  const int64_t batch = random_.pick<int64_t>({1, 1, 5});
  const Counts lengths = between(features * batch, 0, 25);
  const Counts picks = between(random_.between(0, 50), 0, features - 1);
  sparse::PermuteOptions options{
      .weights = place(floats({total(lengths), random_.between(1, 4)}, kFloat16))};
  if (batch == 1 && !random_.one_in(4))
    options.permuted_lengths_sum = total(picked(lengths, picks));
  const std::array in = {ints(picks), ints(lengths), place(iota({total(lengths)}))};
  const sparse::Permuted out =
      batch == 1 && random_.one_in(2)
          ? sparse::permute_1D_sparse_data(in[0], in[1], in[2], options)
          : sparse::permute_2D_sparse_data(in[0], in[1].view({features, batch}), in[2], options);
  return {out.lengths, out.values, *out.weights};
}

std::vector<Tensor> SparseCalls::expand() {
  const Counts lengths = random_.one_in(3) ? between(random_.between(1, 9), 0, 200)
                                           : between(random_.between(1, 90), 0, 9);
  const Counts order = shuffled(std::ssize(lengths));
  const std::array in = {ints(order), ints(complete_sums(lengths)),
                         ints(complete_sums(picked(lengths, order)))};
  return {sparse::invert_permute(in[0]),
          sparse::expand_into_jagged_permute(in[0], in[1], in[2], total(lengths)),
          sparse::offsets_range(in[1], total(lengths) + 3)};
}

std::vector<Tensor> SparseCalls::scan() {
  const int64_t rows = random_.between(1, 3);
  const int64_t length = random_.between(0, random_.pick<int64_t>({40, 1500}));
  const Tensor x = random_.one_in(5) ? place(floats({rows, length}, kFloat16))
                                     : ints(between(rows * length, -9, 99)).view({rows, length});
  const Tensor segments = ints({0, length / 3, length / 3, length});
  return {sparse::asynchronous_complete_cumsum(x), sparse::asynchronous_inclusive_cumsum(x),
          sparse::asynchronous_exclusive_cumsum(x), sparse::segment_sum_csr(rows, segments, x)};
}

std::vector<Tensor> SparseCalls::permute_columns() {
  const Counts widths = between(random_.between(1, 9), 0, random_.pick<int64_t>({5, 200}));
  const Tensor x = place(iota({random_.between(1, 4), total(widths)}));
  const std::array lists = {ints(complete_sums(widths)), ints(shuffled(std::ssize(widths)))};
  return {sparse::permute_pooled_embs(x, lists[0], lists[1], lists[0], lists[1])};
}

std::vector<Tensor> SparseCalls::select() {
  const Counts lengths = between(random_.between(1, 20), 0, 12);
  const Counts picks = between(random_.between(0, 20), 0, std::ssize(lengths) - 1);
  const Counts chosen = picked(lengths, picks);
  const std::array in = {place(iota({total(lengths), random_.between(1, 24)})), ints(picks),
                         ints(lengths), ints(inclusive_sums(lengths)),
                         ints(inclusive_sums(chosen))};
  const sparse::Selected out = sparse::jagged_index_select(in[0], in[2], in[1], total(chosen));
  return {out.values, out.lengths,
          sparse::jagged_index_select_2d_forward(in[0], in[1], in[3], in[4], total(chosen))};
}

std::vector<Tensor> SparseCalls::pad() {
  const Counts max_lengths = between(random_.between(1, 3), 0, 5);
  std::vector<Tensor> offsets;
  int64_t nodes = random_.between(0, 6);
  while (offsets.size() < max_lengths.size()) {
    const Counts sums = complete_sums(between(nodes, 0, 4));
    offsets.push_back(ints(sums));
    nodes = sums.back();
  }
  const int64_t width = random_.pick<int64_t>({1, 3, 8, 70});
  const Tensor values = place(floats({nodes, width}, random_.pick<DType>({kFloat16, kFloat64})));
  const Tensor dense = sparse::jagged_to_padded_dense(values, offsets, max_lengths, 1.5);
  return {dense, sparse::dense_to_jagged(place(dense.to(Device())), offsets, nodes + 2)};
}

std::vector<Tensor> SparseCalls::check_bounds() {
  const Counts batches = between(random_.between(1, 4), 0, 20);
  Counts sums = complete_sums(between(total(batches), 0, 9));
  const Tensor ids = ints(between(sums.back(), -2, 32));
  if (random_.one_in(2)) sums[random_.bits() % sums.size()] += 5;
  const std::array in = {ints(between(std::ssize(batches), 28, 32)), ints(sums), ints({7}, kInt64)};
  sparse::bounds_check_indices(in[0], ids, in[1], sparse::BoundsCheckMode::kWarning, in[2],
                               {.B_offsets = ints(complete_sums(batches))});
  return {ids, in[1], in[2]};
}

std::vector<Tensor> SparseCalls::quantize() {
  const int64_t bits = random_.pick<int64_t>({2, 4, 8});
  const Dims shape = {random_.between(1, 19), 16 / bits * random_.between(1, 20)};
  const Tensor x = place(floats(shape, random_.pick<DType>({kFloat32, kFloat16, kBFloat16})));
  const Tensor bytes = sparse::FloatOrHalfToFused8BitRowwiseQuantized(x);
  const Tensor codes = sparse::FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(x, bits);
  using enum sparse::SparseType;
  const auto type = random_.pick<sparse::SparseType>({kFp32, kFp16, kBf16});
  return {
      bytes, codes, sparse::Fused8BitRowwiseQuantizedToFloatOrHalf(place(bytes.to(Device())), type),
      sparse::FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(place(codes.to(Device())), bits, type)};
}

Tensor SparseCalls::table(sparse::SparseType type, int64_t rows, int64_t width, int64_t alignment) {
  using enum sparse::SparseType;
  const auto own = static_cast<tasks::RowType>(type);
  const int64_t size = tasks::row_bytes(own, width);
  const Tensor bytes = empty({rows, round_up(size, alignment)}, kUInt8);
  for (uint8_t& byte : std::span(static_cast<uint8_t*>(bytes.data_ptr()), bytes.numel()))
    byte = random_.bits();
  if (tasks::is_quantized(own)) {
    copy(bytes.slice(1, 0, 4), as_bytes(floats({rows, 2}, kFloat16)));
  } else if (type != kFp8) {
    copy(bytes.slice(1, 0, size),
         as_bytes(floats({rows, width},
                         type == kFp32 ? kFloat32 : (type == kFp16 ? kFloat16 : kBFloat16))));
  }
  return bytes.view({-1});
}

std::vector<Tensor> SparseCalls::look_up() {
  using enum sparse::SparseType;
  const auto mode = static_cast<sparse::PoolingMode>(random_.between(0, 2));
  const bool pools = mode != sparse::PoolingMode::kNone;
  // With more features than lanes, it takes a loop to find where a table ends.
  const int64_t features = random_.one_in(24) ? 35 : random_.between(1, 3);
  const int64_t rows = random_.between(1, 9);
  sparse::LookupOptions options{.output_dtype = random_.pick<sparse::SparseType>(
                                    {kFp32, kFp16, kBf16, pools ? kInt8 : kInt4}),
                                .row_alignment = random_.pick<int64_t>({1, 16}),
                                .fp8_exponent_bits = 4,
                                .fp8_exponent_bias = 7};
  const Counts types =
      options.output_dtype == kInt4 ? Counts(features, 3) : between(features, 0, 6);
  Counts widths = between(features, 1, random_.pick<int64_t>({20, 300}));
  if (!pools) widths.assign(features, widths[0]);
  std::vector<Tensor> tables;
  Counts starts = {0};
  for (int64_t t = 0; t < features; ++t) {
    tables.push_back(
        table(static_cast<sparse::SparseType>(types[t]), rows, widths[t], *options.row_alignment));
    starts.push_back(starts.back() + tables.back().numel());
  }
  starts.pop_back();
  Counts lengths = between(features * random_.between(0, 7), 0, pools ? 11 : 3);
  if (!lengths.empty() && random_.one_in(3)) lengths.back() = random_.between(30, 110);
  const Counts offsets = complete_sums(lengths);
  if (random_.one_in(2)) options.indice_weights = place(floats({offsets.back()}, kFloat32));
  const sparse::PackedTables packed{place(cat(tables)),
                                    empty({0}, kUInt8),
                                    ints(Counts(features, 0)),
                                    ints(starts, kInt64),
                                    ints(types, kUInt8),
                                    ints(complete_sums(widths), kInt32),
                                    total(widths),
                                    widths[0]};
  const Tensor ids = ints(between(offsets.back(), -1, rows - 1));
  return {sparse::int_nbit_split_embedding_codegen_lookup_function(packed, ids, ints(offsets), mode,
                                                                   options)};
}

}  // namespace restride::test
