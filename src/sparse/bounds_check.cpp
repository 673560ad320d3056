#include "restride/ops/ops.h"
#include "sparse/common_tasks.h"

namespace restride::sparse {
namespace {

/// A tensor that is changed in place, through a dense copy if it needs one.
class InPlace {
 public:
  explicit InPlace(const Tensor& original)
      : original_(original), dense_(is_dense(original) ? original : contiguous(original)) {}

  const Tensor& dense() const { return dense_; }
  void write_back() const {
    if (!is_dense(original_)) copy(original_, dense_);
  }

 private:
  const Tensor& original_;
  Tensor dense_;
};

void check_writable(const TaskCall& call, Named named) {
  const Tensor& tensor = *named.tensor;
  RESTRIDE_CHECK(!tensor.read_only() && (tensor.numel() < 2 || tensor.strides()[0] != 0),
                 "{}: {} is read-only or repeats one element; it is written in place", call.op(),
                 named.name);
}

}  // namespace

void bounds_check_indices(const Tensor& rows_per_table, const Tensor& indices,
                          const Tensor& offsets, BoundsCheckMode mode, const Tensor& warning,
                          const BoundsCheckOptions& options, Where where) {
  const Tensor* const weights =
      options.weights && options.weights->numel() > 0 ? &*options.weights : nullptr;
  TaskCall call("bounds_check_indices", where,
                {{"indices", indices},
                 {"rows_per_table", rows_per_table},
                 {"offsets", offsets},
                 {"warning", warning},
                 {"weights", weights},
                 {"B_offsets", options.B_offsets}});
  const std::initializer_list<Named> arrays = {{"rows_per_table", rows_per_table},
                                               {"indices", indices},
                                               {"offsets", offsets},
                                               {"B_offsets", options.B_offsets}};
  call.check_ints(arrays);
  for (const Named array : arrays) call.check_ndim(array, 1);
  RESTRIDE_CHECK(mode <= BoundsCheckMode::kNone, "{}: the mode is {}; it must be from 0 to 3",
                 call.op(), static_cast<int>(mode));
  const int64_t num_ids = indices.numel();
  const int64_t num_tables = rows_per_table.numel();
  const int64_t num_bags = offsets.numel() - 1;
  const int64_t batch_size = num_tables == 0 ? 0 : num_bags / num_tables;
  RESTRIDE_CHECK(num_bags >= 0 && (options.B_offsets || batch_size * num_tables == num_bags),
                 "{}: offsets size {} is not equal to B * T + 1 for the {} tables", call.op(),
                 offsets.numel(), num_tables);
  call.check_one_each({"B_offsets", options.B_offsets}, num_tables + 1, "boundaries of the tables");
  call.check_one_each({"weights", weights}, num_ids, "indices");
  call.check_counts_to({"offsets", offsets}, num_ids);
  if (mode == BoundsCheckMode::kNone) return;
  const bool repairs = mode != BoundsCheckMode::kFatal;
  if (repairs) {
    check_writable(call, {"indices", indices});
    check_writable(call, {"offsets", offsets});
  } else if (!call.runtime().current_stream(call.device().index)->queue.is_capturing()) {
    call.expect_to_wait();
  }
  std::optional<InPlace> counter;
  if (mode == BoundsCheckMode::kWarning) {
    call.check_dtype({"warning", warning}, DType::kInt64);
    call.check_one_each({"warning", warning}, 1, "counters");
    call.check_ndim({"warning", warning}, 1);
    check_writable(call, {"warning", warning});
    counter.emplace(warning);
  }
  if (options.B_offsets) {
    check_offsets(call, {.offsets = call.read_boundaries(*options.B_offsets),
                         .most = num_bags,
                         .starts_at_zero = true,
                         .last = num_bags});
  }

  const InPlace ids(indices);
  const InPlace bags(offsets);
  const auto count = [&] { return counter ? call.write_longs(counter->dense()) : nullptr; };
  tasks::CheckOffsets check{
      .offsets = call.read_boundaries(bags.dense()), .most = num_ids, .last = num_ids};
  const Tensor verdicts = call.scratch({grid_of_checks(call, offsets.numel()).count});
  if (repairs) check.verdicts = call.write_longs(verdicts);
  check_offsets(call, check);
  if (repairs) {
    call.run(tasks::RepairOffsets{call.read_as<int64_t>(verdicts), verdicts.numel(),
                                  call.write_ints(bags.dense()), num_bags, num_ids, count()},
             1, 0);
  }
  const tasks::Grid grid = call.grid(num_ids, itemsize(indices.dtype()));
  call.run(tasks::CheckIds{repairs ? call.write_ints(ids.dense()) : call.read_ints(ids.dense()),
                           call.read_ints(bags.dense()), num_bags,
                           options.B_offsets
                               ? call.read_boundaries(*options.B_offsets)
                               : tasks::Boundaries{.count = num_tables + 1, .step = batch_size},
                           call.read_ints(rows_per_table), repairs, count(), grid},
           grid.count, indices.nbytes());
  if (!repairs) return call.wait();
  ids.write_back();
  bags.write_back();
  if (counter) counter->write_back();
  call.join();
}

}  // namespace restride::sparse
