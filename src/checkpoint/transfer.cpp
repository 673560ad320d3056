#include "checkpoint/transfer.h"

#include <algorithm>
#include <tuple>

#include "checkpoint/mapping/casts.h"
#include "checkpoint/stores/data_files.h"
#include "checkpoint/verify.h"
#include "plan/move/cover.h"
#include "runtime/device/runtime.h"

namespace restride::checkpoint {
namespace {

/// Cuts a shape into boxes that are contiguous in row-major order.
class Slabs {
 public:
  Slabs(const Dims& shape, int64_t max_elements) : shape_(shape), slab_(shape), grid_(shape) {
    for (int d = shape.size() - 1; d >= 0; --d) {
      slab_[d] = std::clamp<int64_t>(max_elements, 1, std::max<int64_t>(shape[d], 1));
      grid_[d] = ceil_div(shape[d], slab_[d]);
      max_elements = slab_[d] < shape[d] ? 1 : max_elements / slab_[d];
    }
  }

  int64_t count() const { return product(grid_); }
  Box operator[](int64_t index) const {
    Box box{unravel(index, grid_), slab_};
    for (int d = 0; d < shape_.size(); ++d) {
      box.start[d] *= slab_[d];
      box.shape[d] = std::min(slab_[d], shape_[d] - box.start[d]);
    }
    return box;
  }

 private:
  Dims shape_;
  Dims slab_;
  Dims grid_;
};

/// What all tensors with one shape and the same shards on both sides have in common.
struct Route {
  /// The boxes to take from each source shard that is read at all.
  std::map<size_t, std::vector<Box>> boxes_of_shard;
  /// The target shards that hold each region: replicas are assembled once.
  std::map<const plan::Region*, std::vector<size_t>> replicas;
  Slabs slabs;
};

Route make_route(const CatalogTensor& from, const CatalogTensor& to, int64_t slab_bytes) {
  std::map<size_t, std::vector<Box>> boxes;
  for (const plan::Cover::Cell& cell : plan::find_cover(from.shape, from.regions()).cells)
    boxes[cell.shard].push_back(cell.box);
  std::map<const plan::Region*, std::vector<size_t>> replicas;
  for (size_t i = 0; i < to.pieces.size(); ++i) replicas[to.pieces[i].region].push_back(i);
  // Shards that overlap in part are read together with what they share.
  int64_t stored = 0;
  for (const auto& entry : boxes)
    stored += product(plan::local_shape(*from.pieces[entry.first].region));
  const int64_t excess = stored > 0 ? ceil_div(stored, product(from.shape)) : 1;
  const int64_t element_bytes = std::max(itemsize(from.dtype) * excess, itemsize(to.dtype));
  return {std::move(boxes), std::move(replicas), Slabs(from.shape, slab_bytes / element_bytes)};
}

std::optional<Box> intersect(const Box& a, const Box& b) {
  Box shared = a;
  for (int d = 0; d < a.shape.size(); ++d) {
    const Interval both = restride::intersect(Interval{a.start[d], a.start[d] + a.shape[d]},
                                              Interval{b.start[d], b.start[d] + b.shape[d]});
    if (both.empty()) return std::nullopt;
    shared.start[d] = both.begin;
    shared.shape[d] = both.size();
  }
  return shared;
}

/// The part of a box that a shard holds, as a view of the shard's local tensor.
Layout local_view(const plan::Region& shard, const Box& box) {
  Layout view = Layout::contiguous(plan::local_shape(shard));
  for (int d = 0; d < box.shape.size(); ++d) {
    view = view.slice(d, shard[d].count_below(box.start[d]),
                      shard[d].count_below(box.start[d] + box.shape[d]));
  }
  return view;
}

/// One thread's share of the work.
class SlabMover {
 public:
  explicit SlabMover(const DataFiles& sources) : sources_(sources) {}

  /// The packed elements, until the next call.
  std::span<const std::byte> load(const CatalogTensor& from, const Route& route, const Box& slab) {
    read(from, route, slab);
    return assemble(plan::to_region(slab), from.dtype, from.dtype);
  }

  void move(const std::string& name, const CatalogTensor& from, const CatalogTensor& to,
            const Route& route, const Box& slab, DataFiles& targets) {
    read(from, route, slab);
    bool may_overflow = false;
    for (const auto& [region, replicas] : route.replicas) {
      const Layout view = local_view(*region, slab);
      if (view.numel() == 0) continue;
      const std::span<const std::byte> bytes =
          assemble(plan::intersect(*region, plan::to_region(slab)), from.dtype, to.dtype);
      may_overflow = may_overflow || (to.dtype != from.dtype && has_infinity(bytes, to.dtype));
      for (const size_t replica : replicas) {
        const StoredShard& piece = to.pieces[replica];
        targets.write(piece.file, piece.offset_bytes + view.offset() * itemsize(to.dtype), bytes);
      }
    }
    // An infinity may be the source's own, as in a mask.
    if (may_overflow) {
      refuse_overflow(name, assemble(plan::to_region(slab), from.dtype, from.dtype), from.dtype,
                      to.dtype);
    }
  }

 private:
  /// A box of the slab, and where it lies in the input buffer.
  struct Loaded {
    plan::Region region;
    Layout layout;
  };
  struct Read {
    const StoredShard* piece;
    Interval elements;
  };

