#pragma once

// Tasks that several ops have in common. Offsets that they make are int64.

#include "sparse/task_call.h"

namespace restride::sparse {

/// Lengths, each from 0 to `most`.
struct Lengths {
  const Tensor& values;
  int64_t most = 0;
  /// Length i is number picks[i], if there are picks.
  const Tensor* picks = nullptr;
  /// `values` are offsets, whose differences are the lengths.
  bool are_differences = false;
  tasks::Rule length_rule = tasks::Rule::kLength;
  tasks::Rule pick_rule = tasks::Rule::kPermute;
};

struct ExpectedSum {
  std::optional<int64_t> value{};
  tasks::Rule rule = tasks::Rule::kLengthsSum;
};

/// Their complete sums. `copy` gets the lengths themselves.
Tensor offsets_of(TaskCall& call, const Lengths& lengths, ExpectedSum sum,
                  const Tensor* copy = nullptr);

/// The same for the sums of `rows` rows of lengths, which add up to `total`.
Tensor offsets_of_rows(TaskCall& call, const Tensor& lengths, int64_t rows, int64_t total);

/// Of each of the `rows` of an integer tensor, unchecked. `out` has its dtype.
void scan_rows(TaskCall& call, const Tensor& in, int64_t rows, tasks::ScanKind kind,
               const Tensor& out);

/// For values that are checked one by one. A GPU's thread waits for each, so it gets only a few.
tasks::Grid grid_of_checks(const TaskCall& call, int64_t count);

/// `check` has its rules and boundaries.
void check_offsets(TaskCall& call, tasks::CheckOffsets check);

/// Rows of arrays as they are moved: in the widest units that keep every row aligned.
struct RowUnits {
  int64_t row_units;
  int64_t unit_bytes;
};

RowUnits units_of(int64_t row_bytes, const void* in, const void* out);
/// The bytes of one index of dimension `dim`.
int64_t bytes_below(const Tensor& tensor, int dim);

/// Along dimension `dim`, which is 0 or 1, segment i of `out` is segment picks[i] of `in`.
void copy_segments(TaskCall& call, tasks::Ints picks, tasks::Boundaries from, tasks::Boundaries to,
                   const Tensor& in, const Tensor& out, int dim = 0);

}  // namespace restride::sparse
