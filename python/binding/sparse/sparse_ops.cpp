// The arguments have the names and defaults of FBGEMM's schemas, also those that only tune its
// kernels and are not read here.

#include <algorithm>
#include <array>

#include "binding/sparse/sparse_arguments.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;
using Arg = nb::handle;

nb::tuple bucketize(bool is_inference, Arg lengths, Arg indices, bool bucketize_pos, bool sequence,
                    Arg block_sizes, Arg my_size, Arg weights, Arg batch_sizes, Arg bounds,
                    bool return_mapping, bool keep_ids, Arg num_blocks, Arg keep_ids_by_feature) {
  SparseCall call(is_inference ? "block_bucketize_sparse_features_inference"
                               : "block_bucketize_sparse_features");
  const std::array in = {call.tensor(lengths), call.tensor(indices), call.tensor(block_sizes)};
  const int64_t size = call.number("my_size", my_size);
  const sparse::BucketizeOptions options{call.optional(weights),
                                         call.optional(batch_sizes),
                                         call.list("block_bucketize_pos", bounds),
                                         keep_ids,
                                         call.optional(num_blocks),
                                         call.optional(keep_ids_by_feature),
                                         return_mapping};
  const sparse::Bucketized out = without_gil([&] {
    return is_inference ? sparse::block_bucketize_sparse_features_inference(
                              in[0], in[1], bucketize_pos, sequence, in[2], size, options)
                        : sparse::block_bucketize_sparse_features(in[0], in[1], bucketize_pos,
                                                                  sequence, in[2], size, options);
  });
  nb::list results;
  for (const std::optional<Tensor>& result :
       {{out.lengths}, {out.indices}, out.weights, out.pos, out.unbucketize_permute}) {
    results.append(call.give(result));
  }
  if (is_inference) results.append(call.give(out.bucket_mapping));
  return nb::tuple(results);
}

/// An op from tensors alone to one tensor.
template <class Op, class... Names>
void def_plain(nb::module_& module, const char* name, Op op, const char* doc,
               const Names&... names) {
  module.def(
      name,
      [name, op](std::conditional_t<true, Arg, Names>... objects) {
        SparseCall call(name);
        const std::array in = {call.tensor(objects)...};
        return call.give(without_gil([&] {
          return std::apply([&](const auto&... each) { return op(each..., Where::current()); }, in);
        }));
      },
      names..., doc);
}

/// The same with a last argument that is a number.
template <class Op, class... Names>
void def_sized(nb::module_& module, const char* name, Op op, const char* doc, const char* size_name,
               const Names&... names) {
  module.def(
      name,
      [name, op, size_name](std::conditional_t<true, Arg, Names>... objects, Arg number) {
        SparseCall call(name);
        const std::array in = {call.tensor(objects)...};
        const int64_t size = call.number(size_name, number);
        return call.give(without_gil([&] {
          return std::apply(
              [&](const auto&... each) { return op(each..., size, Where::current()); }, in);
        }));
      },
      names..., nb::arg(size_name), doc);
}

