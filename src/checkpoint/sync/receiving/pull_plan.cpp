#include "checkpoint/sync/receiving/pull_plan.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/quantized/block_grid.h"
#include "checkpoint/quantized/computed.h"
#include "checkpoint/transfer/boxes.h"
#include "core/numbers/dtype_traits.h"
#include "plan/move/cover.h"
#include "runtime/memory/pinned.h"

namespace restride::checkpoint::weight_sync {
namespace {

const EncodedWeight* encoded_in(const Catalog& catalog, const StoredShard& shard) {
  const Computed* const computed = catalog.computed(shard);
  return computed != nullptr ? std::get_if<EncodedWeight>(&computed->recipe) : nullptr;
}

/// `tensor` has the elements of `held`.
Tensor view_of(const Tensor& tensor, const Box& held, const Box& wanted) {
  Dims start = wanted.start;
  for (int d = 0; d < start.size(); ++d) start[d] -= held.start[d];
  return with_layout(tensor, {wanted.shape, tensor.strides(),
                              tensor.layout().offset() + dot(start, tensor.strides())});
}

class PullPlanner {
 public:
  PullPlanner(const SenderCatalog& sender, const Catalog& mapped, OwnStreams& streams)
      : sender_(sender), mapped_(mapped), streams_(streams), waves_(1) {}

  void fill(const std::string& name, const Box& box, const Tensor& out) {
    name_ = &name;
    fill(mapped_.tensors.at(name), box, out, waves_.front());
  }

  std::vector<Wave> finish() {
    std::vector<Wave> done;
    done.reserve(waves_.size());
    for (Draft& draft : waves_) {
      done.push_back({std::move(draft.tasks),
                      {std::move(draft.padding).compile("receive"),
                       std::move(draft.quantizing).compile("receive"),
                       std::move(draft.placing).compile("receive")}});
    }
    return done;
  }

 private:
  struct Draft {
    std::vector<Task> tasks;
    MoveBatch padding, quantizing, placing;
  };
  struct Gathered {
    Tensor codes;
    Tensor scales;
  };
  struct Scratch {
    Tensor bytes;
    int64_t used = 0;
  };

  /// Small enough to stay in the cache, or large enough to fill a GPU.
  static int64_t scratch_bytes(Device device) {
    return device == Device() ? 16 * kMiB : 128 * kMiB;
  }

  const std::vector<plan::Cover::Cell>& cells_of(const CatalogTensor& tensor) {
    const auto [entry, is_new] = covers_.try_emplace(tensor.regions());
    if (is_new) entry->second = plan::find_cover(tensor.shape, entry->first);
    RESTRIDE_CHECK(!entry->second.gap && !entry->second.too_fragmented,
                   "the shards of tensor {} cut it into more than {} boxes", quote(*name_),
                   plan::Cover::kMaxCells);
    return entry->second.cells;
  }

  Task task_for(const StoredShard& shard, const Box& box, Read::Form form,
                const Tensor& out) const {
    const RemotePart& part = sender_.parts[shard.file];
    const ComputedView view(part.dtype, sender_.shapes[part.rank].at(part.number), shard,
                            local_view(shard.layout(), *shard.region, box));
    return {part.rank, part.dtype, {part.number, view.box.start, box.shape, view.dims, form}, out};
  }

  void fill(const CatalogTensor& from, const Box& box, const Tensor& out, Draft& wave) {
    for (const plan::Cover::Cell& cell : cells_of(from)) {
      const std::optional<Box> shared = overlap(cell.box, box);
      if (!shared) continue;
      const StoredShard& shard = from.pieces[cell.shard];
      const Tensor to = view_of(out, box, *shared);
      const Computed* const computed = mapped_.computed(shard);
      if (computed == nullptr) {
        wave.tasks.push_back(task_for(shard, *shared, Read::Form::kValues, to));
      } else if (const auto* const value = std::get_if<ElementBytes>(&computed->recipe)) {
        wave.padding.add_fill(
            to, from.dtype == to.dtype()
                    ? *value
                    : encode_element(to.dtype(), decode_element(from.dtype, value->data())));
      } else {
        const EncodedWeight* const encoded = encoded_in(mapped_, shard);
        RESTRIDE_CHECK(
            encoded != nullptr,
            "the sender's {} is quantized already; receive its codes and scales as they are",
            quote(*name_));
        const ComputedView view(*computed, shard,
                                local_view(shard.layout(), *shard.region, *shared));
        quantize(*encoded, view.box, with_layout(to, view.box_in(to.layout())));
      }
    }
  }

