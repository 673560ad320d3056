#include "sparse/bucketize.h"

#include "restride/ops/ops.h"
#include "sparse/common_tasks.h"

namespace restride::sparse {
namespace {

constexpr int64_t kMostBuckets = 1 << 20;
/// What an id costs, in the bytes that could be copied meanwhile.
constexpr int64_t kIdBytes = 32;

/// Bags in stretches, each with its counters.
class Stretches {
 public:
  Stretches(TaskCall& call, const Tensor& lengths, int64_t num_ids, int64_t num_buckets)
      : call_(call),
        num_ids_(num_ids),
        num_buckets_(num_buckets),
        grid_(call.grid(
            lengths.numel(),
            kIdBytes * num_ids / std::max<int64_t>(lengths.numel(), 1) + 8 * num_buckets)),
        offsets_(offsets_of(call, {lengths, num_ids}, {num_ids})),
        // Threads share no cache line of them.
        counters_(call.scratch({grid_.count, round_up(num_buckets, 8)})) {}

  int64_t items() const { return grid_.total == 0 ? 0 : grid_.count; }
  int64_t bytes() const { return kIdBytes * num_ids_ + 8 * num_buckets_ * grid_.total; }
  tasks::BucketedBags bags() const {
    return {call_.read_as<int64_t>(offsets_),   num_ids_,
            static_cast<int32_t>(num_buckets_), grid_,
            call_.write_longs(counters_),       counters_.shape()[1]};
  }