void bind_bucketize(nb::module_& module) {
  module.def(
      "block_bucketize_sparse_features",
      [](Arg lengths, Arg indices, bool bucketize_pos, bool sequence, Arg block_sizes, Arg my_size,
         Arg weights, Arg batch_sizes, Arg /*max_B*/, Arg bounds, bool keep_ids, Arg num_blocks,
         Arg keep_ids_by_feature) {
        return bucketize(false, lengths, indices, bucketize_pos, sequence, block_sizes, my_size,
                         weights, batch_sizes, bounds, false, keep_ids, num_blocks,
                         keep_ids_by_feature);
      },
      "lengths"_a, "indices"_a, "bucketize_pos"_a, "sequence"_a, "block_sizes"_a, "my_size"_a,
      "weights"_a = nb::none(), "batch_size_per_feature"_a = nb::none(), "max_B"_a = -1,
      "block_bucketize_pos"_a = nb::none(), "keep_orig_idx"_a = false,
      "total_num_blocks"_a = nb::none(), "keep_orig_idx_per_feature"_a = nb::none(),
      "Sorts ids into buckets: lengths, ids, weights, places in the old bags, and new positions.");
  module.def(
      "block_bucketize_sparse_features_inference",
      [](Arg lengths, Arg indices, bool bucketize_pos, bool sequence, Arg block_sizes, Arg my_size,
         Arg weights, Arg batch_sizes, Arg /*max_B*/, Arg bounds, bool return_mapping,
         bool keep_ids, Arg num_blocks, Arg keep_ids_by_feature) {
        return bucketize(true, lengths, indices, bucketize_pos, sequence, block_sizes, my_size,
                         weights, batch_sizes, bounds, return_mapping, keep_ids, num_blocks,
                         keep_ids_by_feature);
      },
      "lengths"_a, "indices"_a, "bucketize_pos"_a, "sequence"_a, "block_sizes"_a, "my_size"_a,
      "weights"_a = nb::none(), "batch_size_per_feature"_a = nb::none(), "max_B"_a = -1,
      "block_bucketize_pos"_a = nb::none(), "return_bucket_mapping"_a = false,
      "keep_orig_idx"_a = false, "total_num_blocks"_a = nb::none(),
      "keep_orig_idx_per_feature"_a = nb::none(),
      "As block_bucketize_sparse_features, and also gives each id's bucket.");
  def_plain(module, "populate_bucketized_permute", sparse::populate_bucketized_permute,
            "Each id's new position, from its bucket.", "lengths"_a, "bucketized_lengths"_a,
            "bucket_mapping"_a);
}

void bind_permutes(nb::module_& module) {
  for (const auto& entry : {std::pair("permute_1D_sparse_data", &sparse::permute_1D_sparse_data),
                            std::pair("permute_2D_sparse_data", &sparse::permute_2D_sparse_data)}) {
    module.def(
        entry.first,
        [entry](Arg permute, Arg lengths, Arg values, Arg weights, Arg sum) {
          SparseCall call(entry.first);
          const std::array in = {call.tensor(permute), call.tensor(lengths), call.tensor(values)};
          const sparse::PermuteOptions options{call.optional(weights),
                                               call.optional_number("permuted_lengths_sum", sum)};
          const sparse::Permuted out = without_gil(
              [&] { return entry.second(in[0], in[1], in[2], options, Where::current()); });
          return nb::make_tuple(call.give(out.lengths), call.give(out.values),
                                call.give(out.weights));
        },
        "permute"_a, "lengths"_a, "values"_a, "weights"_a = nb::none(),
        "permuted_lengths_sum"_a = nb::none(),
        "Output segment i is input segment permute[i]: lengths, values and weights.");
  }
  def_plain(module, "invert_permute", sparse::invert_permute, "The inverse permutation.",
            "permute"_a);
  def_sized(module, "expand_into_jagged_permute", sparse::expand_into_jagged_permute,
            "Segment i counts up from input_offset[permute[i]].", "output_size", "permute"_a,
            "input_offset"_a, "output_offset"_a);
  def_plain(module, "permute_pooled_embs", sparse::permute_pooled_embs,
            "Reorders blocks of columns.", "pooled_embs"_a, "offset_dim_list"_a, "permute_list"_a,
            "inv_offset_dim_list"_a, "inv_permute_list"_a);
}