  void read(const CatalogTensor& from, const Route& route, const Box& slab) {
    loaded_.clear();
    std::vector<Read> reads;
    int64_t total = 0;
    for (const auto& [shard, boxes] : route.boxes_of_shard) {
      const StoredShard& piece = from.pieces[shard];
      Interval elements;
      // Boxes come in row-major order of their starts, so the first one starts the stretch.
      for (const Box& box : boxes) {
        const std::optional<Box> shared = intersect(box, slab);
        if (!shared) continue;
        const Layout view = local_view(*piece.region, *shared);
        if (elements.empty()) elements.begin = view.offset();
        elements.end = std::max(elements.end, view.max_offset() + 1);
        loaded_.push_back(
            {plan::to_region(*shared),
             Layout(view.shape(), view.strides(), total + view.offset() - elements.begin)});
      }
      if (!elements.empty()) reads.push_back({&piece, elements});
      total += elements.size();
    }
    const int64_t element_bytes = itemsize(from.dtype);
    input_ = input_buffer_.first(total * element_bytes);
    std::span<std::byte> rest = input_;
    for (const auto& [piece, elements] : reads) {
      const auto size = static_cast<size_t>(elements.size() * element_bytes);
      sources_.read(piece->file, piece->offset_bytes + elements.begin * element_bytes,
                    rest.first(size));
      rest = rest.subspan(size);
    }
  }

  /// The packed elements of `wanted`, a region within the slab.
  std::span<const std::byte> assemble(const plan::Region& wanted, DType from, DType to) {
    const Layout packed = Layout::contiguous(plan::local_shape(wanted));
    std::vector<plan::Move> moves;
    for (const Loaded& loaded : loaded_) {
      plan::for_each_shared_box(
          loaded.region, wanted, [&](const Dims& shape, const Dims& in_src, const Dims& in_dst) {
            plan::Operand source = plan::Operand::of(1, from, loaded.layout, in_src);
            source.offset_bytes += loaded.layout.offset() * itemsize(from);
            moves.push_back(
                {shape, plan::Operand::of(0, to, packed, in_dst), {source}, plan::Expr()});
          });
    }
    plan::Plan plan(std::move(moves));
    if (const plan::Move& first = plan.moves().front();
        plan.moves().size() == 1 && first.is_plain_copy() &&
        first.sources[0].strides_bytes == first.dst.strides_bytes) {
      return input_.subspan(first.sources[0].offset_bytes, plan.bytes_written());
    }
    const std::span<std::byte> output = output_buffer_.first(plan.bytes_written());
    const Tensor dst = Tensor::wrap(output.data(), {std::ssize(output)}, DType::kUInt8);
    const Tensor src = Tensor::wrap(input_.data(), {std::ssize(input_)}, DType::kUInt8);
    const std::array tensors = {&dst, &src};
    runtime::Executor& executor = runtime::Runtime::cpu().executor();
    executor.run({"reshard", {tensors}}, executor.compile(std::move(plan)));
    return output;
  }

  const DataFiles& sources_;
  ByteBuffer input_buffer_;
  ByteBuffer output_buffer_;
  std::span<std::byte> input_;
  std::vector<Loaded> loaded_;
};

}  // namespace

void transfer(const Catalog& source, const Catalog& target, WorkBudget budget,
              const ProgressFn& progress) {
  struct SlabJob {
    const std::string* name;
    const CatalogTensor* from;
    const CatalogTensor* to;
    const Route* route;
  };
  using Regions = std::vector<const plan::Region*>;
  std::map<std::tuple<Regions, Regions, DType, DType>, Route> routes;
  std::vector<SlabJob> tasks;
  std::vector<int64_t> slabs;
  int64_t total_bytes = 0;
  for (const auto& [name, from] : source.tensors) {
    if (from.size_bytes() == 0) continue;
    const CatalogTensor& to = target.tensors.at(name);
    // Shards cover their tensor, so equal regions imply an equal shape.
    auto key = std::tuple(from.regions(), to.regions(), from.dtype, to.dtype);
    auto route = routes.find(key);
    if (route == routes.end())
      route = routes.emplace(std::move(key), make_route(from, to, budget.slab_bytes)).first;
    tasks.push_back({&name, &from, &to, &route->second});
    slabs.push_back(route->second.slabs.count());
    total_bytes += from.size_bytes();
  }

  const DataFiles sources(source.files, File::Mode::kRead);
  DataFiles targets(target.files, File::Mode::kUpdate);
  targets.use_huge_pages(budget, progress);
  std::vector<SlabMover> movers(budget.threads, SlabMover(sources));
  run_slabs(slabs, budget.threads, total_bytes, progress,
            [&](int64_t worker, size_t tensor, int64_t slab) {
              const SlabJob& task = tasks[tensor];
              const Box box = task.route->slabs[slab];
              movers[worker].move(*task.name, *task.from, *task.to, *task.route, box, targets);
              return product(box.shape) * itemsize(task.from->dtype);
            });
  targets.close();
}

void read_rows(const Catalog& catalog, const CatalogTensor& tensor, int64_t step,
               FunctionRef<void(int64_t, const Tensor&)> visit) {
  if (tensor.size_bytes() == 0) return;
  check_replicas(catalog, WorkBudget::within(kDefaultMemoryBytes), {}, &tensor);
  const DataFiles files(catalog.files, File::Mode::kRead);
  const Route route = make_route(tensor, tensor, /*slab_bytes=*/0);
  const Slabs slabs(tensor.shape, step * (product(tensor.shape) / tensor.shape[0]));
  SlabMover mover(files);
  for (int64_t i = 0; i < slabs.count(); ++i) {
    const Box slab = slabs[i];
    auto* const data = const_cast<std::byte*>(mover.load(tensor, route, slab).data());
    visit(slab.start[0], Tensor::wrap(data, slab.shape, tensor.dtype, {.read_only = true}));
  }
}

}  // namespace restride::checkpoint
