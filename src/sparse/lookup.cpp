#include "sparse/lookup.h"

#include <algorithm>

#include "sparse/common_tasks.h"
#include "sparse/quantize.h"

namespace restride::sparse {
namespace {

constexpr const char* kLookup = "int_nbit_split_embedding_codegen_lookup_function";
constexpr int64_t kMostAlignment = 1 << 16;
/// So that an item's threads can be counted in 32 bits.
constexpr int64_t kMostBagsInItem = 1024;
constexpr int64_t kWarpThreads = 32;
/// About those that a large GPU holds at once.
constexpr int64_t kWaveWarps = 4096;

/// A row comes from far away, so it costs more than its bytes.
int64_t row_cost(int64_t width) { return width + 128; }

const Tensor* unless_empty(const Tensor& tensor) { return tensor.numel() > 0 ? &tensor : nullptr; }

void check_tables(const TaskCall& call, const PackedTables& tables, bool pools) {
  const std::initializer_list<Named> arrays = {{"weights_offsets", tables.weights_offsets},
                                               {"weights_placements", tables.weights_placements},
                                               {"D_offsets", pools ? &tables.D_offsets : nullptr}};
  call.check_ints(arrays);
  for (const Named array : arrays) call.check_ndim(array, 1);
  for (const Named bytes : {Named("dev_weights", unless_empty(tables.dev_weights)),
                            Named("uvm_weights", unless_empty(tables.uvm_weights)),
                            Named("weights_tys", tables.weights_tys)}) {
    call.check_dtype(bytes, DType::kUInt8);
  }
  const int64_t features = tables.weights_offsets.numel();
  RESTRIDE_CHECK(features > 0, "{}: weights_offsets is empty; there must be a feature", kLookup);
  call.check_one_each({"weights_placements", tables.weights_placements}, features,
                      "weights_offsets");
  call.check_one_each({"weights_tys", tables.weights_tys}, features, "weights_offsets");
  if (pools)
    call.check_one_each({"D_offsets", tables.D_offsets}, features + 1,
                        "boundaries of the features");
  const int64_t width = pools ? tables.total_D : tables.max_D;
  RESTRIDE_CHECK(0 < width && width <= kMostColumns, "{}: {} is {}; it must be from 1 to {}",
                 kLookup, pools ? "total_D" : "the largest max_..._D", width, kMostColumns);
}

tasks::PackedTables describe(TaskCall& call, const PackedTables& tables, PoolingMode mode,
                             int64_t row_alignment) {
  const bool pools = mode != PoolingMode::kNone;
  const auto buffer = [&](const Tensor& bytes) {
    return tasks::PackedTables::Buffer{bytes.numel() > 0 ? call.read(bytes) : nullptr,
                                       bytes.numel()};
  };
  return {buffer(tables.dev_weights),
          buffer(tables.uvm_weights),
          call.read_ints(tables.weights_placements),
          call.read_ints(tables.weights_offsets),
          call.read(tables.weights_tys),
          pools ? call.read_ints(tables.D_offsets) : tasks::Ints(),
          pools ? tables.total_D : tables.max_D,
          row_alignment,
          mode == PoolingMode::kMean};
}

tasks::AnyTask work_of(const tasks::LookupArguments& lookup) {
  if (!lookup.pools) return tasks::LookupRows{lookup};
  if (lookup.bag.weights != nullptr) return tasks::LookupWeightedBags{lookup};
  return tasks::LookupBags{lookup};
}

int32_t narrowed(int64_t value) {
  return static_cast<int32_t>(std::clamp<int64_t>(value, INT32_MIN, INT32_MAX));
}

}  // namespace

tasks::Grid grid_of_bags(runtime::Runtime& runtime, int64_t bags, int64_t repeats, int64_t width,
                         int64_t ids_each, int columns_each) {
  ids_each = std::max<int64_t>(ids_each, 1);
  if (!runtime.backend().is_discrete()) {
    return make_grid(bags, std::min(runtime.executor().item_bytes / (ids_each * row_cost(width)),
                                    kMostBagsInItem));
  }
  // The fewest bags that keep most of a warp busy are a pass.
  const int64_t parts = ceil_div(std::max<int64_t>(width, 1), columns_each);
  int64_t step = 1;
  while (step * parts * 8 < round_up(step * parts, kWarpThreads) * 7) ++step;
  // A warp makes several, to repay finding its table, and so many that the warps come in full
  // waves.
  const int64_t passes = std::max<int64_t>(ceil_div(bags, step) * repeats, 1);
  const int64_t waves = ceil_div(passes, kWaveWarps * std::clamp<int64_t>(160 / ids_each, 1, 16));
  return make_grid(bags, step * ceil_div(passes, waves * kWaveWarps));
}

tasks::Task lookup_task(const char* op, runtime::Runtime& runtime, tasks::LookupArguments lookup,
                        int64_t width) {
  const int64_t repeats = lookup.pools ? lookup.num_features : 1;
  const int64_t bags = lookup.pools ? lookup.batch_size : lookup.num_ids;
  if (lookup.pools) {
    const int64_t ids_each = lookup.num_ids / std::max<int64_t>(bags * repeats, 1);
    lookup.grid = grid_of_bags(runtime, bags, repeats, width, ids_each, tasks::kPooledColumns);
  } else {
    const tasks::Grid rounds = grid_of_bags(runtime, ceil_div(bags, tasks::kMostRoundRows), 1,
                                            width, tasks::kMostRoundRows, tasks::kOctetColumns);
    lookup.grid = make_grid(bags, rounds.step * tasks::kMostRoundRows);
  }
  return {work_of(lookup), bags == 0 ? 0 : lookup.grid.count * repeats,
          (lookup.num_ids + bags * repeats) * row_cost(width), op};
}

Tensor int_nbit_split_embedding_codegen_lookup_function(const PackedTables& tables,
                                                        const Tensor& indices,
                                                        const Tensor& offsets,
                                                        PoolingMode pooling_mode,
                                                        const LookupOptions& options, Where where) {
  const bool pools = pooling_mode != PoolingMode::kNone;
  const Tensor* const weights =
      options.indice_weights ? unless_empty(*options.indice_weights) : nullptr;
  TaskCall call(kLookup, where,
                {{"indices", indices},
                 {"offsets", offsets},
                 {"indice_weights", weights},
                 {"dev_weights", unless_empty(tables.dev_weights)},
                 {"uvm_weights", unless_empty(tables.uvm_weights)},
                 {"weights_placements", tables.weights_placements},
                 {"weights_offsets", tables.weights_offsets},
                 {"weights_tys", tables.weights_tys},
                 {"D_offsets", tables.D_offsets}});
  RESTRIDE_CHECK(pooling_mode <= PoolingMode::kNone,
                 "{}: pooling_mode is {}; it must be 0 (SUM), 1 (MEAN) or 2 (NONE)", kLookup,
                 static_cast<int>(pooling_mode));
  check_tables(call, tables, pools);
  call.check_ints({{"indices", indices}, {"offsets", offsets}});
  const int64_t num_ids = indices.numel();
  const int64_t features = tables.weights_offsets.numel();
  RESTRIDE_CHECK(offsets.numel() > 0 && (offsets.numel() - 1) % features == 0,
                 "{}: there are {} offsets; the {} features need B each, and one more", kLookup,
                 offsets.numel(), features);
  if (pools && weights != nullptr) {
    call.check_dtype({"indice_weights", weights}, DType::kFloat32);
    RESTRIDE_CHECK(weights->numel() == num_ids,
                   "{}: there are {} indice_weights; there must be one for each of the {} indices",
                   kLookup, weights->numel(), num_ids);
  }
  const bool is_gpu = call.runtime().backend().is_discrete();
  const int64_t row_alignment = options.row_alignment.value_or(is_gpu ? 16 : 1);
  RESTRIDE_CHECK(1 <= row_alignment && row_alignment <= kMostAlignment,
                 "{}: row_alignment is {}; it must be from 1 to {}", kLookup, row_alignment,
                 kMostAlignment);
  const SparseType type = options.output_dtype;
  RESTRIDE_CHECK(type != SparseType::kInt4 || !pools,
                 "{}: output_dtype is INT4, which needs the pooling_mode NONE", kLookup);
  // FBGEMM's CPU kernels copy INT8 rows, where its GPU kernels quantize them afresh.
  const bool is_raw = type == SparseType::kInt4 || (type == SparseType::kInt8 && !pools && !is_gpu);
  const bool requantizes = type == SparseType::kInt8 && !is_raw;
  const DType dtype =
      is_raw ? DType::kUInt8
             : (requantizes ? DType::kFloat32 : float_dtype(kLookup, "output_dtype", type));

  const int64_t batch_size = (offsets.numel() - 1) / features;
  if (!pools) {
    check_offsets(call, {.offsets = {call.read_ints(offsets), features + 1, batch_size},
                         .most = num_ids,
                         .starts_at_zero = true,
                         .last = num_ids});
  }
  const int64_t width = pools ? tables.total_D : tables.max_D;
  const Dims shape = {pools ? batch_size : num_ids,
                      is_raw ? tasks::row_bytes(static_cast<tasks::RowType>(type), width) : width};
  Tensor out = requantizes ? call.scratch(shape, dtype) : call.result(shape, dtype);
  const tasks::LookupArguments arguments{
      .tables = describe(call, tables, pooling_mode, row_alignment),
      .num_features = features,
      .batch_size = batch_size,
      .offsets = call.read_ints(offsets),
      .bag = {call.read_ints(indices),
              pools && weights != nullptr ? call.read_as<float>(*weights) : nullptr,
              {narrowed(options.fp8_exponent_bits), narrowed(options.fp8_exponent_bias)}},
      .num_ids = num_ids,
      .pools = pools,
      .out = is_raw ? tasks::Floats{call.write(out), static_cast<tasks::RowType>(type)}
                    : call.write_floats(out),
      .out_pitch = shape[1],
      .grid = call.grid(num_ids, row_cost(shape[1]))};
  if (is_raw) {
    call.run(tasks::LookupRaw{arguments}, arguments.grid.count, 2 * out.nbytes());
    return out;
  }
  const tasks::Task task =
      lookup_task(kLookup, call.runtime(), arguments, pools ? ceil_div(width, features) : width);
  call.run(task.work, task.items, task.bytes);
  return requantizes ? quantize_rows(call, out, {8, /*has_wide_header=*/true},
                                     pools ? &tables.D_offsets : nullptr)
                     : out;
}

}  // namespace restride::sparse