  /// `box` is of the codes, or of the scales.
  void quantize(const EncodedWeight& weight, const Box& box, const Tensor& out) {
    const BlockGrid grid(weight.input.shape);
    const Box values = weight.gives_scales ? grid.elements_of(box) : box;
    std::vector<Box> edges = {values};
    std::vector<plan::Cover::Cell> near;
    for (const plan::Cover::Cell& cell : cells_of(weight.input)) {
      if (!overlap(cell.box, values)) continue;
      edges.push_back(cell.box);
      near.push_back(cell);
    }
    for (const Box& blocks : grid.cut(grid.blocks_of(values), edges)) {
      const Box elements = grid.elements_of(blocks);
      const auto holder = std::ranges::find_if(
          near, [&](const auto& cell) { return overlap(cell.box, elements) == elements; });
      const StoredShard* const shard =
          holder != near.end() ? &weight.input.pieces[holder->shard] : nullptr;
      if (shard != nullptr && mapped_.computed(*shard) == nullptr &&
          overlap(values, elements) == elements) {
        waves_.front().tasks.push_back(task_for(
            *shard, elements, weight.gives_scales ? Read::Form::kScales : Read::Form::kCodes,
            view_of(out, box, weight.gives_scales ? blocks : elements)));
        continue;
      }
      const Slabs tiles(blocks, scratch_bytes(out.device()) / (16 * kFp8Block * kFp8Block));
      for (int64_t i = 0; i < tiles.count(); ++i) {
        const Gathered& made = gather(weight, grid, tiles[i], out.device());
        const Box held = weight.gives_scales ? tiles[i] : grid.elements_of(tiles[i]);
        const Box wanted = *overlap(held, box);
        waves_.back().placing.add(
            Read::Form::kValues, view_of(out, box, wanted),
            view_of(weight.gives_scales ? made.scales : made.codes, held, wanted));
      }
    }
  }

  /// In the last wave. By name, a weight's scales come right after its codes, and find them here.
  const Gathered& gather(const EncodedWeight& weight, const BlockGrid& grid, const Box& blocks,
                         Device device) {
    const std::pair place(device.type, device.index);
    const std::tuple key(weight.found.get(), place, plan::to_region(blocks));
    if (const auto known = gathered_.find(key); known != gathered_.end()) return known->second;
    if (!scratch_.contains(place))
      scratch_.emplace(place, Scratch{streams_.allocate(scratch_bytes(device), device)});
    Scratch& scratch = scratch_.at(place);
    const Box elements = grid.elements_of(blocks);
    const int64_t most_bytes = product(elements.shape) * (itemsize(weight.input.dtype) + 1) +
                               4 * product(blocks.shape) + kKiB;
    if (scratch.used + most_bytes > scratch.bytes.numel()) {
      waves_.emplace_back();
      gathered_.clear();
      for (auto& [ignored, own] : scratch_) own.used = 0;
    }
    const auto take = [&](const Dims& shape, DType dtype) {
      const int64_t end = scratch.used + round_up(product(shape) * itemsize(dtype), 256);
      return view_in(scratch.bytes, std::exchange(scratch.used, end), shape, dtype);
    };
    const Tensor values = take(elements.shape, weight.input.dtype);
    const Gathered made{take(elements.shape, DType::kFloat8E4M3FN),
                        take(blocks.shape, DType::kFloat32)};
    fill(weight.input, elements, values, waves_.back());
    waves_.back().quantizing.add(Read::Form::kCodes, made.codes, values);
    waves_.back().quantizing.add(Read::Form::kScales, made.scales, values);
    return gathered_.emplace(key, made).first->second;
  }

