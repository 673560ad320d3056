// Groups against the ops of one process, on generated calls. Every rank draws the same call and all
// ranks' values from one seed, and its own strides from another.

#include <gtest/gtest.h>

#include <cstring>
#include <numeric>

#include "core/numbers/dtype_traits.h"
#include "generators.h"
#include "ranks.h"
#include "restride/restride.h"
#include "support.h"

namespace restride::test {
namespace {

/// Where this thread's rank has its tensors.
thread_local Device rank_device;
/// If set, most of them are in its heap.
thread_local const Group* heap_owner = nullptr;

class Draw : public Random {
 public:
  using Random::Random;

  int64_t below(int64_t end) { return between(0, end - 1); }

  Dims shape(int least_dims) {
    Dims result;
    const int64_t ndim = least_dims + below(4 - least_dims);
    while (result.size() < ndim) result.push_back(one_in(20) ? 0 : 1 + below(ndim == 1 ? 900 : 14));
    return result;
  }

  DType dtype() {
    return pick<DType>({DType::kFloat32, DType::kFloat32, DType::kBFloat16, DType::kInt64,
                        DType::kUInt8, DType::kComplex128});
  }

  /// Whole numbers, so that float32 sums are exact in any order and bfloat16 ones are not.
  Tensor values(const Dims& shape, DType dtype) {
    std::vector<int32_t> numbers(product(shape));
    for (int32_t& number : numbers) number = static_cast<int32_t>(below(1 << 16));
    return contiguous(Tensor::wrap(numbers.data(), shape, DType::kInt32), {.dtype = dtype});
  }

  std::vector<int64_t> sizes(int64_t total, int64_t parts) {
    std::vector<int64_t> result(parts);
    for (int64_t& size : result) total -= size = below(total + 1) / (1 + below(2));
    result[below(parts)] += total;
    return result;
  }

  /// Half the time with gaps, flips and swapped dimensions.
  Tensor like(const Tensor& x) {
    if (heap_owner != nullptr && !one_in(12))
      return heap_owner->empty(x.shape(), x.dtype()).fill_(0);
    if (x.numel() == 0 || one_in(2)) return zeros(x.shape(), x.dtype(), rank_device);
    const Layout layout = random_layout(*this, x.shape(), /*may_broadcast=*/false);
    return empty_strided(x.shape(), layout.strides(), x.dtype(), rank_device).fill_(0);
  }
  Tensor restrided(const Tensor& x) { return like(x).copy_(x, /*non_blocking=*/true); }

  Placements placements(const Dims& mesh, const Dims& shape, DType dtype, bool may_average) {
    const ReduceOp op = !is_complex(dtype) && one_in(4) ? ReduceOp::kMax : ReduceOp::kSum;
    Placements result;
    for (const int64_t ranks : mesh) {
      const int dim = static_cast<int>(below(shape.size()));
      const bool averages = may_average && op == ReduceOp::kSum && !is_integer(dtype) && one_in(3);
      result.push_back(pick<Placement>({Replicate(), Replicate(), Shard{dim}, Shard{dim},
                                        StridedShard{dim, 1 + below(3)},
                                        Partial{averages ? ReduceOp::kAvg : op}}));
      if (result.size() == 1 && one_in(8)) result[0] = Shard{dim, sizes(shape[dim], ranks)};
    }
    return result;
  }
};

void expect_same(const Tensor& actual, const Tensor& expected) {
  ASSERT_EQ(to_string(actual.shape()), to_string(expected.shape()));
  ASSERT_EQ(actual.dtype(), expected.dtype());
  ASSERT_EQ(std::memcmp(actual.to(Device()).clone().data_ptr(),
                        expected.to(Device()).clone().data_ptr(), actual.nbytes()),
            0);
}

Tensor piece_of(const Tensor& x, int dim, const std::vector<int64_t>& sizes, const Group& g) {
  Interval range = chunk(x.shape()[dim], g.size(), g.rank());
  if (!sizes.empty()) {
    range.begin = std::reduce(sizes.begin(), sizes.begin() + g.rank());
    range.end = range.begin + sizes[g.rank()];
  }
  return x.slice(dim, range.begin, range.end);
}

/// One generated collective.
class GeneratedCall {
 public:
  GeneratedCall(const Group& group, uint64_t seed)
      : g_(group), all_(seed), own_(seed * 64 + group.rank() + 1) {}

