// A forward pass: split the batch, send each rank its part, look up, and gather.

#include "restride/sparse/collections.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "ops/common.h"
#include "runtime/device/runtime.h"
#include "sparse/bucketize.h"
#include "sparse/common_tasks.h"
#include "sparse/lookup.h"
#include "sparse/sharded_tables.h"

namespace restride::sparse {
namespace {

/// The bags of some features, on one device.
struct Batch {
  Tensor ids;
  /// Flat: a feature's bags, and then the next one's.
  Tensor lengths;
  std::optional<Tensor> weights;
  /// Where each feature's ids begin, and the last one's end.
  std::vector<int64_t> starts{};

  int64_t count(size_t feature) const { return starts[feature + 1] - starts[feature]; }
};

template <class T>
Tensor upload(const std::vector<T>& values, Device device) {
  const Tensor on_host = empty({std::ssize(values) * int64_t{sizeof(T) / 8}}, DType::kInt64);
  std::memcpy(on_host.data_ptr(), values.data(), on_host.nbytes());
  return on_host.to(device, /*non_blocking=*/true);
}

class Forward {
 public:
  Forward(const ShardedTables& tables, const Batch& given, std::optional<Device> device,
          Where where)
      : tables_(tables),
        op_(tables.op),
        where_(where),
        batch_size_(given.lengths.numel() / std::ssize(tables.features)),
        batch_(checked(given)),
        result_(runtime::new_result(op_,
                                    tables.pools ? Dims{batch_size_, tables.columns.back()}
                                                 : Dims{batch_.ids.numel(), tables.dims.front()},
                                    tables.output_dtype,
                                    resolved(device.value_or(given.ids.device())), given.ids)) {}

  Tensor run() {
    if (result_.numel() == 0) return result_;
    const std::vector<Member>& spread = tables_.ranks.front().by_rows;
    for (const RankTables& rank : tables_.ranks) {
      if (!rank.whole.empty()) add_whole(rank);
    }
    if (spread.empty()) {
      look_up();
      return result_;
    }
    const Batch own = select(batch_, features_of(spread), batch_.ids.device());
    const Bucketized buckets = bucketize_by_rows(own, spread);
    const Tensor gathered = add_by_rows(measured(
        {buckets.indices, buckets.lengths, buckets.weights}, spread.size() * tables_.ranks.size()));
    look_up();
    tables_.pools ? combine(own, gathered) : reorder(own, gathered, *buckets.unbucketize_permute);
    return result_;
  }

 private:
  struct Job {
    Device device;
    TaskArguments arguments{};
    tasks::Task task{};
  };

  static Device resolved(Device device) {
    runtime::Runtime::of(device);
    return device;
  }

  static std::vector<size_t> features_of(std::span<const Member> members) {
    std::vector<size_t> features;
    features.reserve(members.size());
    for (const Member& member : members) features.push_back(member.feature);
    return features;
  }

  Batch checked(const Batch& given) const {
    const TaskCall call(
        op_, where_, {{"ids", given.ids}, {"lengths", given.lengths}, {"weights", given.weights}});
    call.check_ints({{"ids", given.ids}, {"lengths", given.lengths}});
    call.check_ndim({"ids", given.ids}, 1);
    call.check_dtype({"weights", given.weights}, DType::kFloat32);
    call.check_ndim({"weights", given.weights}, 1);
    call.check_one_each({"weights", given.weights}, given.ids.numel(), "ids");
    const int64_t features = std::ssize(tables_.features);
    const Dims& shape = given.lengths.shape();
    RESTRIDE_CHECK(shape == Dims{features * batch_size_} || shape == Dims({features, batch_size_}),
                   "{}: lengths has shape {}; it needs a row of samples for each of the {} "
                   "features, flat or not",
                   op_, to_string(shape), features);
    for (const RankTables& rank : tables_.ranks) {
      Device device = rank.device;
      if (device != Device()) runtime::Runtime::of(device)->check_owns(op_, *rank.memory.storage());
    }
    return measured({given.ids, reshape(given.lengths, {features * batch_size_}), given.weights},
                    features);
  }

  /// With its starts, for which the host waits.
  Batch measured(Batch batch, size_t features) const {
    TaskCall call(op_, where_, {{"lengths", batch.lengths}});
    call.expect_to_wait();
    batch.starts = call.fetch(
        offsets_of_rows(call, batch.lengths, static_cast<int64_t>(features), batch.ids.numel()));
    return batch;
  }

