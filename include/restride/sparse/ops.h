#pragma once

// FBGEMM's sparse ops, with its names, arguments and results on the CPU; docs/reference/sparse.md
// has their contracts. Ids, lengths and offsets are int32 or int64, and every input may have any
// strides.
//
// An op runs on the current stream of its inputs' device, which they must share. It blocks the host
// only to learn a result's size, which a size argument saves. Bad values in a tensor never lead out
// of bounds. They throw ValueError on the CPU, and wherever the op blocks; otherwise a later
// synchronization throws DeviceError.

#include <optional>
#include <vector>

#include "restride/runtime/tensor.h"

// NOLINTBEGIN(readability-identifier-naming): the names are FBGEMM's
namespace restride::sparse {

struct BucketizeOptions {
  std::optional<Tensor> weights{};
  std::optional<Tensor> batch_size_per_feature{};
  /// For each feature, `my_size + 1` bounds.
  std::vector<Tensor> block_bucketize_pos{};
  bool keep_orig_idx = false;
  std::optional<Tensor> total_num_blocks{};
  std::optional<Tensor> keep_orig_idx_per_feature{};
  /// Only for the inference form.
  bool return_bucket_mapping = false;
};

/// Bucket-major, and in each bucket in the order of the input.
struct Bucketized {
  Tensor lengths;
  Tensor indices;
  std::optional<Tensor> weights{};
  /// Each id's place in its old bag.
  std::optional<Tensor> pos{};
  /// For each input id, its position in `indices`, and its bucket.
  std::optional<Tensor> unbucketize_permute{};
  std::optional<Tensor> bucket_mapping{};
};

RESTRIDE_API Bucketized block_bucketize_sparse_features(const Tensor& lengths,
                                                        const Tensor& indices, bool bucketize_pos,
                                                        bool sequence, const Tensor& block_sizes,
                                                        int64_t my_size,
                                                        const BucketizeOptions& options = {},
                                                        Where where = Where::current());
RESTRIDE_API Bucketized block_bucketize_sparse_features_inference(
    const Tensor& lengths, const Tensor& indices, bool bucketize_pos, bool sequence,
    const Tensor& block_sizes, int64_t my_size, const BucketizeOptions& options = {},
    Where where = Where::current());
RESTRIDE_API Tensor populate_bucketized_permute(const Tensor& lengths,
                                                const Tensor& bucketized_lengths,
                                                const Tensor& bucket_mapping,
                                                Where where = Where::current());

struct PermuteOptions {
  std::optional<Tensor> weights{};
  std::optional<int64_t> permuted_lengths_sum{};
};

struct Permuted {
  Tensor lengths;
  Tensor values;
  std::optional<Tensor> weights{};
};

/// Output segment i is input segment permute[i], which may repeat or omit some. In two dimensions a
/// segment is a row of `lengths`.
RESTRIDE_API Permuted permute_1D_sparse_data(const Tensor& permute, const Tensor& lengths,
                                             const Tensor& values,
                                             const PermuteOptions& options = {},
                                             Where where = Where::current());
RESTRIDE_API Permuted permute_2D_sparse_data(const Tensor& permute, const Tensor& lengths,
                                             const Tensor& values,
                                             const PermuteOptions& options = {},
                                             Where where = Where::current());
RESTRIDE_API Tensor invert_permute(const Tensor& permute, Where where = Where::current());
RESTRIDE_API Tensor expand_into_jagged_permute(const Tensor& permute, const Tensor& input_offset,
                                               const Tensor& output_offset, int64_t output_size,
                                               Where where = Where::current());
/// Reorders blocks of dimension 1. The inverse lists serve only a gradient, and are not read.
RESTRIDE_API Tensor permute_pooled_embs(const Tensor& pooled_embs, const Tensor& offset_dim_list,
                                        const Tensor& permute_list,
                                        const Tensor& inv_offset_dim_list,
                                        const Tensor& inv_permute_list,
                                        Where where = Where::current());

/// Of [2, 0, 3]: [0, 2, 2, 5], [2, 2, 5] and [0, 2, 2]. The complete one takes each row of a matrix
/// by itself, and the others all elements as one.
RESTRIDE_API Tensor asynchronous_complete_cumsum(const Tensor& t_in,
                                                 Where where = Where::current());
RESTRIDE_API Tensor asynchronous_inclusive_cumsum(const Tensor& t_in,
                                                  Where where = Where::current());
RESTRIDE_API Tensor asynchronous_exclusive_cumsum(const Tensor& t_in,
                                                  Where where = Where::current());
/// Sum i is of the elements from `batch_size * csr_seg[i]` to `batch_size * csr_seg[i + 1]`.
RESTRIDE_API Tensor segment_sum_csr(int64_t batch_size, const Tensor& csr_seg, const Tensor& values,
                                    Where where = Where::current());
RESTRIDE_API Tensor offsets_range(const Tensor& offsets, int64_t range_size,
                                  Where where = Where::current());

struct Selected {
  Tensor values;
  Tensor lengths;
};

RESTRIDE_API Selected jagged_index_select(
    const Tensor& values, const Tensor& lengths, const Tensor& indices,
    std::optional<int64_t> num_dense_output_rows = std::nullopt, Where where = Where::current());
/// The offsets are inclusive sums.
RESTRIDE_API Tensor jagged_index_select_2d_forward(const Tensor& values, const Tensor& indices,
                                                   const Tensor& input_offsets,
                                                   const Tensor& output_offsets,
                                                   int64_t num_dense_output_rows,
                                                   Where where = Where::current());
RESTRIDE_API Tensor jagged_to_padded_dense(const Tensor& values, const std::vector<Tensor>& offsets,
                                           const std::vector<int64_t>& max_lengths,
                                           const Scalar& padding_value = 0,
                                           Where where = Where::current());
/// The values. Rows that `dense` has no room for are zeros.
RESTRIDE_API Tensor dense_to_jagged(const Tensor& dense, const std::vector<Tensor>& x_offsets,
                                    std::optional<int64_t> total_L = std::nullopt,
                                    Where where = Where::current());

enum class BoundsCheckMode : uint8_t {
  kFatal,    // throws, so it blocks the host
  kWarning,  // repairs, counts in `warning`, and logs the first
  kIgnore,   // repairs
  kNone,
};

struct BoundsCheckOptions {
  std::optional<Tensor> weights{};
  /// Where each table's bags begin, if their batches differ.
  std::optional<Tensor> B_offsets{};
};

/// Repairs in place: offsets come to rise up to the number of ids, and bad ids become 0.
RESTRIDE_API void bounds_check_indices(const Tensor& rows_per_table, const Tensor& indices,
                                       const Tensor& offsets, BoundsCheckMode mode,
                                       const Tensor& warning,
                                       const BoundsCheckOptions& options = {},
                                       Where where = Where::current());

/// With FBGEMM's codes.
enum class SparseType : uint8_t { kFp32, kFp16, kInt8, kInt4, kInt2, kBf16, kFp8 };
enum class PoolingMode : uint8_t { kSum, kMean, kNone };

/// From float32, float16 or bfloat16. A row is its codes, then its scale and its bias.
RESTRIDE_API Tensor FloatOrHalfToFused8BitRowwiseQuantized(const Tensor& t,
                                                           Where where = Where::current());
RESTRIDE_API Tensor FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(const Tensor& input,
                                                                 int64_t bit_rate,
                                                                 Where where = Where::current());
RESTRIDE_API Tensor Fused8BitRowwiseQuantizedToFloatOrHalf(
    const Tensor& input, SparseType output_dtype = SparseType::kFp32, bool scale_bias_last = true,
    bool quant_padding_float_type = true, Where where = Where::current());
RESTRIDE_API Tensor FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(
    const Tensor& input, int64_t bit_rate, SparseType output_dtype = SparseType::kFp32,
    bool scale_bias_last = true, Where where = Where::current());

/// The same for one dtype.
RESTRIDE_API Tensor FloatToFused8BitRowwiseQuantized(const Tensor& t,
                                                     Where where = Where::current());
RESTRIDE_API Tensor HalfToFused8BitRowwiseQuantized(const Tensor& t,
                                                    Where where = Where::current());
RESTRIDE_API Tensor FloatToFusedNBitRowwiseQuantizedSBHalf(const Tensor& input, int64_t bit_rate,
                                                           Where where = Where::current());
RESTRIDE_API Tensor HalfToFusedNBitRowwiseQuantizedSBHalf(const Tensor& input, int64_t bit_rate,
                                                          Where where = Where::current());
RESTRIDE_API Tensor Fused8BitRowwiseQuantizedToFloat(const Tensor& input,
                                                     Where where = Where::current());
RESTRIDE_API Tensor Fused8BitRowwiseQuantizedToHalf(const Tensor& input,
                                                    Where where = Where::current());
RESTRIDE_API Tensor FusedNBitRowwiseQuantizedSBHalfToFloat(const Tensor& input, int64_t bit_rate,
                                                           Where where = Where::current());
RESTRIDE_API Tensor FusedNBitRowwiseQuantizedSBHalfToHalf(const Tensor& input, int64_t bit_rate,
                                                          Where where = Where::current());

/// Tables as FBGEMM packs them, with an entry for each feature.
struct PackedTables {
  Tensor dev_weights;
  Tensor uvm_weights;
  Tensor weights_placements;
  Tensor weights_offsets;
  Tensor weights_tys;
  Tensor D_offsets;
  int64_t total_D = 0;
  /// The largest of FBGEMM's `max_..._D`. Without pooling, it is every table's width.
  int64_t max_D = 0;
};

struct LookupOptions {
  std::optional<Tensor> indice_weights{};
  SparseType output_dtype = SparseType::kFp16;
  /// 16 on a GPU, and else 1.
  std::optional<int64_t> row_alignment{};
  int64_t fp8_exponent_bits = -1;
  int64_t fp8_exponent_bias = -1;
};

/// [B, total_D], or without pooling [ids, max_D]. The id -1 adds nothing, but counts in a mean.
RESTRIDE_API Tensor int_nbit_split_embedding_codegen_lookup_function(
    const PackedTables& tables, const Tensor& indices, const Tensor& offsets,
    PoolingMode pooling_mode, const LookupOptions& options = {}, Where where = Where::current());

}  // namespace restride::sparse
// NOLINTEND(readability-identifier-naming)