  void run() {
    const int64_t kind = all_.below(8);
    SCOPED_TRACE("kind " + std::to_string(kind));
    shape_ = all_.shape(kind < 3 ? 0 : 1);
    if (kind >= 3) dim_ = static_cast<int>(all_.below(shape_.size()));
    if (kind >= 3 && all_.one_in(2)) shape_[dim_] = round_up(shape_[dim_], g_.size());
    if (kind >= 3 && all_.one_in(3)) sizes_ = all_.sizes(shape_[dim_], g_.size());
    if (kind < 2) return reduction(/*to_all=*/kind == 0);
    if (kind == 2) return broadcast();
    if (kind < 5) return gather(/*to_all=*/kind == 3);
    if (kind < 7) return scatter(/*reduces=*/kind == 5);
    all_to_all();
  }

 private:
  Reduction op() {
    if (is_integer(dtype_))
      return all_.pick<ReduceOp>(
          {ReduceOp::kSum, ReduceOp::kMin, ReduceOp::kProduct, ReduceOp::kBxor});
    return all_.pick<Reduction>({ReduceOp::kSum, ReduceOp::kSum, ReduceOp::kAvg, premul_sum(0.5)});
  }

  std::vector<Tensor> inputs(std::optional<int> ragged_dim = std::nullopt) {
    std::vector<Tensor> xs;
    for (int64_t rank = 0; rank < g_.size(); ++rank) {
      Dims shape = shape_;
      if (ragged_dim) shape[*ragged_dim] = sizes_[rank];
      xs.push_back(all_.values(shape, dtype_));
    }
    return xs;
  }

  /// Calls into new memory or a strided `out`, now or in the background.
  template <class Call>
  void check(const Tensor& x, const std::optional<Tensor>& expected, const Call& call,
             std::optional<Tensor> out = std::nullopt) {
    const Tensor before = x.clone();
    const bool is_in_place = out.has_value();
    if (!out && expected && own_.one_in(2)) out = own_.like(*expected);
    const Tensor* const target = out ? &*out : nullptr;
    const Tensor result = own_.one_in(4) ? call(g_.async(), target).wait() : call(g_, target);
    expect_same(result, expected.value_or(empty({0}, DType::kUInt8)));
    if (out && expected) expect_same(*out, *expected);
    if (!is_in_place) expect_same(x, before);
  }

  std::optional<Tensor> sometimes(const Tensor& out) {
    return own_.one_in(3) ? std::optional(out) : std::nullopt;
  }

  void reduction(bool to_all) {
    const std::vector<Tensor> xs = inputs();
    const Reduction reduction = op();
    const Tensor x = own_.restrided(xs[g_.rank()]);
    const bool gets = to_all || g_.rank() == root_;
    check(
        x, gets ? std::optional(reduce(xs, reduction)) : std::nullopt,
        [&](const auto& g, const Tensor* out) {
          return to_all ? g.all_reduce(x, reduction, {out}) : g.reduce(x, root_, reduction, {out});
        },
        gets ? sometimes(x.ndim() > 0 && own_.one_in(4) ? x.flip({0}) : x) : std::nullopt);
  }

  void broadcast() {
    const std::vector<Tensor> xs = inputs();
    const Tensor x = own_.restrided(xs[g_.rank()]);
    const Tensor out = own_.one_in(2) ? x : own_.like(x);
    expect_same(g_.broadcast(x, root_, {own_.one_in(2) ? &out : nullptr}), xs[root_]);
  }

  void gather(bool to_all) {
    const std::vector<Tensor> xs = inputs(sizes_.empty() ? std::nullopt : std::optional(dim_));
    const Tensor whole = cat(xs, dim_);
    const bool gets = to_all || g_.rank() == root_;
    const std::optional<Tensor> shared = gets ? sometimes(own_.like(whole)) : std::nullopt;
    const Tensor x = shared ? piece_of(*shared, dim_, sizes_, g_).copy_(xs[g_.rank()])
                            : own_.restrided(xs[g_.rank()]);
    check(
        x, gets ? std::optional(whole) : std::nullopt,
        [&](const auto& g, const Tensor* out) {
          return to_all ? g.all_gather(x, dim_, {sizes_, out})
                        : g.gather(x, root_, dim_, {sizes_, out});
        },
        shared);
  }

  void scatter(bool reduces) {
    const std::vector<Tensor> xs = inputs();
    const Reduction reduction = op();
    const Tensor x = own_.restrided(xs[g_.rank()]);
    const std::optional<Tensor> given =
        g_.rank() == root_ || (rank_device != Device() && own_.one_in(2)) ? std::optional(x)
                                                                          : std::nullopt;
    check(
        x, piece_of(reduces ? reduce(xs, reduction) : xs[root_], dim_, sizes_, g_),
        [&](const auto& g, const Tensor* out) {
          return reduces ? g.reduce_scatter(x, dim_, reduction, {sizes_, out})
                         : g.scatter(given, root_, dim_, {sizes_, out});
        },
        sometimes(piece_of(x, dim_, sizes_, g_)));
  }

