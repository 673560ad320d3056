#include "comm/device_exchange.h"

#include <algorithm>
#include <map>
#include <thread>

#include "core/dtype_traits.h"
#include "runtime/lender.h"
#include "runtime/runtime.h"

namespace restride {
namespace {

using Kind = Collective::Kind;

/// `whole` with a new first dimension, which counts its `size` pieces along `dim`.
Tensor by_rank(const Tensor& whole, int64_t dim, int size) {
  const int d = wrap_dim("by_rank", dim, whole.ndim());
  Dims shape = whole.shape();
  Dims strides = whole.strides();
  shape[d] /= size;
  strides.insert(0, shape[d] * strides[d]);
  shape.insert(0, size);
  return whole.as_strided(shape, strides);
}

}  // namespace

DeviceExchange::DeviceExchange(std::string_view op, Peers& peers, Device device,
                               FunctionRef<std::unique_ptr<Fabric>()> start)
    : peers_(peers), device_(device), runtime_(Runtime::of(device)) {
  submit(op, [&] { fabric_ = start(); });
  name_ = fabric_->name();
}

bool DeviceExchange::is_native(const Collective& call, int size) {
  if (call.kind == Kind::kBarrier || call.form != Collective::Form::kWhole ||
      !call.split_sizes.empty() || !call.concat_sizes.empty()) {
    return false;
  }
  const Tensor& x = call.sample();
  if (x.numel() == 0 || x.ndim() == kMaxDims) return false;
  if (call.kind == Kind::kAllGather || call.kind == Kind::kBroadcast) return true;
  if (call.kind == Kind::kReduceScatter) {
    if (x.shape()[wrap_dim(call.name(), call.split_dim, x.ndim())] % size != 0) return false;
  } else if (call.kind != Kind::kAllReduce && call.kind != Kind::kReduce) {
    return false;
  }
  // NCCL rounds half floats at every hop, scales before it sums an average, and drops NaNs from a
  // minimum or a maximum.
  const DType dtype = real_dtype(x.dtype());
  const ReduceOp op = call.op.op();
  if (call.op.factor() || op == ReduceOp::kAvg || op >= ReduceOp::kBand) return false;
  if (is_integer(dtype)) return itemsize(dtype) != 2;
  return is_floating(dtype) && !is_minifloat(dtype) && op <= ReduceOp::kProduct;
}

void DeviceExchange::run(std::string_view op, const ExchangeProgram& program,
                         std::span<const Tensor* const> tensors) {
  on_stream(op, tensors, [&](Queue& queue) {
    for (const CompiledPhase& phase : program.phases) {
      for (const CompiledStep& step : phase.steps) run_step(op, phase, step, tensors, queue);
    }
  });
}

void DeviceExchange::run_step(std::string_view op, const CompiledPhase& phase,
                              const CompiledStep& step, std::span<const Tensor* const> tensors,
                              Queue& queue) {
  std::map<int, int64_t> extents;
  for (const std::vector<Stretch>* stretches : {&step.sends, &step.receives}) {
    for (const Stretch& last : *stretches) {
      if (last.buffer >= std::ssize(tensors))
        extents[last.buffer] = last.offset_bytes + last.size_bytes;
    }
  }
  // They return to this stream, so the next step can have them.
  std::map<int, Tensor> cells;
  for (const auto& [buffer, size] : extents)
    cells.emplace(buffer, empty({size}, DType::kUInt8, device_));
  const auto tensor_of = [&](int buffer) {
    return buffer < std::ssize(tensors) ? tensors[buffer] : &cells.at(buffer);
  };
  const auto address_of = [&](int buffer, int64_t offset_bytes) {
    return static_cast<std::byte*>(tensor_of(buffer)->data_ptr()) + offset_bytes;
  };
  const auto launch = [&](const std::vector<Batch>& batches) {
    for (const Batch& batch : batches) {
      std::vector<const Tensor*> behind;
      std::vector<std::byte*> addresses;
      for (const auto [buffer, offset_bytes] : batch.windows) {
        behind.push_back(tensor_of(buffer));
        addresses.push_back(address_of(buffer, offset_bytes));
      }
      queue.launch({op, batch.compiled, behind, addresses});
    }
  };

  std::vector<Fabric::Message> sends;
  std::vector<Fabric::Message> receives;
  for (const Stretch& send : step.sends) {
    for (const int peer : phase.is_shared ? phase.readers : std::vector{send.peer}) {
      sends.push_back({peer, address_of(send.buffer, send.offset_bytes), send.size_bytes});
    }
  }
  receives.reserve(step.receives.size());
  for (const Stretch& from : step.receives) {
    receives.push_back({from.peer, address_of(from.buffer, from.offset_bytes), from.size_bytes});
  }
  launch(step.pack);
  if (!sends.empty() || !receives.empty()) {
    submit(op, [&] { fabric_->transfer(sends, receives, queue.handle()); });
  }
  launch(step.unpack);
}

void DeviceExchange::run_native(const Collective& call, const Tensor* out) {
  const int size = peers_.size();
  const Tensor& x = call.inputs[0];
  std::vector<const Tensor*> tensors = {&x};
  if (out != nullptr) tensors.push_back(out);
  on_stream(call.name(), tensors, [&](Queue& queue) {
    Tensor in = call.kind == Kind::kReduceScatter ? by_rank(x, call.split_dim, size) : x;
    const bool is_read = call.kind != Kind::kBroadcast || call.root == peers_.rank();
    if (is_read && !in.is_contiguous()) in = contiguous(in);
    Tensor target = out != nullptr ? *out : in;
    if (call.kind == Kind::kAllGather) target = by_rank(target, call.concat_dim, size);
    const Tensor result = target.is_contiguous()
                              ? target
                              : new_result(call.name(), target.shape(), x.dtype(), device_, x);

    const bool copies = call.kind == Kind::kAllGather || call.kind == Kind::kBroadcast;
    const DType dtype = copies ? DType::kUInt8 : real_dtype(x.dtype());
    const int64_t count =
        x.nbytes() / itemsize(dtype) / (call.kind == Kind::kReduceScatter ? size : 1);
    submit(call.name(), [&] {
      fabric_->run({call.kind, (is_read ? in : result).data_ptr(), result.data_ptr(), count, dtype,
                    call.op.op(), static_cast<int>(call.root)},
                   queue.handle());
    });
    if (!target.is_contiguous()) copy(target, result);
  });
}

void DeviceExchange::on_stream(std::string_view op, std::span<const Tensor* const> tensors,
                               FunctionRef<void(Queue& queue)> enqueue) {
  try {
    const LentStreams streams(*runtime_, tensors);
    Queue& queue = runtime_->current_stream(device_.index)->queue;
    enqueue(queue);
    const std::shared_ptr<NativeEvent> done = queue.record(/*timed=*/false);
    wait_until(op, [&] { return done->query(); });
  } catch (...) {
    peers_.abandon(op);
    runtime_->backend().call_on(device_.index, [&] { fabric_.reset(); });
    rethrow_naming(op);
  }
}

void DeviceExchange::submit(std::string_view op, FunctionRef<void()> call) {
  runtime_->backend().call_on(device_.index, call);
  wait_until(op, [&] { return fabric_->is_ready(); });
}

/// No rank leaves before all are done, because they meet on the host afterwards.
void DeviceExchange::wait_until(std::string_view op, FunctionRef<bool()> is_done) {
  Patience patience(peers_.timeout());
  for (Seconds next_check = kNap; !is_done();) {
    if (patience.spin()) continue;
    std::this_thread::sleep_for(Seconds(5e-5));
    if (patience.waited() < next_check) continue;
    next_check += kNap;
    const bool is_late = patience.has_run_out();
    peers_.check_usable(op);
    if (const std::optional<int> gone = peers_.find_gone()) peers_.lose(op, *gone);
    fabric_->is_ready();
    if (is_late) {
      fail<TimeoutError>("{}: all ranks began, but their devices did not finish within {} s", op,
                         peers_.timeout().count());
    }
  }
}

}  // namespace restride