void bind_scans(nb::module_& module) {
  def_plain(module, "asynchronous_complete_cumsum", sparse::asynchronous_complete_cumsum,
            "Running sums from 0 to the total: [2, 0, 3] gives [0, 2, 2, 5].", "t_in"_a);
  def_plain(module, "asynchronous_inclusive_cumsum", sparse::asynchronous_inclusive_cumsum,
            "Running sums that include each element: [2, 0, 3] gives [2, 2, 5].", "t_in"_a);
  def_plain(module, "asynchronous_exclusive_cumsum", sparse::asynchronous_exclusive_cumsum,
            "The sum before each element: [2, 0, 3] gives [0, 2, 2].", "t_in"_a);
  module.def(
      "segment_sum_csr",
      [](Arg batch_size, Arg csr_seg, Arg values) {
        SparseCall call("segment_sum_csr");
        const std::array in = {call.tensor(csr_seg), call.tensor(values)};
        const int64_t size = call.number("batch_size", batch_size);
        return call.give(without_gil([&] { return sparse::segment_sum_csr(size, in[0], in[1]); }));
      },
      "batch_size"_a, "csr_seg"_a, "values"_a,
      "The sum of each segment, whose offsets count batches of values.");
  def_sized(module, "offsets_range", sparse::offsets_range, "Each position's place in its segment.",
            "range_size", "offsets"_a);
}

void bind_jagged(nb::module_& module) {
  module.def(
      "jagged_index_select",
      [](Arg values, Arg lengths, Arg indices, Arg num_rows) {
        SparseCall call("jagged_index_select");
        const std::array in = {call.tensor(values), call.tensor(lengths), call.tensor(indices)};
        const std::optional<int64_t> rows = call.optional_number("num_dense_output_rows", num_rows);
        const sparse::Selected out =
            without_gil([&] { return sparse::jagged_index_select(in[0], in[1], in[2], rows); });
        return nb::list(nb::make_tuple(call.give(out.values), call.give(out.lengths)));
      },
      "values"_a, "lengths"_a, "indices"_a, "num_dense_output_rows"_a = nb::none(),
      "The chosen segments: values and lengths.");
  def_sized(module, "jagged_index_select_2d_forward", sparse::jagged_index_select_2d_forward,
            "The chosen segments' values. The offsets are inclusive sums.", "num_dense_output_rows",
            "values"_a, "indices"_a, "input_offsets"_a, "output_offsets"_a);
  module.def(
      "jagged_to_padded_dense",
      [](Arg values, Arg offsets, Arg max_lengths, Arg padding_value) {
        constexpr std::string_view kOp = "jagged_to_padded_dense";
        SparseCall call(kOp);
        const Tensor in = call.tensor(values);
        const std::vector<Tensor> levels = call.list("offsets", offsets);
        const std::vector<int64_t> lengths = to_ints(kOp, "max_lengths", max_lengths);
        const Scalar padding = to_scalar(kOp, padding_value);
        return call.give(without_gil(
            [&] { return sparse::jagged_to_padded_dense(in, levels, lengths, padding); }));
      },
      "values"_a, "offsets"_a, "max_lengths"_a, "padding_value"_a = 0,
      "Pads or cuts each segment to its level's length.");
  module.def(
      "dense_to_jagged",
      [](Arg dense, Arg offsets, Arg total) {
        SparseCall call("dense_to_jagged");
        const Tensor in = call.tensor(dense);
        const nb::list objects(to_tensor_items("dense_to_jagged", "x_offsets", offsets));
        const std::vector<Tensor> levels = call.list("x_offsets", objects);
        const std::optional<int64_t> rows = call.optional_number("total_L", total);
        return nb::make_tuple(
            call.give(without_gil([&] { return sparse::dense_to_jagged(in, levels, rows); })),
            objects);
      },
      "dense"_a, "x_offsets"_a, "total_L"_a = nb::none(),
      "The values without their padding, and the offsets.");
}