  void all_to_all() {
    const int concat = all_.one_in(2) ? dim_ : static_cast<int>(all_.below(shape_.size()));
    std::vector<Tensor> xs = inputs();
    std::vector<Tensor> pieces;
    std::vector<int64_t> own_sizes;
    for (int64_t rank = 0; rank < g_.size(); ++rank) {
      if (!sizes_.empty() && concat == dim_) sizes_ = all_.sizes(shape_[dim_], g_.size());
      if (rank == g_.rank()) own_sizes = sizes_;
      pieces.push_back(piece_of(xs[rank], dim_, sizes_, g_));
    }
    const Tensor expected = cat(pieces, concat);
    const Tensor x = own_.restrided(xs[g_.rank()]);
    check(
        x, expected,
        [&](const auto& g, const Tensor* out) {
          return g.all_to_all(x, dim_, concat, {own_sizes, out});
        },
        expected.shape() == x.shape() ? sometimes(x) : std::nullopt);
  }

  const Group& g_;
  Draw all_;
  Draw own_;
  DType dtype_ = all_.dtype();
  int64_t root_ = all_.below(g_.size());
  Dims shape_;
  int dim_ = 0;
  std::vector<int64_t> sizes_;
};

Mesh draw_mesh(const Group& g, Draw& all) {
  std::vector<int64_t> ranks(g.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  if (all.one_in(2)) {
    for (int64_t& rank : ranks) std::swap(rank, ranks[all.below(g.size())]);
    ranks.resize(1 + all.below(g.size()));
  }
  const int64_t size = std::ssize(ranks);
  const int64_t rows = all.pick<int64_t>({1, 2, 2, 3});
  return Mesh(g, size % rows == 0 && rows > 1 ? Dims{rows, size / rows} : Dims{size}, {}, ranks);
}

/// The same ranks in one process. Meshes of different processes differ there too.
Mesh local_twin(const Mesh& mesh, bool must_differ) {
  Dims shape = mesh.shape();
  while (must_differ && shape.size() < 3) shape.push_back(1);
  return Mesh(std::vector(mesh.size(), Device()), shape);
}

void run_generated_change(const Group& g, uint64_t seed) {
  Draw all(seed);
  Draw own(seed * 64 + g.rank() + 1);
  const Mesh source = draw_mesh(g, all);
  const Mesh target = all.one_in(3) ? draw_mesh(g, all) : source;
  NamedTensors tensors;
  NamedPlacements wanted;
  NamedTensors expected;
  NamedTensors outs;
  const bool casts = all.one_in(3);
  for (int64_t i = all.below(4); i >= 0; --i) {
    const std::string name = std::to_string(i);
    const Dims shape = all.shape(1);
    const DType dtype = all.dtype();
    const Placements from =
        all.placements(source.shape(), shape, dtype, g.size() <= 2 || dtype == DType::kBFloat16);
    Placements to = wanted[name] = all.placements(target.shape(), shape, dtype, true);
    const DistTensor twin = distribute(all.values(shape, dtype), local_twin(source, false), from);
    if (target != source) to.resize(3, Replicate());
    DistTensor result = twin.redistribute(to, {.mesh = local_twin(target, target != source)});
    const auto is_partial = [](const Placement& p) { return std::holds_alternative<Partial>(p); };
    if (casts && std::ranges::none_of(to, is_partial)) {
      result = distribute(zeros(shape, all.dtype()), result.mesh(), to);
      twin.redistribute(to, {.out = &result});
    }
    expected.emplace(name, result);
    const auto own_part = [&](const DistTensor& whole, const Mesh& mesh, bool has_values) {
      if (!mesh.own_rank()) return std::vector<Tensor>();
      const Tensor& local = whole.local(*mesh.own_rank());
      return std::vector{has_values ? own.restrided(local) : own.like(local)};
    };
    tensors.emplace(name, from_local(own_part(twin, source, true), source, from,
                                     all.one_in(2) ? std::optional(shape) : std::nullopt));
    outs.emplace(name, from_local(own_part(result, target, false), target, wanted[name], shape));
  }
  const NamedTensors results =
      redistribute_all(tensors, wanted, {target, casts || own.one_in(2) ? &outs : nullptr});
  for (const auto& [name, result] : results) {
    SCOPED_TRACE(to_string(tensors.at(name).placements()) + " to " + to_string(wanted[name]));
    ASSERT_EQ(result.local().size(), target.own_rank() ? 1 : 0);
    if (target.own_rank())
      expect_same(result.local()[0], expected.at(name).local(*target.own_rank()));
  }
}

class Groups : public testing::TestWithParam<Site> {
 protected:
  /// On devices, the checker must find no race.
  static void run(const std::function<void(const Group&)>& body) {
    const Site& site = GetParam();
    if (!site.has_devices) return run_ranks(site, body);
    Simulation simulation({.devices = std::ssize(site.hosts)});
    run_ranks(site, [&](const Group& g) {
      set_device(rank_device = sim_device(static_cast<int>(g.rank())));
      body(g);
    });
    simulation.finish();
  }
};

TEST_P(Groups, GeneratedCollectivesMatchThoseOfOneProcess) {
  run([](const Group& g) {
    for (uint64_t seed = 0; seed < 250 && !HasFailure(); ++seed) {
      SCOPED_TRACE("seed " + std::to_string(seed));
      GeneratedCall(g, seed).run();
    }
  });
}

TEST_P(Groups, GeneratedChangesOfShardingMatchThoseOfOneProcess) {
  run([](const Group& g) {
    for (uint64_t seed = 0; seed < 120 && !HasFailure(); ++seed) {
      SCOPED_TRACE("seed " + std::to_string(seed));
      run_generated_change(g, seed);
    }
  });
}

TEST(GroupHeaps, GeneratedCallsMatchThoseOfOneProcess) {
  for (const int size : {2, 3}) {
    run_ranks({"", std::vector(size, 0)}, [](const Group& g) {
      heap_owner = &g;
      for (uint64_t seed = 0; seed < 200 && !testing::Test::HasFailure(); ++seed) {
        SCOPED_TRACE("seed " + std::to_string(seed));
        GeneratedCall(g, seed).run();
        if (seed % 2 == 0) run_generated_change(g, seed);
      }
      heap_owner = nullptr;
      EXPECT_GT(g.communicator()->lockstep().num_heap_reads(), 20);
    });
  }
}

TEST_P(Groups, MessagesFindTheirTagsInAnyOrder) {
  run([](const Group& g) {
    const int64_t next = (g.rank() + 1) % g.size();
    const int64_t previous = (g.rank() + g.size() - 1) % g.size();
    Draw own(g.rank());
    for (uint64_t seed = 0; seed < 20; ++seed) {
      const auto message = [&](int64_t sender, int64_t tag) {
        Draw draw(seed * 1000 + sender * 10 + tag);
        const Dims shape = draw.shape(0);
        return draw.values(shape, draw.dtype());
      };
      std::vector<Work> sends;
      for (const int64_t tag : {0, 1, 2})
        sends.push_back(g.async().send(own.restrided(message(g.rank(), tag)), next, tag));
      const Tensor last = own.like(message(previous, 2));
      const Work anyone = g.async().recv(last, std::nullopt, 2);
      if (seed % 2 == 0) g.barrier();
      for (const int64_t tag : {1, 0}) {
        const Tensor expected = message(previous, tag);
        expect_same(g.recv(own.like(expected), previous, tag), expected);
      }
      expect_same(anyone.wait(), message(previous, 2));
      EXPECT_EQ(anyone.source(), previous);
      for (const Work& send : sends) send.wait();
    }
  });
}

TEST_P(Groups, SubgroupsWorkBesideTheirParent) {
  run([](const Group& g) {
    const std::optional<Group> part =
        g.split(g.rank() == 1 ? std::nullopt : std::optional(g.rank() % 2), -g.rank());
    const Work whole = g.async().all_reduce(zeros({1}, DType::kInt64).fill_(1));
    ASSERT_EQ(part.has_value(), g.rank() != 1);
    std::vector<int64_t> members;
    for (int64_t rank = g.size() - 1; rank >= 0; --rank) {
      if (rank != 1 && rank % 2 == g.rank() % 2) members.push_back(rank);
    }
    if (part) {
      expect_same(part->all_gather(zeros({1}, DType::kInt64).fill_(g.rank())),
                  Tensor::wrap(members.data(), {std::ssize(members)}, DType::kInt64));
      GeneratedCall(*part, 7).run();
    }
    expect_same(whole.wait(), zeros({1}, DType::kInt64).fill_(g.size()));
  });
}

INSTANTIATE_TEST_SUITE_P(
    , Groups,
    testing::Values(
        Site{"alone", {0}}, Site{"two", {0, 0}}, Site{"three", {0, 0, 0}},
        Site{"seven", {0, 0, 0, 0, 0, 0, 0}}, Site{"two_hosts", {0, 1, 0, 1, 0, 1}},
        Site{"uneven_hosts", {0, 0, 1, 2}}, Site{"devices", {0, 0, 1}, true},
        Site{"two_devices", {0, 0}, true},
        Site{.name = "native_sums", .hosts = {0, 0, 1, 1, 2, 2}, .has_sums = true},
        Site{.name = "relayed",
             .hosts = {0, 0, 1, 1, 2},
             .tuning = {.network_slot_bytes = 512, .least_cell_bytes = 128}},
        Site{.name = "no_threads", .hosts = {0, 1, 2}, .has_sums = true, .has_threads = false}),
    [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace restride::test