  /// The parts of a vector, joined on `device`. One part that is there already is not copied.
  Tensor take(const Tensor& all, std::span<const Interval> parts, Device device) const {
    std::vector<Tensor> slices;
    for (const Interval part : parts) slices.push_back(all.slice(0, part.begin, part.end));
    if (slices.size() == 1 && all.device() == device) return slices.front();
    // The caller may write to its own pinned memory as soon as we return.
    const runtime::Crossing crossing{.non_blocking = device != Device() && !all.is_pinned()};
    return ops::cat_into(op_, slices, 0, {nullptr, device, &crossing});
  }

  Tensor take(const Tensor& all, Device device) const {
    return take(all, std::array{Interval{0, all.numel()}}, device);
  }

  /// Rising features. Without pooling, only the batch's own device needs the lengths.
  Batch select(const Batch& batch, std::span<const size_t> features, Device device) const {
    std::vector<Interval> ids;
    std::vector<Interval> bags;
    std::vector<int64_t> starts = {0};
    for (const size_t feature : features) {
      const auto first_bag = static_cast<int64_t>(feature) * batch_size_;
      if (bags.empty() || bags.back().end != first_bag) {
        ids.push_back({batch.starts[feature], 0});
        bags.push_back({first_bag, 0});
      }
      ids.back().end = batch.starts[feature + 1];
      bags.back().end = first_bag + batch_size_;
      starts.push_back(starts.back() + batch.count(feature));
    }
    return {take(batch.ids, ids, device),
            tables_.pools || device == batch.ids.device() ? take(batch.lengths, bags, device)
                                                          : batch.lengths,
            batch.weights ? std::optional(take(*batch.weights, ids, device)) : std::nullopt,
            std::move(starts)};
  }

  /// Ids stay as they are, so that -1 does too.
  Bucketized bucketize_by_rows(const Batch& batch, std::span<const Member> first_rank) const {
    std::vector<int64_t> block_sizes;
    bool needs_longs = batch.ids.numel() > INT32_MAX;
    for (const Member& member : first_rank) {
      block_sizes.push_back(member.table.num_rows);
      needs_longs = needs_longs || member.table.table_rows > INT32_MAX;
    }
    const Tensor ids = needs_longs ? batch.ids.to(DType::kInt64) : batch.ids;
    return bucketize(
        op_, batch.lengths, ids, /*bucketize_pos=*/false, /*sequence=*/!tables_.pools,
        upload(block_sizes, Device()).to(ids.dtype()).to(ids.device(), /*non_blocking=*/true),
        std::ssize(tables_.ranks), {.weights = batch.weights, .keep_orig_idx = true}, where_);
  }

  /// Where a member's rows go in the result.
  Tensor place_of(const Member& member) const {
    const int64_t column =
        (tables_.pools ? tables_.columns[member.feature] : 0) + member.first_column;
    const Tensor columns = result_.slice(1, column, column + member.table.width);
    return tables_.pools
               ? columns
               : columns.slice(0, batch_.starts[member.feature], batch_.starts[member.feature + 1]);
  }

  /// The shape of the members' outputs when packed: side by side with pooling, and else stacked.
  Dims packed_shape(std::span<const Member> members, const Batch& batch) const {
    int64_t width = 0;
    for (const Member& member : members) {
      width =
          tables_.pools ? width + member.table.width : std::max<int64_t>(width, member.table.width);
    }
    return {tables_.pools ? batch_size_ : batch.ids.numel(), width};
  }

  std::vector<Tensor> packed_places(const Tensor& packed, std::span<const Member> members,
                                    const Batch& batch) const {
    std::vector<Tensor> places;
    int64_t column = 0;
    for (size_t i = 0; i < members.size(); ++i) {
      const Tensor columns = packed.slice(1, column, column + members[i].table.width);
      places.push_back(tables_.pools ? columns
                                     : columns.slice(0, batch.starts[i], batch.starts[i + 1]));
      if (tables_.pools) column += members[i].table.width;
    }
    return places;
  }

  bool reaches_result(Device device) const {
    const Device target = result_.device();
    return device == target ||
           (device.type == target.type &&
            runtime::Runtime::of(device)->backend().reaches(device.index, *result_.storage()));
  }

