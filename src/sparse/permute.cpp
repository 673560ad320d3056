// Ops that reorder segments.

#include "restride/ops/ops.h"
#include "sparse/common_tasks.h"

namespace restride::sparse {
namespace {

using tasks::Rule;

struct Picking {
  const Tensor& picks;
  Rule pick_rule{};
  std::optional<int64_t> hint;
  Rule hint_rule{};
};

/// The segments that the picks choose. The call waits for their total if there is no hint.
class Picked {
 public:
  /// `from` has the offsets of the input's `rows`. `lengths` gets those of the chosen segments.
  Picked(TaskCall& call, const Picking& picking, Tensor from, int64_t rows, const Tensor* lengths)
      : call_(call),
        picks_(picking.picks),
        from_(std::move(from)),
        to_(offsets_of(call,
                       {.values = from_,
                        .most = rows,
                        .picks = &picks_,
                        .are_differences = true,
                        .pick_rule = picking.pick_rule},
                       {picking.hint, picking.hint_rule}, lengths)),
        total_(picking.hint ? *picking.hint : call.fetch_last(to_)) {}

  Tensor take(const Tensor& values) const {
    Dims shape = values.shape();
    shape[0] = total_;
    Tensor out = call_.result(shape, values.dtype());
    copy_segments(call_, call_.read_ints(picks_), call_.read_boundaries(from_),
                  call_.read_boundaries(to_), values, out);
    return out;
  }

