#include "checkpoint/transfer/slab_reader.h"

#include <algorithm>

#include "checkpoint/quantized/codec.h"
#include "plan/move/cover.h"
#include "restride/ops/ops.h"
#include "runtime/device/runtime.h"

namespace restride::checkpoint {

Tensor live_view(const Catalog& catalog, const CatalogTensor& tensor, const Box& box) {
  for (const StoredShard& shard : tensor.pieces) {
    const Tensor& local = catalog.live[shard.file];
    if (local.numel() == 0) continue;
    const Layout view = local_view(local.layout(), *shard.region, box);
    if (view.shape() == box.shape) return {local.storage(), view, local.dtype()};
  }
  fail<Error>("no tensor of this rank holds {}", to_string(plan::to_region(box)));
}

SourceBoxes::SourceBoxes(const Catalog& catalog, const CatalogTensor& tensor, const Box& wanted) {
  if (catalog.is_live()) return;
  const plan::Cover cover = plan::find_cover(tensor.shape, tensor.regions());
  for (const plan::Cover::Cell& cell : cover.cells) {
    if (overlap(cell.box, wanted)) of_shard[cell.shard].push_back(cell.box);
  }
  if (!cover.partial_overlap) return;
  int64_t stored = 0;
  for (const StoredShard& shard : tensor.pieces)
    stored += product(plan::local_shape(*shard.region));
  excess = ceil_div(stored, product(tensor.shape));
}

SourceBoxes SourceBoxes::within(const Box& wanted) const {
  SourceBoxes fewer;
  fewer.excess = excess;
  for (const auto& [shard, boxes] : of_shard) {
    for (const Box& box : boxes) {
      if (overlap(box, wanted)) fewer.of_shard[shard].push_back(box);
    }
  }
  return fewer;
}

std::vector<int64_t> read_integers(const Catalog& catalog, const std::string& name) {
  catalog.locate(std::array{&name}, {});
  const CatalogTensor& tensor = catalog.tensors.at(name);
  const Box all = Box::whole(tensor.shape);
  const SourceFiles files(catalog);
  SlabReader reader(catalog, files);
  reader.read(tensor, {catalog, tensor, all}, all);
  std::vector<int64_t> values(product(tensor.shape));
  reader.assemble(plan::to_region(all), DType::kInt64, std::as_writable_bytes(std::span(values)));
  return values;
}

Layout SlabReader::read_shard(const StoredShard& shard, const Layout& view,
                              std::span<std::byte> bytes) {
  const Computed* const computed = catalog_.computed(shard);
  if (computed == nullptr) return files_.read(shard, view, itemsize(dtype_), bytes, window_);
  const ComputedView part(*computed, shard, view);
  const Tensor out = Tensor::wrap(bytes.data(), view.shape(), dtype_);
  compute(*computed, part.box, {out.storage(), part.box_in(out.layout()), dtype_});
  return out.layout();
}

Tensor SlabReader::fetch(const CatalogTensor& input, const Box& box, Device device) {
  Tensor fetched = empty(box.shape, input.dtype, device);
  if (const auto held = read_ahead_.find(&input); held != read_ahead_.end()) {
    const auto& [around, all] = held->second;
    if (overlap(around, box) == box) {
      copy(fetched,
           {all.storage(), local_view(all.layout(), plan::to_region(around), box), all.dtype()});
      return fetched;
    }
  }
  if (!inputs_) inputs_ = std::make_unique<SlabReader>(catalog_, files_);
  const SourceBoxes& boxes =
      input_boxes_.try_emplace(input.regions(), catalog_, input, Box::whole(input.shape))
          .first->second;
  const std::span<std::byte> bytes = device_buffers_.reserve(fetched);
  inputs_->read(input, boxes, box, bytes);
  inputs_->assemble(plan::to_region(box), input.dtype, bytes);
  device_buffers_.upload(fetched);
  return fetched;
}

bool SlabReader::read_codes_ahead(const CatalogTensor& tensor, const SourceBoxes& boxes,
                                  const Box& slab) {
  read_ahead_.clear();
  if (boxes.of_shard.size() != 1) return false;
  const StoredShard& shard = tensor.pieces[boxes.of_shard.begin()->first];
  const Computed* const computed = catalog_.computed(shard);
  const auto* const decoded = computed ? std::get_if<DecodedWeight>(&computed->recipe) : nullptr;
  if (decoded == nullptr || shard.strides == nullptr) return false;
  const ComputedView part(*computed, shard, local_view(shard.layout(), *shard.region, slab));
  for (const QuantizedField* field : decoded->weight.fields()) {
    const Box box = field->box_for(part.box);
    Tensor all = fetch(field->tensor, box, Device());
    read_ahead_.try_emplace(&field->tensor, box, std::move(all));
  }
  return true;
}

void SlabReader::compute(const Computed& computed, const Box& box, const Tensor& out) {
  if (const auto* const constant = std::get_if<ElementBytes>(&computed.recipe)) {
    ElementBytes value = *constant;
    return copy(out, Tensor::wrap(value.data(), {}, out.dtype()).expand(out.shape()));
  }
  const auto inputs = std::bind_front(&SlabReader::fetch, this);
  const auto* const encoded = std::get_if<EncodedWeight>(&computed.recipe);
  encoded != nullptr ? quantize_box(*encoded, box, out, inputs)
                     : dequantize_box(std::get<DecodedWeight>(computed.recipe), box, out, inputs);
}

bool SlabReader::compute_on_gpu(const CatalogTensor& tensor, const SourceBoxes& boxes,
                                const Box& slab, const Tensor& out) {
  if (!is_on_gpu(out) || out.dtype() != tensor.dtype || boxes.of_shard.empty()) return false;
  for (const auto& [number, own] : boxes.of_shard) {
    const Computed* const computed = catalog_.computed(tensor.pieces[number]);
    if (computed == nullptr || std::holds_alternative<ElementBytes>(computed->recipe)) return false;
  }
  device_buffers_.run_on_stream(out, [&] {
    for (const auto& [number, own] : boxes.of_shard) {
      const StoredShard& shard = tensor.pieces[number];
      const Computed& computed = *catalog_.computed(shard);
      for (const Box& box : own) {
        const std::optional<Box> shared = overlap(box, slab);
        if (!shared) continue;
        const ComputedView part(computed, shard,
                                local_view(shard.layout(), *shard.region, *shared));
        const Layout place = local_view(out.layout(), plan::to_region(slab), *shared);
        compute(computed, part.box, {out.storage(), part.box_in(place), out.dtype()});
      }
    }
  });
  return true;
}

void SlabReader::read(const CatalogTensor& tensor, const SourceBoxes& boxes, const Box& slab,
                      std::span<std::byte> out) {
  loaded_.clear();
  dtype_ = tensor.dtype;
  if (catalog_.is_live()) {
    input_ = device_buffers_.download(live_view(catalog_, tensor, slab));
  } else if (!read_packed(tensor, boxes, slab, out)) {
    return read_by_shard(tensor, boxes, slab);
  }
  loaded_.push_back({plan::to_region(slab), Layout::contiguous(slab.shape)});
}

bool SlabReader::read_packed(const CatalogTensor& tensor, const SourceBoxes& boxes, const Box& slab,
                             std::span<std::byte> out) {
  struct Read {
    const StoredShard* shard;
    Layout view;
    int64_t first;
  };
  std::vector<Read> reads;
  const plan::Region whole = plan::to_region(slab);
  for (const auto& [number, own] : boxes.of_shard) {
    const StoredShard& shard = tensor.pieces[number];
    for (const Box& box : own) {
      const std::optional<Box> shared = overlap(box, slab);
      if (!shared) continue;
      const Layout place = local_view(Layout::contiguous(slab.shape), whole, *shared);
      const bool is_strided = shard.strides != nullptr && catalog_.computed(shard) == nullptr;
      if (is_strided || !place.is_contiguous()) return false;
      reads.push_back({&shard, local_view(shard.layout(), *shard.region, *shared), place.offset()});
    }
  }
  const int64_t element_bytes = itemsize(dtype_);
  input_ = out.empty() ? input_buffer_.first(product(slab.shape) * element_bytes) : out;
  for (const auto& [shard, view, first] : reads) {
    read_shard(*shard, view, input_.subspan(first * element_bytes));
  }
  return true;
}

void SlabReader::read_by_shard(const CatalogTensor& tensor, const SourceBoxes& boxes,
                               const Box& slab) {
  // All that a shard has of the slab is one read, however many boxes are taken from it.
  std::vector<std::pair<size_t, Layout>> reads;
  int64_t total = 0;
  for (const auto& [number, own] : boxes.of_shard) {
    if (std::ranges::none_of(own, [&](const Box& box) { return overlap(box, slab).has_value(); })) {
      continue;
    }
    const StoredShard& shard = tensor.pieces[number];
    total +=
        reads.emplace_back(number, local_view(shard.layout(), *shard.region, slab)).second.numel();
  }
  const int64_t element_bytes = itemsize(dtype_);
  input_ = input_buffer_.first(total * element_bytes);
  int64_t first = 0;
  for (const auto& [number, view] : reads) {
    const StoredShard& shard = tensor.pieces[number];
    const Layout read = read_shard(shard, view, input_.subspan(first * element_bytes));
    const plan::Region held = plan::intersect(*shard.region, plan::to_region(slab));
    for (const Box& box : boxes.of_shard.at(number)) {
      if (const std::optional<Box> shared = overlap(box, slab)) {
        loaded_.push_back({plan::to_region(*shared),
                           local_view(Layout(read.shape(), read.strides(), first), held, *shared)});
      }
    }
    first += view.numel();
  }
}

std::span<const std::byte> SlabReader::assemble(const plan::Region& wanted, DType dtype,
                                                std::span<std::byte> out) {
  const Layout packed = Layout::contiguous(plan::local_shape(wanted));
  const int64_t size_bytes = packed.numel() * itemsize(dtype);
  if (loaded_.size() == 1 && dtype == dtype_ && plan::is_single_box(wanted)) {
    const Layout view = local_view(loaded_[0].layout, loaded_[0].region, bounds(wanted));
    const std::byte* const first = input_.data() + view.offset() * itemsize(dtype);
    if (view.is_contiguous() && (out.empty() || out.data() == first)) {
      return {first, static_cast<size_t>(size_bytes)};
    }
  }
  std::vector<plan::Move> moves;
  for (const Loaded& loaded : loaded_) {
    plan::for_each_shared_box(
        loaded.region, wanted, [&](const Dims& shape, const Dims& in_src, const Dims& in_dst) {
          plan::Operand source = plan::Operand::of(1, dtype_, loaded.layout, in_src);
          source.offset_bytes += loaded.layout.offset() * itemsize(dtype_);
          moves.push_back(
              {shape, plan::Operand::of(0, dtype, packed, in_dst), {source}, plan::Expr()});
        });
  }
  if (out.empty()) out = output_buffer_.first(size_bytes);
  const Tensor dst = Tensor::wrap(out.data(), {size_bytes}, DType::kUInt8);
  const Tensor src = Tensor::wrap(input_.data(), {std::ssize(input_)}, DType::kUInt8);
  const std::array tensors = {&dst, &src};
  runtime::Executor& executor = runtime::Runtime::cpu().executor();
  executor.run({"reshard", {tensors}}, executor.compile(plan::Plan(std::move(moves))));
  return out;
}

}  // namespace restride::checkpoint
