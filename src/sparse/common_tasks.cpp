#include "sparse/common_tasks.h"

#include <algorithm>
#include <bit>

#include "core/arithmetic.h"
#include "core/function_ref.h"

namespace restride::sparse {
namespace {

/// Each chunk adds up the sums of those before it.
constexpr int64_t kMostChunks = 1024;
constexpr int64_t kTermBytes = 12;

/// `scan` lacks its terms, its grid and its arrays.
void run_scan(TaskCall& call, FunctionRef<tasks::Terms()> terms, int64_t rows, int64_t length,
              tasks::ScanChunks scan, const Tensor& out, const Tensor* copy) {
  // Two passes repay threads only on a long row, and never where there are rows for all.
  const bool is_gpu = call.runtime().backend().is_discrete();
  const int64_t step =
      (is_gpu ? grid_of_checks(call, length) : call.grid(length, kTermBytes, 64)).step;
  scan.row = make_grid(
      length, rows >= kMostChunks ? length : std::max(step, ceil_div(length, kMostChunks)));
  const int64_t items = rows * scan.row.count;
  const int64_t bytes = rows * length * kTermBytes;
  std::optional<Tensor> sums;
  if (scan.row.count > 1) {
    sums = call.scratch({items});
    call.run(tasks::SumChunks{terms(), scan.row, call.write_longs(*sums)}, items, bytes / 2);
    scan.sums = call.read_as<int64_t>(*sums);
  }
  scan.terms = terms();
  scan.out = call.write_ints(out);
  if (copy != nullptr) scan.copy = call.write_ints(*copy);
  call.run(scan, items, bytes);
}

tasks::Terms terms_of(TaskCall& call, const Lengths& lengths) {
  return {call.read_ints(lengths.values),
          lengths.picks != nullptr ? call.read_ints(*lengths.picks) : tasks::Ints(),
          lengths.values.numel() - (lengths.are_differences ? 1 : 0),
          lengths.are_differences,
          lengths.most,
          lengths.length_rule,
          lengths.pick_rule};
}

}  // namespace

Tensor offsets_of(TaskCall& call, const Lengths& lengths, ExpectedSum sum, const Tensor* copy) {
  const int64_t count = (lengths.picks != nullptr ? *lengths.picks : lengths.values).numel();
  Tensor offsets = call.scratch({count + 1});
  run_scan(
      call, [&] { return terms_of(call, lengths); }, 1, count,
      {.kind = tasks::ScanKind::kComplete,
       .expected = sum.value.value_or(-1),
       .sum_rule = sum.rule},
      offsets, copy);
  return offsets;
}

Tensor offsets_of_rows(TaskCall& call, const Tensor& lengths, int64_t rows, int64_t total) {
  const int64_t length = lengths.numel() / std::max<int64_t>(rows, 1);
  const Tensor sums = call.scratch({rows});
  call.run(tasks::SumChunks{terms_of(call, {lengths, total}), make_grid(length, length),
                            call.write_longs(sums)},
           rows, lengths.nbytes());
  return offsets_of(call, {sums, kMaxElements}, {total});
}

void scan_rows(TaskCall& call, const Tensor& in, int64_t rows, tasks::ScanKind kind,
               const Tensor& out) {
  run_scan(
      call, [&] { return tasks::Terms{call.read_ints(in)}; }, rows,
      in.numel() / std::max<int64_t>(rows, 1), {.kind = kind}, out, nullptr);
}

tasks::Grid grid_of_checks(const TaskCall& call, int64_t count) { return call.grid(count, 32); }

void check_offsets(TaskCall& call, tasks::CheckOffsets check) {
  check.grid = grid_of_checks(call, check.offsets.count);
  call.run(check, check.grid.count, 8 * check.offsets.count);
}

RowUnits units_of(int64_t row_bytes, const void* in, const void* out) {
  const uint64_t bits =
      row_bytes | reinterpret_cast<uintptr_t>(in) | reinterpret_cast<uintptr_t>(out) | 16;
  const int64_t unit_bytes = int64_t{1} << std::countr_zero(bits);
  return {row_bytes / unit_bytes, unit_bytes};
}

int64_t bytes_below(const Tensor& tensor, int dim) {
  int64_t bytes = itemsize(tensor.dtype());
  for (int d = dim + 1; d < tensor.ndim(); ++d) bytes *= tensor.shape()[d];
  return bytes;
}

void copy_segments(TaskCall& call, tasks::Ints picks, tasks::Boundaries from, tasks::Boundaries to,
                   const Tensor& in, const Tensor& out, int dim) {
  const uint8_t* const source = call.read(in);
  uint8_t* const target = call.write(out);
  const auto [row_units, unit_bytes] = units_of(bytes_below(in, dim), source, target);
  const int64_t out_rows = out.shape()[dim];
  const tasks::Grid grid = call.grid(out_rows * row_units, unit_bytes);
  const int64_t items = out.numel() == 0 ? 0 : grid.count * (dim == 1 ? out.shape()[0] : 1);
  call.run(tasks::CopySegments{picks, from, to, source, target, in.shape()[dim], out_rows,
                               row_units, unit_bytes, grid},
           items, 2 * out.nbytes());
}

}  // namespace restride::sparse
