#include "checkpoint/sync/reads.h"

#include "checkpoint/quantized/block_moves.h"
#include "checkpoint/quantized/weights.h"
#include "checkpoint/transfer/boxes.h"
#include "core/numbers/dtype_traits.h"
#include "restride/ops/ops.h"

namespace restride::checkpoint::weight_sync {
namespace {

/// The least that a read can be cut into: an element, or a block.
Dims unit_of(const Read& read) {
  Dims unit = Dims::filled(read.shape.size(), 1);
  for (int d = unit.size() - 2; read.form != Read::Form::kValues && d < unit.size(); ++d) {
    unit[d] = std::min(read.shape[d], kFp8Block);
  }
  return unit;
}

Dims grid_of(Dims shape, const Dims& unit) {
  for (int d = 0; d < shape.size(); ++d) shape[d] /= unit[d];
  return shape;
}

/// (256, 384) becomes (2, 3, 128, 128).
Layout by_blocks(const Layout& layout) {
  Dims shape = layout.shape();
  Dims strides = layout.strides();
  for (const int d : {layout.ndim() - 2, layout.ndim() - 1}) {
    shape.push_back(std::min(shape[d], kFp8Block));
    strides.push_back(strides[d]);
    shape[d] /= shape.back();
    strides[d] *= shape.back();
  }
  return {shape, strides, layout.offset()};
}

}  // namespace

Layout Read::within(const Layout& layout) const {
  Dims strides = Dims::filled(shape.size(), 1);
  for (int d = 0; d < shape.size(); ++d) {
    if (dims[d] >= 0) strides[d] = layout.strides()[static_cast<int>(dims[d])];
  }
  return {shape, strides, layout.offset() + dot(start, layout.strides())};
}

Dims Read::result_shape() const {
  return form == Form::kScales ? grid_of(shape, unit_of(*this)) : shape;
}

void Task::split(int64_t most_bytes, FunctionRef<void(const Task&)> visit) const {
  const bool gives_scales = read.form == Read::Form::kScales;
  const int64_t element_bytes = gives_scales ? 1 : itemsize(dtype_in_transit());
  if (std::max(bytes_in_transit(), product(read.shape) * element_bytes) <= most_bytes)
    return visit(*this);
  const Dims unit = unit_of(read);
  const int64_t unit_bytes = std::max(product(unit) * element_bytes, itemsize(dtype_in_transit()));
  const Slabs slabs(Box::whole(grid_of(read.shape, unit)), most_bytes / unit_bytes);
  for (int64_t i = 0; i < slabs.count(); ++i) {
    const Box units = slabs[i];
    Task task = *this;
    for (int d = 0; d < unit.size(); ++d) {
      task.read.shape[d] = units.shape[d] * unit[d];
      if (read.dims[d] >= 0)
        task.read.start[static_cast<int>(read.dims[d])] += units.start[d] * unit[d];
      const int64_t step = gives_scales ? 1 : unit[d];
      task.to = task.to.slice(d, units.start[d] * step, (units.start[d] + units.shape[d]) * step);
    }
    visit(task);
  }
}

Json describe_read(const Read& read, DType result_dtype) {
  Dims dims = read.dims;
  for (int64_t& dim : dims) ++dim;
  return {read.part,     to_json(read.start),         to_json(read.shape),
          to_json(dims), static_cast<int>(read.form), to_string(result_dtype)};
}

std::pair<Read, DType> parse_read(const Message& message, const Json& described,
                                  std::span<const Tensor> parts) {
  const Json::array_t& fields = message.to_list(described, 6);
  Read read{message.to_count(fields[0], std::ssize(parts)), message.to_dims(fields[1]),
            message.to_dims(fields[2]), message.to_dims(fields[3]),
            static_cast<Read::Form>(message.to_count(fields[4], 3))};
  const Tensor& part = parts[read.part];
  bool fits = read.start.size() == part.ndim() && read.dims.size() == read.shape.size();
  Dims extents = Dims::filled(part.ndim(), 1);
  for (int d = 0; fits && d < read.shape.size(); ++d) {
    const int64_t dim = --read.dims[d];
    fits = read.shape[d] > 0 && dim < part.ndim() &&
           (read.shape[d] == 1 ||
            (dim >= 0 && std::exchange(extents[static_cast<int>(dim)], read.shape[d]) == 1));
  }
  for (int d = 0; fits && d < part.ndim(); ++d)
    fits = extents[d] <= part.shape()[d] - read.start[d];
  if (fits && read.form != Read::Form::kValues) {
    const auto is_blocks = [&](int64_t size) { return size < kFp8Block || size % kFp8Block == 0; };
    const int ndim = read.shape.size();
    fits = 2 <= ndim && ndim <= kMaxDims - 2 && is_floating(part.dtype()) &&
           is_blocks(read.shape[ndim - 2]) && is_blocks(read.shape.back());
  }
  if (!fits) message.refuse(described);
  return {read, message.to_dtype(fields[5])};
}

Tensor view_in(const Tensor& bytes, int64_t offset_bytes, const Dims& shape, DType dtype) {
  const int64_t offset = (bytes.layout().offset() + offset_bytes) / itemsize(dtype);
  return {bytes.storage(), Layout(shape, Layout::contiguous(shape).strides(), offset), dtype};
}

/// All views of a storage are one buffer, so that the backend sees which moves read the same box.
plan::Operand MoveBatch::OnDevice::operand(const Tensor& tensor, const Layout& layout) {
  const std::shared_ptr<runtime::Storage>& storage = tensor.storage();
  const auto [entry, is_new] = buffers.try_emplace(storage.get(), static_cast<int>(tensors.size()));
  if (is_new)
    tensors.emplace_back(storage, Layout::contiguous({storage->size_bytes}), DType::kUInt8);
  plan::Operand result = plan::Operand::of(entry->second, tensor.dtype(), layout);
  result.offset_bytes = layout.offset() * itemsize(tensor.dtype());
  return result;
}

const plan::Expr& MoveBatch::quantizer(Read::Form form, DType from, DType to) {
  const auto [entry, is_new] = quantizers_.try_emplace({form, from, to});
  if (!is_new) return entry->second;
  FloatFormula formula;
  const int value = formula.load(0, from);
  const int factor = formula.fp8_factor(formula.largest(formula.apply(Pointwise::kAbs, value)));
  const int result = form == Read::Form::kCodes
                         ? formula.apply(Pointwise::kMul, value, factor)
                         : formula.apply(Pointwise::kDiv, formula.number(1), factor);
  return entry->second = plan::Expr::compute(formula.finish(result, to), /*reduced_dims=*/2);
}

void MoveBatch::add(Read::Form form, const Tensor& to, const Tensor& values) {
  OnDevice& own = on(to.device());
  if (form == Read::Form::kValues) {
    own.moves.push_back(
        {to.shape(), own.operand(to, to.layout()), {own.operand(values, values.layout())}, {}});
    return;
  }
  const Layout from = by_blocks(values.layout());
  const Layout place = form == Read::Form::kCodes
                           ? by_blocks(to.layout())
                           : to.layout().unsqueeze(-1).unsqueeze(-1).expand(from.shape());
  own.moves.push_back({from.shape(),
                       own.operand(to, place),
                       {own.operand(values, from)},
                       quantizer(form, values.dtype(), to.dtype())});
}

void MoveBatch::add_fill(const Tensor& to, const ElementBytes& value) {
  OnDevice& own = on(to.device());
  own.moves.push_back({to.shape(), own.operand(to, to.layout()), {}, plan::Expr::fill(value)});
}

void MoveBatch::add_largest(const Tensor& to, const Tensor& values) {
  OnDevice& own = on(values.device());
  Layout place = to.layout();
  while (place.ndim() < values.ndim()) place = place.unsqueeze(-1);
  FloatFormula formula;
  const int most = formula.largest(formula.apply(Pointwise::kAbs, formula.load(0, values)));
  own.moves.push_back(
      {values.shape(),
       own.operand(to, place.expand(values.shape())),
       {own.operand(values, values.layout())},
       plan::Expr::compute(formula.finish(most, to.dtype()), values.ndim() - to.ndim())});
}

Plans MoveBatch::compile(std::string_view op, std::optional<plan::Context> context) && {
  Plans plans;
  for (auto& [device, own] : by_device_)
    plans.emplace_back(op, Device{device.first, device.second},
                       plan::Plan(std::move(own.moves), context), std::move(own.tensors));
  return plans;
}

void OwnStreams::enqueue(std::span<const runtime::HeldPlan> plans) {
  for (const runtime::HeldPlan& plan : plans) {
    runtime::Queue& queue = queue_on(plan.device());
    if (plan.device() != Device()) busy_.insert(&queue);
    plan.enqueue(queue);
  }
}

void OwnStreams::wait() {
  for (runtime::Queue* queue : std::exchange(busy_, {}))
    queue->record(/*timed=*/false)->synchronize();
}

void OwnStreams::run(std::span<const runtime::HeldPlan> plans) {
  try {
    enqueue(plans);
  } catch (...) {
    wait();
    throw;
  }
  wait();
}

void OwnStreams::copy(const Tensor& to, const Tensor& from) {
  const StreamGuard on_source(streams_.on(from.device()));
  const StreamGuard on_target(streams_.on(to.device()));
  restride::copy(to, from);
  for (const Tensor* tensor : {&to, &from})
    queue_on(tensor->device()).record(/*timed=*/false)->synchronize();
}

Tensor OwnStreams::allocate(int64_t size_bytes, Device device) {
  const StreamGuard guard(streams_.on(device));
  return empty({size_bytes}, DType::kUInt8, device);
}

}  // namespace restride::checkpoint::weight_sync
