#include "sparse/common_tasks.h"

namespace restride::sparse {
namespace {

using tasks::ScanKind;

/// Refuses what is not summed at all.
bool sums_integers(const char* op, const char* name, DType dtype) {
  const bool is_integer = dtype == DType::kInt32 || dtype == DType::kInt64;
  RESTRIDE_CHECK(is_integer || dtype == DType::kFloat32 || dtype == DType::kFloat16 ||
                     dtype == DType::kBFloat16,
                 "{}: {} is {}; it must be int32, int64, float32, float16 or bfloat16", op, name,
                 to_string(dtype));
  return is_integer;
}

Tensor cumsum(const char* op, const Tensor& in, ScanKind kind, Where where) {
  TaskCall call(op, where, {{"t_in", in}});
  Dims shape = in.shape();
  int64_t rows = 1;
  if (kind == ScanKind::kComplete) {
    RESTRIDE_CHECK(in.ndim() == 1 || in.ndim() == 2,
                   "{}: t_in has shape {}; it must have 1 or 2 dimensions", op, to_string(shape));
    rows = in.ndim() == 2 ? shape[0] : 1;
    ++shape[in.ndim() - 1];
  }
  const DType dtype = in.dtype();
  const bool is_integer = sums_integers(op, "t_in", dtype);
  Tensor out = call.result(shape, dtype);
  if (out.numel() == 0) return out;
  if (is_integer) {
    scan_rows(call, in, rows, kind, out);
  } else {
    call.run(
        tasks::ScanFloats{call.read_floats(in), in.numel() / rows, kind, call.write_floats(out)},
        rows, 2 * out.nbytes());
  }
  return out;
}

}  // namespace

Tensor asynchronous_complete_cumsum(const Tensor& t_in, Where where) {
  return cumsum("asynchronous_complete_cumsum", t_in, ScanKind::kComplete, where);
}

Tensor asynchronous_inclusive_cumsum(const Tensor& t_in, Where where) {
  return cumsum("asynchronous_inclusive_cumsum", t_in, ScanKind::kInclusive, where);
}

Tensor asynchronous_exclusive_cumsum(const Tensor& t_in, Where where) {
  return cumsum("asynchronous_exclusive_cumsum", t_in, ScanKind::kExclusive, where);
}

Tensor segment_sum_csr(int64_t batch_size, const Tensor& csr_seg, const Tensor& values,
                       Where where) {
  TaskCall call("segment_sum_csr", where, {{"csr_seg", csr_seg}, {"values", values}});
  call.check_size("batch_size", batch_size);
  call.check_ints({{"csr_seg", csr_seg}});
  call.check_ndim({"csr_seg", csr_seg}, 1);
  RESTRIDE_CHECK(csr_seg.numel() > 0,
                 "segment_sum_csr: csr_seg is empty; n segments have n + 1 offsets");
  const bool is_integer = sums_integers(call.op(), "values", values.dtype());
  const int64_t count = csr_seg.numel() - 1;
  Tensor out = call.result({count}, values.dtype());
  if (count == 0) return out;
  const int64_t most = batch_size > 0 ? values.numel() / batch_size : INT64_MAX - 1;
  check_offsets(call, {.offsets = call.read_boundaries(csr_seg), .most = most});
  tasks::SumSegments sum{call.read_boundaries(csr_seg), batch_size, most,
                         call.grid(count, values.nbytes() / count + 64)};
  if (is_integer) {
    sum.ints = call.read_ints(values);
    sum.int_sums = call.write_ints(out);
  } else {
    sum.floats = call.read_floats(values);
    sum.float_sums = call.write_floats(out);
  }
  call.run(sum, sum.grid.count, values.nbytes());
  return out;
}

Tensor offsets_range(const Tensor& offsets, int64_t range_size, Where where) {
  TaskCall call("offsets_range", where, {{"offsets", offsets}});
  call.check_ints({{"offsets", offsets}});
  call.check_ndim({"offsets", offsets}, 1);
  call.check_size("range_size", range_size);
  call.check_counts_to({"offsets", offsets}, range_size);
  Tensor out = call.result({range_size}, offsets.dtype());
  if (range_size == 0) return out;
  RESTRIDE_CHECK(offsets.numel() > 0,
                 "offsets_range: offsets is empty; a range of {} needs a segment", range_size);
  check_offsets(
      call, {.offsets = call.read_boundaries(offsets), .most = range_size, .starts_at_zero = true});
  const tasks::Grid grid = call.grid(range_size, itemsize(out.dtype()));
  call.run(tasks::CountSegments{{}, {}, call.read_boundaries(offsets), call.write_ints(out), grid},
           grid.count, out.nbytes());
  return out;
}

}  // namespace restride::sparse