void bind_quantize(nb::module_& module) {
  constexpr const char* kToBytes = "Each row as bytes, then a float32 scale and bias.";
  constexpr const char* kToBits =
      "Each row as codes of 2, 4 or 8 bits, then a float16 scale and bias.";
  constexpr const char* kToFloats = "The values of quantized rows.";
  def_plain(module, "FloatToFused8BitRowwiseQuantized", sparse::FloatToFused8BitRowwiseQuantized,
            kToBytes, "t"_a);
  def_plain(module, "HalfToFused8BitRowwiseQuantized", sparse::HalfToFused8BitRowwiseQuantized,
            kToBytes, "t"_a);
  def_plain(module, "FloatOrHalfToFused8BitRowwiseQuantized",
            sparse::FloatOrHalfToFused8BitRowwiseQuantized, kToBytes, "t"_a);
  def_plain(module, "Fused8BitRowwiseQuantizedToFloat", sparse::Fused8BitRowwiseQuantizedToFloat,
            kToFloats, "input"_a);
  def_plain(module, "Fused8BitRowwiseQuantizedToHalf", sparse::Fused8BitRowwiseQuantizedToHalf,
            kToFloats, "input"_a);
  def_sized(module, "FloatToFusedNBitRowwiseQuantizedSBHalf",
            sparse::FloatToFusedNBitRowwiseQuantizedSBHalf, kToBits, "bit_rate", "input"_a);
  def_sized(module, "HalfToFusedNBitRowwiseQuantizedSBHalf",
            sparse::HalfToFusedNBitRowwiseQuantizedSBHalf, kToBits, "bit_rate", "input"_a);
  def_sized(module, "FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf",
            sparse::FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf, kToBits, "bit_rate", "input"_a);
  def_sized(module, "FusedNBitRowwiseQuantizedSBHalfToFloat",
            sparse::FusedNBitRowwiseQuantizedSBHalfToFloat, kToFloats, "bit_rate", "input"_a);
  def_sized(module, "FusedNBitRowwiseQuantizedSBHalfToHalf",
            sparse::FusedNBitRowwiseQuantizedSBHalfToHalf, kToFloats, "bit_rate", "input"_a);
  module.def(
      "Fused8BitRowwiseQuantizedToFloatOrHalf",
      [](Arg input, Arg output_dtype, bool is_last, bool is_wide) {
        SparseCall call("Fused8BitRowwiseQuantizedToFloatOrHalf");
        const Tensor in = call.tensor(input);
        const sparse::SparseType type = call.type("output_dtype", output_dtype);
        return call.give(without_gil([&] {
          return sparse::Fused8BitRowwiseQuantizedToFloatOrHalf(in, type, is_last, is_wide);
        }));
      },
      "input"_a, "output_dtype"_a = 0, "scale_bias_last"_a = true,
      "quant_padding_float_type"_a = true, kToFloats);
  module.def(
      "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf",
      [](Arg input, Arg bit_rate, Arg output_dtype, bool is_last) {
        SparseCall call("FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf");
        const Tensor in = call.tensor(input);
        const int64_t bits = call.number("bit_rate", bit_rate);
        const sparse::SparseType type = call.type("output_dtype", output_dtype);
        return call.give(without_gil([&] {
          return sparse::FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(in, bits, type, is_last);
        }));
      },
      "input"_a, "bit_rate"_a, "output_dtype"_a = 0, "scale_bias_last"_a = true, kToFloats);
}

void bounds_check(Arg rows_per_table, Arg indices, Arg offsets, Arg mode, Arg warning, Arg weights,
                  Arg first_bags, Arg /*max_B*/, Arg /*b_t_map*/, Arg /*info_B_num_bits*/,
                  Arg /*info_B_mask*/, Arg /*bounds_check_version*/, bool /*prefetch_pipeline*/) {
  using enum sparse::BoundsCheckMode;
  // The last three choose another kernel in FBGEMM.
  constexpr std::array kModes = {kFatal, kWarning, kIgnore, kNone, kIgnore, kWarning, kFatal};
  SparseCall call("bounds_check_indices");
  // Autograd must not hear of it: an earlier forward pass may have saved the same ids.
  const std::array in = {call.tensor(rows_per_table), call.tensor(indices, Use::kRaw),
                         call.tensor(offsets, Use::kRaw), call.tensor(warning, Use::kRaw)};
  const sparse::BoundsCheckMode own =
      kModes[call.code("bounds_check_mode", mode, kModes.size() - 1)];
  const sparse::BoundsCheckOptions options{call.optional(weights), call.optional(first_bags)};
  without_gil([&] { sparse::bounds_check_indices(in[0], in[1], in[2], own, in[3], options); });
}

