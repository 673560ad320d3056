// Between jagged and padded tensors.

#include "core/numbers/element.h"
#include "sparse/common_tasks.h"

namespace restride::sparse {
namespace {

void check_levels(TaskCall& call, const char* name, std::span<const Tensor> offsets) {
  RESTRIDE_CHECK(!offsets.empty() && std::ssize(offsets) <= tasks::kMostJaggedLevels,
                 "{}: {} has {} levels; it must have 1 to {}", call.op(), name, offsets.size(),
                 tasks::kMostJaggedLevels);
  for (const Tensor& level : offsets) {
    call.check_ints({{name, level}});
    call.check_ndim({name, level}, 1);
    RESTRIDE_CHECK(level.numel() > 0, "{}: a level of {} is empty; it needs at least the offset 0",
                   call.op(), name);
  }
}

/// Each level's offsets count the next one's nodes, and the last one's the rows.
void check_values(TaskCall& call, std::span<const Tensor> offsets, int64_t rows, tasks::Rule rule) {
  for (size_t d = 0; d < offsets.size(); ++d) {
    const bool is_last = d + 1 == offsets.size();
    check_offsets(call, {.offsets = call.read_boundaries(offsets[d]),
                         .most = is_last ? rows : offsets[d + 1].numel() - 1,
                         .range_rule = is_last ? rule : tasks::Rule::kOffset});
  }
}

tasks::JaggedShape shape_of(TaskCall& call, std::span<const Tensor> offsets, const Tensor& dense,
                            const Tensor& values, const void* in, const void* out) {
  const auto [row_units, unit_bytes] = units_of(bytes_below(values, 0), in, out);
  tasks::JaggedShape shape{
      {}, static_cast<int>(offsets.size()), values.shape()[0], row_units, unit_bytes};
  for (int d = 0; d < shape.num_levels; ++d) {
    shape.levels[d] = {call.read_boundaries(offsets[d]), dense.shape()[d + 1]};
  }
  return shape;
}

tasks::Words<16> pattern_of(const char* op, DType dtype, const Scalar& value) {
  ElementBytes bytes = encode_fill_value(op, dtype, value);
  for (size_t i = itemsize(dtype); i < bytes.size(); ++i) bytes[i] = bytes[i - itemsize(dtype)];
  return std::bit_cast<tasks::Words<16>>(bytes);
}

}  // namespace

Tensor jagged_to_padded_dense(const Tensor& values, const std::vector<Tensor>& offsets,
                              const std::vector<int64_t>& max_lengths, const Scalar& padding_value,
                              Where where) {
  TaskCall call("jagged_to_padded_dense", where, {{"values", values}}, "offsets", offsets);
  check_levels(call, "offsets", offsets);
  RESTRIDE_CHECK(
      max_lengths.size() == offsets.size(),
      "{}: max_lengths has {} entries; it needs one for each of the {} levels of offsets",
      call.op(), max_lengths.size(), offsets.size());
  RESTRIDE_CHECK(values.ndim() > 0, "{}: values has no dimensions; it needs at least one",
                 call.op());
  const tasks::Words<16> padding = pattern_of(call.op(), values.dtype(), padding_value);
  Dims shape = values.shape();
  shape[0] = offsets[0].numel() - 1;
  for (int d = 0; d < std::ssize(max_lengths); ++d) {
    call.check_size("each of max_lengths", max_lengths[d]);
    shape.insert(d + 1, max_lengths[d]);
  }
  // As in FBGEMM, no values means all padding, whatever the offsets say.
  if (values.numel() > 0) check_values(call, offsets, values.shape()[0], tasks::Rule::kOffset);
  Tensor dense = call.result(shape, values.dtype());
  if (dense.numel() == 0) return dense;
  const uint8_t* const in = call.read(values);
  uint8_t* const out = call.write(dense);
  const tasks::JaggedShape jagged = shape_of(call, offsets, dense, values, in, out);
  const tasks::Grid grid = call.grid(dense.nbytes() / jagged.unit_bytes, jagged.unit_bytes);
  call.run(tasks::PadJagged{padding, jagged, in, out, grid}, grid.count,
           dense.nbytes() + values.nbytes());
  return dense;
}

Tensor dense_to_jagged(const Tensor& dense, const std::vector<Tensor>& x_offsets,
                       std::optional<int64_t> total_L,  // NOLINT(readability-identifier-naming)
                       Where where) {
  TaskCall call("dense_to_jagged", where, {{"dense", dense}}, "x_offsets", x_offsets);
  RESTRIDE_CHECK(total_L.value_or(0) >= 0, "{}: total_L is {}; it must be >= 0", call.op(),
                 *total_L);
  check_levels(call, "x_offsets", x_offsets);
  call.check_ndim({"dense", dense}, static_cast<int>(x_offsets.size()) + 2);
  call.check_one_each({"dense", dense}, x_offsets[0].numel() - 1, "segments of x_offsets");
  call.check_hint("total_L", total_L);
  check_values(call, x_offsets, total_L.value_or(kMaxElements),
               total_L ? tasks::Rule::kTotalRowsHint : tasks::Rule::kOffset);
  Tensor values =
      call.result({total_L ? *total_L : call.fetch_last(x_offsets.back()), dense.shape().back()},
                  dense.dtype());
  if (values.numel() == 0) return values;
  const uint8_t* const in = call.read(dense);
  uint8_t* const out = call.write(values);
  const tasks::JaggedShape jagged = shape_of(call, x_offsets, dense, values, in, out);
  const tasks::Grid grid = call.grid(values.nbytes() / jagged.unit_bytes, jagged.unit_bytes);
  call.run(tasks::UnpadJagged{jagged, in, out, grid}, grid.count, 2 * values.nbytes());
  return values;
}

}  // namespace restride::sparse