  void add_whole(const RankTables& rank) {
    const Batch batch = select(batch_, features_of(rank.whole), rank.device);
    std::vector<Tensor> places;
    places.reserve(rank.whole.size());
    for (const Member& member : rank.whole) places.push_back(place_of(member));
    if (reaches_result(rank.device))
      return add_job(rank.memory, rank.whole, batch, result_, places);
    const Tensor packed = empty(packed_shape(rank.whole, batch), result_.dtype(), rank.device);
    const std::vector<Tensor> parts = packed_places(packed, rank.whole, batch);
    add_job(rank.memory, rank.whole, batch, packed, parts);
    copied_from_.insert(copied_from_.end(), parts.begin(), parts.end());
    copied_to_.insert(copied_to_.end(), places.begin(), places.end());
  }

  /// Gives all ranks' outputs, one below another, on the result's device.
  Tensor add_by_rows(const Batch& buckets) {
    const std::vector<Member>& first_rank = tables_.ranks.front().by_rows;
    Dims shape = packed_shape(first_rank, buckets);
    if (tables_.pools) shape[0] *= std::ssize(tables_.ranks);
    Tensor gathered =
        empty(shape, tables_.pools ? DType::kFloat32 : result_.dtype(), result_.device());
    std::vector<size_t> features(first_rank.size());
    size_t next = 0;
    int64_t row = 0;
    for (const RankTables& rank : tables_.ranks) {
      std::ranges::generate(features, [&] { return next++; });
      const Batch batch = select(buckets, features, rank.device);
      const int64_t rows = packed_shape(rank.by_rows, batch)[0];
      Tensor out = gathered.slice(0, row, row + rows);
      row += rows;
      if (!reaches_result(rank.device)) {
        copied_to_.push_back(out);
        out = copied_from_.emplace_back(empty(out.shape(), out.dtype(), rank.device));
      }
      add_job(rank.memory, rank.by_rows, batch, out, packed_places(out, rank.by_rows, batch));
    }
    return gathered;
  }

  /// A lookup on the device of `memory`, into `places`, which are boxes of `out`.
  void add_job(const Tensor& memory, std::span<const Member> members, const Batch& batch,
               const Tensor& out, std::span<const Tensor> places) {
    if (!tables_.pools && batch.ids.numel() == 0) return;
    Job& job = jobs_.emplace_back(Job{memory.device()});
    TaskArguments& arguments = job.arguments;
    arguments.accesses().name = op_;
    arguments.read(memory);
    const int64_t pitch = out.shape()[1];
    std::vector<tasks::Feature> features;
    int64_t width = 0;
    for (size_t i = 0; i < members.size(); ++i) {
      arguments.write(places[i]);
      features.push_back(members[i].table);
      features.back().column = places[i].layout().offset() - out.layout().offset() -
                               (tables_.pools ? 0 : batch.starts[i] * pitch);
      width += members[i].table.width;
    }
    const auto keep = [&](Tensor tensor) -> const Tensor& {
      return kept_.emplace_back(std::move(tensor));
    };
    const tasks::LookupArguments lookup{
        .features = arguments.read_as<tasks::Feature>(keep(upload(features, job.device))),
        .num_features = std::ssize(members),
        .batch_size = tables_.pools ? batch_size_ : 1,
        .offsets = arguments.read_ints(
            keep(tables_.pools ? offsets_of_bags(batch) : upload(batch.starts, job.device))),
        .bag = {arguments.read_ints(keep(batch.ids)),
                batch.weights ? arguments.read_as<float>(keep(*batch.weights)) : nullptr},
        .num_ids = batch.ids.numel(),
        .pools = tables_.pools,
        .out = {static_cast<uint8_t*>(out.data_ptr()),
                float_type(op_, "output_dtype", out.dtype())},
        .out_pitch = pitch};
    job.task =
        lookup_task(op_, *runtime::Runtime::of(job.device), lookup, width / std::ssize(members));
  }

  Tensor offsets_of_bags(const Batch& batch) const {
    if (batch.ids.numel() <= INT32_MAX) return asynchronous_complete_cumsum(batch.lengths);
    return asynchronous_complete_cumsum(batch.lengths.to(DType::kInt64));
  }

  /// Starts the jobs together, and then the copies from those that could not reach their place.
  void look_up() {
    std::vector<runtime::TaskLaunch> launches;
    launches.reserve(jobs_.size());
    for (Job& job : jobs_)
      launches.push_back({job.task, job.device.index, job.arguments.accesses()});
    if (!launches.empty())
      runtime::Runtime::of(jobs_.front().device)->executor().run_tasks(launches);
    jobs_.clear();
    if (copied_to_.empty()) return;
    const runtime::Crossing crossing;
    ops::run_op(op_, runtime::PlanKey::begin(runtime::PlanKind::kCopyEach),
                std::exchange(copied_to_, {}), std::exchange(copied_from_, {}), &crossing,
                [](plan::OpTensors tensors) { return plan::plan_copy_each(tensors); });
  }