constexpr const char* kLookup = "int_nbit_split_embedding_codegen_lookup_function";

nb::object lookup(Arg dev_weights, Arg uvm_weights, Arg placements, Arg weights_offsets, Arg types,
                  Arg columns, Arg total_width, Arg int2_width, Arg int4_width, Arg int8_width,
                  Arg float16_width, Arg float32_width, Arg indices, Arg offsets, Arg pooling_mode,
                  Arg weights, Arg output_dtype, Arg cache_weights, Arg cache_locations,
                  Arg row_alignment, Arg float8_width, Arg exponent_bits, Arg exponent_bias) {
  SparseCall call(kLookup);
  const std::array in = {call.tensor(indices), call.tensor(offsets)};
  for (const auto& [name, cache] : {std::pair("lxu_cache_weights", cache_weights),
                                    std::pair("lxu_cache_locations", cache_locations)}) {
    RESTRIDE_CHECK(cache.is_none() || call.tensor(cache).numel() == 0,
                   "{}: {} is not empty; restride does not serve the UVM cache", kLookup, name);
  }
  int64_t max_width = 0;
  for (const Arg width :
       {int2_width, int4_width, int8_width, float16_width, float32_width, float8_width}) {
    max_width = std::max(max_width, call.optional_number("a max_..._D", width).value_or(0));
  }
  const sparse::PackedTables tables{call.tensor(dev_weights),
                                    call.tensor(uvm_weights),
                                    call.tensor(placements),
                                    call.tensor(weights_offsets),
                                    call.tensor(types),
                                    call.tensor(columns),
                                    call.number("total_D", total_width),
                                    max_width};
  const sparse::PoolingMode mode = call.pooling("pooling_mode", pooling_mode);
  const sparse::LookupOptions options{
      call.optional(weights), call.type("output_dtype", output_dtype),
      call.optional_number("row_alignment", row_alignment),
      call.optional_number("fp8_exponent_bits", exponent_bits).value_or(-1),
      call.optional_number("fp8_exponent_bias", exponent_bias).value_or(-1)};
  return call.give(without_gil([&] {
    return sparse::int_nbit_split_embedding_codegen_lookup_function(tables, in[0], in[1], mode,
                                                                    options);
  }));
}

}  // namespace

void bind_sparse_ops(nb::module_& module) {
  bind_bucketize(module);
  bind_permutes(module);
  bind_scans(module);
  bind_jagged(module);
  bind_quantize(module);
  module.def("bounds_check_indices", bounds_check, "rows_per_table"_a, "indices"_a, "offsets"_a,
             "bounds_check_mode"_a, "warning"_a, "weights"_a = nb::none(),
             "B_offsets"_a = nb::none(), "max_B"_a = -1, "b_t_map"_a = nb::none(),
             "info_B_num_bits"_a = -1, "info_B_mask"_a = -1, "bounds_check_version"_a = 1,
             "prefetch_pipeline"_a = false,
             "Refuses bad ids and offsets, or repairs them in place.");
  module.def(kLookup, lookup, "dev_weights"_a, "uvm_weights"_a, "weights_placements"_a,
             "weights_offsets"_a, "weights_tys"_a, "D_offsets"_a, "total_D"_a, "max_int2_D"_a,
             "max_int4_D"_a, "max_int8_D"_a, "max_float16_D"_a, "max_float32_D"_a, "indices"_a,
             "offsets"_a, "pooling_mode"_a, "indice_weights"_a.none(), "output_dtype"_a = 1,
             "lxu_cache_weights"_a = nb::none(), "lxu_cache_locations"_a = nb::none(),
             "row_alignment"_a = nb::none(), "max_float8_D"_a.none() = 0,
             "fp8_exponent_bits"_a.none() = -1, "fp8_exponent_bias"_a.none() = -1,
             "Looks ids up in packed tables, and pools their rows.");
}

}  // namespace restride::python