  const SenderCatalog& sender_;
  const Catalog& mapped_;
  OwnStreams& streams_;
  const std::string* name_ = nullptr;
  std::deque<Draft> waves_;
  std::map<std::vector<const plan::Region*>, plan::Cover> covers_;
  std::map<std::pair<DeviceType, int>, Scratch> scratch_;
  std::map<std::tuple<const FoundScales*, std::pair<DeviceType, int>, plan::Region>, Gathered>
      gathered_;
};

}  // namespace

std::vector<Wave> plan_pull(const SenderCatalog& sender, const Catalog& mapped,
                            const Catalog& state, OwnStreams& streams) {
  PullPlanner planner(sender, mapped, streams);
  for (const auto& [name, tensor] : state.tensors) {
    for (const StoredShard& shard : tensor.pieces) {
      const Tensor& local = state.live[shard.file];
      if (local.numel() == 0) continue;
      for (const Box& box : boxes_of(*shard.region)) {
        planner.fill(name, box, with_layout(local, local_view(local.layout(), *shard.region, box)));
      }
    }
  }
  return planner.finish();
}

RangeCheck::RangeCheck(const Catalog& mapped, const Catalog& state, OwnStreams& streams) {
  for (const auto& [name, tensor] : state.tensors) {
    const CatalogTensor& from = mapped.tensors.at(name);
    const bool is_scale = std::ranges::any_of(from.pieces, [&](const StoredShard& shard) {
      const EncodedWeight* const encoded = encoded_in(mapped, shard);
      return encoded != nullptr && encoded->gives_scales;
    });
    const bool may_overflow = tensor.dtype == DType::kFloat16 && from.dtype != tensor.dtype &&
                              is_floating(from.dtype) && !is_float8(from.dtype);
    for (const StoredShard& shard : tensor.pieces) {
      const Tensor& local = state.live[shard.file];
      if ((!is_scale && !may_overflow) || local.numel() == 0) continue;
      by_device_[{local.device().type, local.device().index}].watched.push_back(
          {name, is_scale, local.ndim() > 0 ? local : local.unsqueeze(0)});
    }
  }
  // One team of threads reduces each result, so a large tensor goes by rows first.
  const auto rows_of = [](const Tensor& tensor) {
    return tensor.numel() > 64 * kKiB && tensor.ndim() > 1 ? tensor.numel() / tensor.shape().back()
                                                           : 0;
  };
  std::array<MoveBatch, 2> batches;
  for (auto& [key, own] : by_device_) {
    int64_t count = 0;
    for (const Watched& one : own.watched) count += rows_of(one.tensor);
    Device device{key.first, key.second};
    const Tensor all = streams.allocate(4 * count, device);
    const Layout each = Layout::contiguous({std::ssize(own.watched)});
    own.largest =
        device == Device()
            ? empty(each.shape(), DType::kFloat32)
            : Tensor(runtime::allocate_staging(*runtime::Runtime::of(device), 4 * each.numel()),
                     each, DType::kFloat32);
    for (int64_t i = 0, used = 0; i < std::ssize(own.watched); ++i) {
      Tensor values = own.watched[i].tensor;
      if (const int64_t rows = rows_of(values); rows > 0) {
        Dims shape = values.shape();
        shape.erase(shape.size() - 1);
        const Tensor of_rows =
            view_in(all, 4 * std::exchange(used, used + rows), shape, DType::kFloat32);
        batches[0].add_largest(of_rows, std::exchange(values, of_rows));
      }
      batches[1].add_largest(own.largest->select(0, i), values);
    }
  }
  for (size_t i = 0; i < batches.size(); ++i) stages_[i] = std::move(batches[i]).compile("receive");
}

void RangeCheck::enqueue(OwnStreams& streams) const {
  for (const Plans& stage : stages_) streams.enqueue(stage);
}

void RangeCheck::judge() const {
  for (const auto& [key, own] : by_device_) {
    const std::span largest(static_cast<const float*>(own.largest->data_ptr()), own.watched.size());
    for (size_t i = 0; i < largest.size(); ++i) {
      const Watched& one = own.watched[i];
      RESTRIDE_CHECK(
          !one.is_scale || std::isfinite(largest[i]),
          "the weight of {} holds inf or NaN, which no scale can stand for; it cannot be quantized",
          quote(one.name));
      RESTRIDE_CHECK(!std::isinf(largest[i]),
                     "tensor {} holds inf as float16; give it a dtype with a wider range",
                     quote(one.name));
    }
  }
}

}  // namespace restride::checkpoint::weight_sync