  void combine(const Batch& batch, const Tensor& sums) const {
    const Device device = result_.device();
    std::vector<tasks::Feature> features;
    std::vector<int64_t> shard_columns = {0};
    std::vector<Tensor> places;
    for (const Member& member : tables_.ranks.front().by_rows) {
      features.push_back({.column = tables_.columns[member.feature],
                          .width = member.table.width,
                          .is_mean = tables_.are_means[member.feature]});
      shard_columns.push_back(shard_columns.back() + member.table.width);
      places.push_back(place_of(member));
    }
    const std::array inputs = {upload(features, device), upload(shard_columns, device),
                               take(batch.lengths, device)};
    TaskCall call(op_, where_, {{"the result", result_}, {"the sums", sums}}, "an input", inputs);
    for (const Tensor& place : places) call.write(place);
    const int64_t count = std::ssize(features);
    const int64_t shards = std::ssize(tables_.ranks);
    const tasks::Grid grid =
        grid_of_bags(call.runtime(), batch_size_, count, shard_columns.back() / count, shards,
                     tasks::kOctetColumns);
    call.run(tasks::CombineShards{call.read_as<tasks::Feature>(inputs[0]),
                                  call.read_ints(inputs[1]),
                                  call.read_ints(inputs[2]),
                                  call.read_as<float>(sums),
                                  shards,
                                  shard_columns.back(),
                                  {static_cast<uint8_t*>(result_.data_ptr()),
                                   float_type(op_, "output_dtype", result_.dtype())},
                                  result_.shape()[1],
                                  grid},
             count * grid.count, sums.nbytes());
  }

  /// Undoes the bucketizing, as one more lookup whose table is the ranks' rows.
  void reorder(Batch batch, const Tensor& rows, const Tensor& positions) {
    std::vector<Member> members = tables_.ranks.front().by_rows;
    std::vector<Tensor> places;
    for (Member& member : members) {
      places.push_back(place_of(member));
      member.table = {.rows = static_cast<const uint8_t*>(rows.data_ptr()),
                      .pitch = bytes_below(rows, 0),
                      .num_rows = rows.shape()[0],
                      .readable_bytes = rows.nbytes(),
                      .width = member.table.width,
                      .type = float_type(op_, "output_dtype", rows.dtype())};
    }
    batch.ids = take(positions, rows.device());
    add_job(rows, members, batch, result_, places);
    look_up();
  }

  const ShardedTables& tables_;
  const char* op_;
  Where where_;
  int64_t batch_size_;
  Batch batch_;
  Tensor result_;
  std::deque<Job> jobs_;
  /// What the jobs point into.
  std::deque<Tensor> kept_;
  std::vector<Tensor> copied_from_;
  std::vector<Tensor> copied_to_;
};

Tensor forward(const ShardedTables& tables, const Batch& batch, std::optional<Device> device,
               Where where) {
  const runtime::CallScope scope(where);
  try {
    return Forward(tables, batch, device, where).run();
  } catch (...) {
    rethrow_naming(tables.op);
  }
}

}  // namespace

const std::vector<std::string>& TableCollection::features() const { return tables_->features; }
const std::vector<int64_t>& TableCollection::dims() const { return tables_->dims; }
const std::vector<TableShard>& TableCollection::shards() const { return tables_->shards; }

EmbeddingCollection::EmbeddingCollection(const std::vector<Table>& tables, const Mesh& mesh,
                                         DType output_dtype, Where where)
    : TableCollection(
          load_tables("EmbeddingCollection", /*pools=*/false, tables, mesh, output_dtype, where)) {}

Tensor EmbeddingCollection::operator()(const Tensor& ids, const Tensor& lengths,
                                       std::optional<Device> device, Where where) const {
  return forward(tables(), {ids, lengths, std::nullopt}, device, where);
}

EmbeddingBagCollection::EmbeddingBagCollection(const std::vector<Table>& tables, const Mesh& mesh,
                                               DType output_dtype, Where where)
    : TableCollection(load_tables("EmbeddingBagCollection", /*pools=*/true, tables, mesh,
                                  output_dtype, where)) {}

Tensor EmbeddingBagCollection::operator()(const Tensor& ids, const Tensor& lengths,
                                          const std::optional<Tensor>& weights,
                                          std::optional<Device> device, Where where) const {
  return forward(tables(), {ids, lengths, weights}, device, where);
}

}  // namespace restride::sparse