 private:
  TaskCall& call_;
  const Tensor& picks_;
  Tensor from_;
  Tensor to_;
  int64_t total_;
};

Permuted permute_sparse_data(const char* op, bool by_rows, const Tensor& permute,
                             const Tensor& lengths, const Tensor& values,
                             const PermuteOptions& options, Where where) {
  TaskCall call(op, where,
                {{"permute", permute},
                 {"lengths", lengths},
                 {"values", values},
                 {"weights", options.weights}});
  call.check_ints({{"permute", permute}, {"lengths", lengths}});
  if (by_rows) call.check_ndim({"lengths", lengths}, 2);
  RESTRIDE_CHECK(values.ndim() > 0, "{}: values has no dimensions; it needs at least one", op);
  const int64_t count = values.shape()[0];
  call.check_one_each({"weights", options.weights}, count, "values");

  const int64_t picks = permute.numel();
  const Tensor new_lengths =
      call.result(by_rows ? Dims{picks, lengths.shape()[1]} : Dims{picks}, lengths.dtype());
  call.check_hint("permuted_lengths_sum", options.permuted_lengths_sum);
  const Picked picked(
      call, {permute, Rule::kPermute, options.permuted_lengths_sum, Rule::kPermutedSumHint},
      by_rows ? offsets_of_rows(call, lengths, lengths.shape()[0], count)
              : offsets_of(call, {lengths, count}, {count}),
      count, by_rows ? nullptr : &new_lengths);
  if (by_rows) {
    copy_segments(call, call.read_ints(permute), {.count = lengths.shape()[0] + 1},
                  {.count = picks + 1}, lengths, new_lengths);
  }
  Permuted result{new_lengths, picked.take(values)};
  if (options.weights) result.weights = picked.take(*options.weights);
  return result;
}

void check_picks(TaskCall& call, const Tensor& picks, tasks::Boundaries from, tasks::Boundaries to,
                 Rule rule) {
  const tasks::Grid grid = grid_of_checks(call, picks.numel());
  call.run(tasks::CheckPicks{call.read_ints(picks), from, to, rule, grid}, grid.count,
           32 * grid.total);
}

}  // namespace

Permuted permute_1D_sparse_data(const Tensor& permute, const Tensor& lengths, const Tensor& values,
                                const PermuteOptions& options, Where where) {
  return permute_sparse_data("permute_1D_sparse_data", /*by_rows=*/false, permute, lengths, values,
                             options, where);
}

Permuted permute_2D_sparse_data(const Tensor& permute, const Tensor& lengths, const Tensor& values,
                                const PermuteOptions& options, Where where) {
  return permute_sparse_data("permute_2D_sparse_data", /*by_rows=*/true, permute, lengths, values,
                             options, where);
}

Selected jagged_index_select(const Tensor& values, const Tensor& lengths, const Tensor& indices,
                             std::optional<int64_t> num_dense_output_rows, Where where) {
  TaskCall call("jagged_index_select", where,
                {{"values", values}, {"lengths", lengths}, {"indices", indices}});
  call.check_ints({{"lengths", lengths}, {"indices", indices}});
  call.check_ndim({"values", values}, 2);
  const int64_t rows = values.shape()[0];
  const Tensor new_lengths = call.result({indices.numel()}, lengths.dtype());
  call.check_hint("num_dense_output_rows", num_dense_output_rows);
  const Picked picked(call,
                      {indices, Rule::kSelected, num_dense_output_rows, Rule::kOutputRowsHint},
                      offsets_of(call, {lengths, rows}, {rows}), rows, &new_lengths);
  return {picked.take(values), new_lengths};
}

Tensor jagged_index_select_2d_forward(const Tensor& values, const Tensor& indices,
                                      const Tensor& input_offsets, const Tensor& output_offsets,
                                      int64_t num_dense_output_rows, Where where) {
  TaskCall call("jagged_index_select_2d_forward", where,
                {{"values", values},
                 {"indices", indices},
                 {"input_offsets", input_offsets},
                 {"output_offsets", output_offsets}});
  call.check_ints(
      {{"indices", indices}, {"input_offsets", input_offsets}, {"output_offsets", output_offsets}});
  call.check_ndim({"values", values}, 2);
  call.check_size("num_dense_output_rows", num_dense_output_rows);
  call.check_one_each({"output_offsets", output_offsets}, indices.numel(), "indices");
  call.check_ndim({"output_offsets", output_offsets}, 1);
  const auto boundaries = [&](const Tensor& sums) {
    return tasks::Boundaries{
        .offsets = call.read_ints(sums), .count = sums.numel() + 1, .omits_zero = true};
  };
  check_offsets(call, {.offsets = boundaries(input_offsets), .most = values.shape()[0]});
  check_offsets(call, {.offsets = boundaries(output_offsets),
                       .most = kMaxElements,
                       .last = num_dense_output_rows,
                       .last_rule = Rule::kOutputRowsHint});
  check_picks(call, indices, boundaries(input_offsets), boundaries(output_offsets),
              Rule::kSelected);
  Tensor out = call.result({num_dense_output_rows, values.shape()[1]}, values.dtype());
  copy_segments(call, call.read_ints(indices), boundaries(input_offsets),
                boundaries(output_offsets), values, out);
  return out;
}

Tensor permute_pooled_embs(const Tensor& pooled_embs, const Tensor& offset_dim_list,
                           const Tensor& permute_list, const Tensor& inv_offset_dim_list,
                           const Tensor& inv_permute_list, Where where) {
  TaskCall call("permute_pooled_embs", where,
                {{"pooled_embs", pooled_embs},
                 {"offset_dim_list", offset_dim_list},
                 {"permute_list", permute_list},
                 {"inv_offset_dim_list", inv_offset_dim_list},
                 {"inv_permute_list", inv_permute_list}});
  Tensor out = call.result(pooled_embs.shape(), pooled_embs.dtype());
  if (out.numel() == 0) return out;
  RESTRIDE_CHECK(out.ndim() >= 2,
                 "permute_pooled_embs: pooled_embs must be at least a 2-D tensor, but has shape {}",
                 to_string(out.shape()));
  call.check_ints({{"offset_dim_list", offset_dim_list}, {"permute_list", permute_list}});
  call.check_one_each({"offset_dim_list", offset_dim_list}, permute_list.numel() + 1,
                      "boundaries of permute_list's blocks");
  const int64_t width = out.shape()[1];
  check_offsets(call,
                {.offsets = call.read_boundaries(offset_dim_list), .most = width, .last = width});
  const Tensor to = offsets_of(
      call,
      {.values = offset_dim_list, .most = width, .picks = &permute_list, .are_differences = true},
      {width, Rule::kBlocksWidth});
  copy_segments(call, call.read_ints(permute_list), call.read_boundaries(offset_dim_list),
                call.read_boundaries(to), pooled_embs, out, /*dim=*/1);
  return out;
}

Tensor invert_permute(const Tensor& permute, Where where) {
  TaskCall call("invert_permute", where, {{"permute", permute}});
  call.check_ints({{"permute", permute}});
  call.check_counts_to({"permute", permute}, permute.numel());
  Tensor out = call.result(permute.shape(), permute.dtype());
  const tasks::Grid grid = call.grid(out.numel(), 16);
  fill(out, -1);
  // Threads that scatter into the same lines take them from each other, unless those are too many
  // to be cached anyway.
  const int64_t scattered_bytes = out.nbytes() > 8 * kMiB ? 2 * out.nbytes() : 0;
  call.run(tasks::InvertPicks{call.read_ints(permute), call.write_ints(out), grid}, grid.count,
           scattered_bytes);
  call.run(tasks::InvertPicks{call.read_ints(permute), call.read_ints(out), grid,
                              /*is_second_pass=*/true},
           grid.count, scattered_bytes);
  return out;
}

Tensor expand_into_jagged_permute(const Tensor& permute, const Tensor& input_offset,
                                  const Tensor& output_offset, int64_t output_size, Where where) {
  const std::initializer_list<Named> inputs = {
      {"permute", permute}, {"input_offset", input_offset}, {"output_offset", output_offset}};
  TaskCall call("expand_into_jagged_permute", where, inputs);
  call.check_ints(inputs);
  for (const Named input : inputs) call.check_ndim(input, 1);
  RESTRIDE_CHECK(permute.numel() > 0,
                 "expand_into_jagged_permute: permute is empty; it needs a segment");
  call.check_one_each({"input_offset", input_offset}, permute.numel() + 1,
                      "boundaries of permute's segments");
  call.check_one_each({"output_offset", output_offset}, permute.numel() + 1,
                      "boundaries of permute's segments");
  call.check_size("output_size", output_size);
  check_offsets(call, {.offsets = call.read_boundaries(output_offset),
                       .most = kMaxElements,
                       .starts_at_zero = true,
                       .last = output_size,
                       .last_rule = Rule::kOutputSizeHint});
  check_picks(call, permute, {.count = input_offset.numel()}, {}, Rule::kPermute);
  Tensor out = call.result({output_size}, input_offset.dtype());
  const tasks::Grid grid = call.grid(output_size, itemsize(out.dtype()));
  tasks::Boundaries to = call.read_boundaries(output_offset);
  --to.count;
  call.run(tasks::CountSegments{call.read_ints(permute), call.read_boundaries(input_offset), to,
                                call.write_ints(out), grid},
           grid.count, out.nbytes());
  return out;
}

}  // namespace restride::sparse