 private:
  TaskCall& call_;
  int64_t num_ids_;
  int64_t num_buckets_;
  tasks::Grid grid_;
  Tensor offsets_;
  Tensor counters_;
};

void check_buckets(const TaskCall& call, int64_t num_buckets) {
  RESTRIDE_CHECK(1 <= num_buckets && num_buckets <= kMostBuckets,
                 "{}: my_size is {}; it must be from 1 to {}", call.op(), num_buckets,
                 kMostBuckets);
}

void check_bucketize(const TaskCall& call, const Tensor& lengths, const Tensor& indices,
                     const Tensor& block_sizes, int64_t my_size, const BucketizeOptions& options) {
  check_buckets(call, my_size);
  call.check_ints({{"lengths", lengths},
                   {"indices", indices},
                   {"batch_size_per_feature", options.batch_size_per_feature},
                   {"total_num_blocks", options.total_num_blocks}});
  call.check_dtype({"block_sizes", block_sizes}, indices.dtype());
  call.check_dtype({"keep_orig_idx_per_feature", options.keep_orig_idx_per_feature}, DType::kBool);
  const int64_t features = block_sizes.numel();
  for (const Named each : {Named("batch_size_per_feature", options.batch_size_per_feature),
                           Named("total_num_blocks", options.total_num_blocks),
                           Named("keep_orig_idx_per_feature", options.keep_orig_idx_per_feature)}) {
    call.check_ndim(each, 1);
    call.check_one_each(each, features, "block_sizes");
  }
  RESTRIDE_CHECK(!options.weights || options.weights->numel() == indices.numel(),
                 "{}: there are {} weights; there must be one for each of the {} indices",
                 call.op(), options.weights->numel(), indices.numel());
  RESTRIDE_CHECK(options.batch_size_per_feature ||
                     (features == 0 ? lengths.numel() : lengths.numel() % features) == 0,
                 "{}: there are {} lengths; each of the {} block_sizes needs equally many",
                 call.op(), lengths.numel(), features);
  RESTRIDE_CHECK(
      options.block_bucketize_pos.empty() || std::ssize(options.block_bucketize_pos) == features,
      "{}: block_bucketize_pos has {} tensors; it needs one for each of the {} block_sizes",
      call.op(), options.block_bucketize_pos.size(), features);
  for (const Tensor& bounds : options.block_bucketize_pos) {
    call.check_dtype({"block_bucketize_pos", bounds}, indices.dtype());
    call.check_ndim({"block_bucketize_pos", bounds}, 1);
    call.check_one_each({"block_bucketize_pos", bounds}, my_size + 1, "boundaries of the buckets");
  }
}

}  // namespace

Bucketized bucketize(const char* op, const Tensor& lengths, const Tensor& indices,
                     bool bucketize_pos, bool sequence, const Tensor& block_sizes, int64_t my_size,
                     const BucketizeOptions& options, Where where) {
  TaskCall call(op, where,
                {{"lengths", lengths},
                 {"indices", indices},
                 {"block_sizes", block_sizes},
                 {"weights", options.weights},
                 {"batch_size_per_feature", options.batch_size_per_feature},
                 {"total_num_blocks", options.total_num_blocks},
                 {"keep_orig_idx_per_feature", options.keep_orig_idx_per_feature}},
                "block_bucketize_pos", options.block_bucketize_pos);
  check_bucketize(call, lengths, indices, block_sizes, my_size, options);
  const int64_t num_ids = indices.numel();
  const int64_t num_bags = lengths.numel();
  const int64_t num_features = block_sizes.numel();
  if (sequence) call.check_counts_to({"indices", indices}, num_ids);

  std::optional<Tensor> first_bags;
  if (options.batch_size_per_feature) {
    first_bags = offsets_of(call,
                            {.values = *options.batch_size_per_feature,
                             .most = num_bags,
                             .length_rule = tasks::Rule::kBatchSize},
                            {num_bags, tasks::Rule::kBatchSizesSum});
  }
  std::optional<Tensor> bounds;
  if (!options.block_bucketize_pos.empty()) bounds = cat(options.block_bucketize_pos);
  const Stretches stretches(call, lengths, num_ids, my_size);
  const auto common = [&] {
    return tasks::Bucketize{
        .bags = stretches.bags(),
        .features = first_bags
                        ? call.read_boundaries(*first_bags)
                        : tasks::Boundaries{.count = num_features + 1,
                                            .step = num_bags / std::max<int64_t>(num_features, 1)},
        .ids = call.read_ints(indices),
        .block_sizes = call.read_ints(block_sizes),
        .num_blocks =
            options.total_num_blocks ? call.read_ints(*options.total_num_blocks) : tasks::Ints(),
        .bounds = bounds ? call.read(*bounds) : nullptr};
  };

  Bucketized result{call.result({my_size, num_bags}, lengths.dtype()).view({my_size * num_bags}),
                    call.result(indices.shape(), indices.dtype())};
  const Tensor totals = call.scratch({my_size, stretches.items()});
  const Tensor starts = call.scratch(totals.shape());
  tasks::Bucketize count = common();
  count.new_lengths = call.write_ints(result.lengths);
  count.totals = call.write_longs(totals);
  call.run(count, stretches.items(), stretches.bytes());
  scan_rows(call, totals, 1, tasks::ScanKind::kExclusive, starts);

  tasks::Bucketize move = common();
  move.starts = call.read_as<int64_t>(starts);
  move.new_ids = call.write_ints(result.indices);
  move.keeps_ids = options.keep_orig_idx;
  if (options.keep_orig_idx_per_feature)
    move.keeps_ids_by_feature = call.read(*options.keep_orig_idx_per_feature);
  const auto extra = [&](bool is_wanted, std::optional<Tensor>& tensor) {
    return is_wanted
               ? call.write_ints(tensor.emplace(call.result(indices.shape(), indices.dtype())))
               : tasks::Ints();
  };
  move.places_in_bag = extra(bucketize_pos, result.pos);
  move.positions = extra(sequence, result.unbucketize_permute);
  move.buckets = extra(options.return_bucket_mapping, result.bucket_mapping);
  if (options.weights) {
    result.weights = call.result(options.weights->shape(), options.weights->dtype());
    move.weights = call.read(*options.weights);
    move.weight_bytes = itemsize(options.weights->dtype());
    move.new_weights = call.write(*result.weights);
  }
  call.run(move, stretches.items(), stretches.bytes());
  return result;
}

Bucketized block_bucketize_sparse_features(const Tensor& lengths, const Tensor& indices,
                                           bool bucketize_pos, bool sequence,
                                           const Tensor& block_sizes, int64_t my_size,
                                           const BucketizeOptions& options, Where where) {
  constexpr const char* kOp = "block_bucketize_sparse_features";
  RESTRIDE_CHECK(!options.return_bucket_mapping,
                 "{0}: return_bucket_mapping is set; only {0}_inference has it", kOp);
  return bucketize(kOp, lengths, indices, bucketize_pos, sequence, block_sizes, my_size, options,
                   where);
}

Bucketized block_bucketize_sparse_features_inference(const Tensor& lengths, const Tensor& indices,
                                                     bool bucketize_pos, bool sequence,
                                                     const Tensor& block_sizes, int64_t my_size,
                                                     const BucketizeOptions& options, Where where) {
  return bucketize("block_bucketize_sparse_features_inference", lengths, indices, bucketize_pos,
                   sequence, block_sizes, my_size, options, where);
}

Tensor populate_bucketized_permute(const Tensor& lengths, const Tensor& bucketized_lengths,
                                   const Tensor& bucket_mapping, Where where) {
  const std::initializer_list<Named> inputs = {{"lengths", lengths},
                                               {"bucketized_lengths", bucketized_lengths},
                                               {"bucket_mapping", bucket_mapping}};
  TaskCall call("populate_bucketized_permute", where, inputs);
  call.check_ints(inputs);
  const int64_t num_ids = bucket_mapping.numel();
  const int64_t num_buckets =
      lengths.numel() == 0 ? 1 : bucketized_lengths.numel() / lengths.numel();
  RESTRIDE_CHECK(
      num_buckets > 0 && num_buckets * lengths.numel() == bucketized_lengths.numel(),
      "{}: there are {} bucketized_lengths; each bucket needs one for each of the {} lengths",
      call.op(), bucketized_lengths.numel(), lengths.numel());
  check_buckets(call, num_buckets);
  call.check_counts_to({"bucket_mapping", bucket_mapping}, num_ids);
  const Stretches stretches(call, lengths, num_ids, num_buckets);
  const Tensor starts =
      offsets_of(call, {bucketized_lengths, num_ids}, {num_ids, tasks::Rule::kBucketizedSum});
  Tensor positions = call.result(bucket_mapping.shape(), bucket_mapping.dtype());
  call.run(tasks::ReplayBuckets{stretches.bags(), call.read_as<int64_t>(starts),
                                call.read_ints(bucket_mapping), call.write_ints(positions)},
           stretches.items(), stretches.bytes());
  return positions;
}

}  // namespace restride::sparse
