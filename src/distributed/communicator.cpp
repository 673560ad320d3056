#include "distributed/communicator.h"

#include <algorithm>
#include <numeric>

#include "core/small_buffer.h"
#include "core/text.h"
#include "distributed/deadlock.h"
#include "distributed/transport/cuda_ipc/ipc_transport.h"
#include "distributed/transport/nccl/nccl.h"
#include "distributed/transport/sim/sim_transport.h"
#include "plan/schedule/collectives.h"
#include "runtime/interop/framework.h"

namespace restride::distributed {
namespace {

constexpr int64_t kCacheBytes = 32 * kMiB;

void note_place(Signature& signature, bool is_on_device) {
  signature.lines.emplace_back(is_on_device ? "its tensors on a device"
                                            : "its tensors in host memory");
}

bool has_remote_sources(const plan::Exchange& exchange) {
  return std::ranges::any_of(exchange, [](const plan::Phase& phase) {
    return (phase.native && phase.native->output) ||
           std::ranges::any_of(phase.moves, [](const plan::Move& move) {
             return std::ranges::any_of(move.sources, plan::is_remote, &plan::Operand::buffer);
           });
  });
}

MismatchError mismatch_of(std::string_view op, std::span<const Signature> ranks) {
  const std::string report = fmt::format("{}: {}", op, explain_disagreement(ranks));
  // Where all refuse the same bad argument, there is no conflict.
  if (!find_difference(ranks).empty() ||
      std::ranges::any_of(ranks, &std::string::empty, &Signature::refusal)) {
    report_conflict(report);
  }
  return MismatchError(report);
}

bool any_is_enqueued(std::span<const Signature> ranks) {
  return std::ranges::any_of(ranks, &Signature::is_enqueued);
}

}  // namespace

Communicator::Communicator(std::string_view op, GroupLayout layout,
                           FunctionRef<void(int rank)> check_coming)
    : peers_(op, std::move(layout), check_coming),
      queue_(peers_.allows_background_threads()),
      mailbox_(peers_),
      lockstep_(peers_, mailbox_),
      watchdog_(peers_, queue_),
      channels_(*this),
      cache_(kCacheBytes) {}

std::string Communicator::transports() {
  std::string text = peers_.has_single_copy() ? "shared memory, single copy" : "shared memory";
  if (peers_.spans_hosts()) text += ", " + peers_.layout().transport->name();
  const std::scoped_lock lock(mutex_);
  return text + gpu_note_;
}

void Communicator::close() {
  try {
    watchdog_.finish();
  } catch (...) {
    abort();
    throw;
  }
  abort();
}

void Communicator::abort() {
  if (peers_.has_forked()) return;
  watchdog_.close();
  peers_.close();
  while (queue_.run_next()) {
  }
}

bool Communicator::may_reach(Device device) {
  if (device.type == DeviceType::kSim) return peers_.allows_background_threads();
  if (device.type != DeviceType::kCuda) return false;
  const std::scoped_lock lock(mutex_);
  return !has_tried_gpu_ || gpu_ == device;
}

std::optional<Device> Communicator::reached_device(std::string_view op,
                                                   std::span<const Tensor> inputs,
                                                   std::span<const Tensor> outputs) {
  if (inputs.empty() && outputs.empty()) return std::nullopt;
  const Device device = (inputs.empty() ? outputs : inputs).front().storage()->device;
  if (device == Device()) return std::nullopt;
  check_usable(op);
  const auto is_there = [&](const Tensor& tensor) { return tensor.device() == device; };
  if (!std::ranges::all_of(inputs, is_there) || !std::ranges::all_of(outputs, is_there)) {
    return std::nullopt;
  }
  if (device.type == DeviceType::kCuda) connect_gpu(op, device);
  return may_reach(device) ? std::optional(device) : std::nullopt;
}

void Communicator::connect_gpu(std::string_view op, Device device) {
  const auto has_tried = [&] {
    const std::scoped_lock lock(mutex_);
    return has_tried_gpu_;
  };
  if (has_tried()) return;
  const GroupLock lock(op, *this);
  if (has_tried()) return;
  const std::string line = fmt::format("its first call on a GPU ({})", op);
  const auto first_failure = [&](FunctionRef<void()> work) {
    const std::vector<std::string> failures = share(op, line, device_failure_of(work));
    const auto found = std::ranges::find_if_not(failures, &std::string::empty);
    return found == failures.end() ? std::string() : *found;
  };
  std::string id;
  std::shared_ptr<runtime::DeviceTransport> transport;
  std::string failure =
      first_failure([&] { id = peers_.rank() == 0 ? make_nccl_id() : describe_nccl(); });
  if (failure.empty()) {
    id = share(op, line, id).front();
    const auto wait = [this](FunctionRef<bool()> is_done) {
      watchdog_.wait_until("a collective", is_done);
    };
    try {
      failure = first_failure([&] {
        transport = connect_nccl({runtime::Runtime::of(device), device.index, id, peers_.rank(),
                                  peers_.size(),
                                  /*is_pair=*/false, wait});
      });
    } catch (...) {
      peers_.abandon(op);
      throw;
    }
  }
  if (!failure.empty()) {
    const auto gather = [&](const std::string& own) { return share(op, line, own); };
    transport = peers_.spans_hosts() ? nullptr : connect_ipc_group(peers_, device, gather);
  }
  if (transport) watchdog_.guard(transport);
  const std::scoped_lock state(mutex_);
  has_tried_gpu_ = true;
  gpu_note_ =
      transport ? ", " + transport->name() : fmt::format(", GPUs through the host ({})", failure);
  if (!transport) return;
  gpu_ = device;
  gpu_transport_ = std::move(transport);
}

bool Communicator::has_native_collectives(std::optional<Device> device) {
  const std::scoped_lock lock(mutex_);
  return device && (device != gpu_ || gpu_transport_->has_collectives());
}

PreparedCall Communicator::prepare(Signature signature, plan::Exchange exchange,
                                   plan::ExchangeOptions options, std::optional<Device> device) {
  note_place(signature, device.has_value());
  const GroupTuning& tuning = peers_.layout().tuning;
  if (device) {
    options.place = device->index;
    options.cell_bytes = options.shared_cell_bytes =
        std::max(tuning.device_slot_bytes / peers_.size() / 64 * 64, tuning.least_cell_bytes);
  } else {
    options.cell_bytes = peers_.cell_bytes(false);
    options.shared_cell_bytes = peers_.cell_bytes(true);
    options.native_bytes = tuning.network_slot_bytes;
    options.ranks_on_host = std::ssize(peers_.members());
    options.non_temporal_bytes = tuning.least_cell_bytes;
    if (!peers_.spans_hosts()) options.direct_bytes = tuning.direct_bytes;
    options.has_single_copy = peers_.has_single_copy();
  }
  PreparedCall call{.digest = signature.digest(peers_.rank()),
                    .device = device,
                    .receives = has_remote_sources(exchange)};
  call.signature = std::move(signature);
  Device place = device.value_or(Device());
  call.schedule = runtime::Runtime::of(place)->executor().compile(
      plan::schedule_exchange(std::move(exchange), options));
  return call;
}

void Communicator::run(std::string_view op, const std::shared_ptr<const PreparedCall>& call,
                       std::span<const Tensor* const> tensors) {
  call->device ? run_on_device(op, call, tensors) : run_on_host(op, *call, tensors);
}

void Communicator::run_on_host(std::string_view op, const PreparedCall& call,
                               std::span<const Tensor* const> tensors) {
  const GroupLock lock(op, *this);
  SmallBuffer<std::byte*> addresses(tensors.size() + 1);
  std::ranges::transform(tensors, addresses.data(), [](const Tensor* tensor) {
    return static_cast<std::byte*>(tensor->data_ptr());
  });
  std::shared_ptr<runtime::Storage> scratch;
  if (const int64_t size_bytes = call.schedule.scratch[0].size_bytes; size_bytes > 0) {
    try {
      scratch = empty({size_bytes}, DType::kUInt8).storage();
    } catch (...) {
      refuse(op, {}, /*is_on_device=*/false);
    }
    addresses[tensors.size()] = scratch->data;
  }
  if (!lockstep_.run(op, call.schedule, addresses.span(), scratch, call.digest)) {
    explain_mismatch(op, call.signature);
  }
}

void Communicator::run_on_device(std::string_view op,
                                 const std::shared_ptr<const PreparedCall>& call,
                                 std::span<const Tensor* const> tensors) {
  check_usable(op);
  // The ranks compare their arguments in the background, unless this thread has the queue anyway.
  std::optional<GroupLock> lock;
  if (queue_.is_held() || !peers_.allows_background_threads() || late_launches_.use_count() > 1) {
    lock.emplace(op, *this);
    if (!lockstep_.agree(op, call->digest)) explain_mismatch(op, call->signature);
  }
  const std::scoped_lock launching(launch_mutex_);
  const bool is_simulated = call->device->type == DeviceType::kSim;
  if (is_simulated && !simulated_) {
    simulated_ = make_sim_transport(mailbox_, kSimulatedContext, weak_from_this());
    watchdog_.guard(simulated_);
  }
  enqueue({op, call->schedule, tensors, (is_simulated ? simulated_ : gpu_transport_).get()},
          {.op = std::string(op),
           .is_settled = lock ? nullptr : agree_later(op, call),
           .receives = call->receives});
}

void Communicator::enqueue(const runtime::ScheduleLaunch& launch, Watchdog::Call call) {
  try {
    try {
      Device device = launch.tensors[0]->device();
      call.runtime = runtime::Runtime::of(device);
      const runtime::StreamPoint end = call.runtime->executor().run(launch);
      call.queue = end.queue;
      call.done = end.event;
      watchdog_.watch({shared_from_this(), &watchdog_}, std::move(call));
    } catch (...) {
      rethrow_naming(launch.op);
    }
  } catch (const Error&) {
    // The peers have gone ahead with it.
    watchdog_.suspect(std::current_exception());
    watchdog_.check();
  } catch (...) {
    watchdog_.fail(std::make_exception_ptr(
        Error(fmt::format("the group is unusable: {} was cut short", launch.op))));
    watchdog_.close();
    throw;
  }
}

Watchdog::Settled Communicator::agree_later(std::string_view op,
                                            std::shared_ptr<const PreparedCall> call) {
  auto is_settled = std::make_shared<std::atomic<bool>>(false);
  watchdog_.begin_comparison();
  queue_.submit([this, self = shared_from_this(), op = std::string(op), call = std::move(call),
                 is_settled, site = runtime::CallScope::current()] {
    const runtime::CallScope scope(site);
    try {
      if (!lockstep_.agree(op, call->digest)) {
        Signature own = call->signature;
        own.is_enqueued = true;
        explain_mismatch(op, own);
      }
    } catch (const PeerLostError& error) {
      // The program gets it in some later call.
      const std::string line = checked_line();
      watchdog_.fail(std::make_exception_ptr(PeerLostError(
          line.empty() ? error.what()
                       : fmt::format("{}\n  rank {} at {}", error.what(), peers_.rank(), line))));
    } catch (...) {
      watchdog_.fail(std::current_exception());
    }
    *is_settled = true;
    watchdog_.end_comparison();
  });
  return is_settled;
}

void Communicator::refuse(std::string_view op, Signature signature, bool is_on_device) {
  const GroupLock lock(op, *this);
  if (!signature.lines.empty()) note_place(signature, is_on_device);
  try {
    throw;
  } catch (const std::exception& error) {
    signature.refusal = error.what();
    std::ranges::replace_if(signature.refusal, [](unsigned char c) { return c < ' '; }, ' ');
    signature.refusal += signature.refusal.empty() ? "it failed" : "";
  }
  lockstep_.agree(op, signature.digest(peers_.rank()));
  const std::vector<Signature> ranks = all_signatures(op, signature);
  const MismatchError mismatch = mismatch_of(op, ranks);
  if (any_is_enqueued(ranks)) {
    watchdog_.fail(std::make_exception_ptr(mismatch));
    watchdog_.close();
  }
  if (find_difference(ranks).empty()) throw;
  throw MismatchError(mismatch);
}

std::vector<Signature> Communicator::all_signatures(std::string_view op, Signature own) {
  own.line_of_call = checked_line();
  std::vector<Signature> ranks;
  for (const std::string& text : share(op, "its signature", own.encode())) {
    ranks.push_back(Signature::decode(text));
  }
  return ranks;
}

void Communicator::explain_mismatch(std::string_view op, const Signature& own) {
  const std::vector<Signature> ranks = all_signatures(op, own);
  const auto mismatch = std::make_exception_ptr(mismatch_of(op, ranks));
  // A device that has begun cannot take it back, so that ends the group for all.
  if (any_is_enqueued(ranks) && !own.is_enqueued) {
    watchdog_.fail(mismatch);
    watchdog_.check();
  }
  std::rethrow_exception(mismatch);
}

std::vector<std::string> Communicator::share(std::string_view op, const std::string& line,
                                             const std::string& text) {
  const std::vector<int> ranks = plan::all_ranks(peers_.size());
  const auto gather = [&](const Tensor& out, const Tensor& x, std::span<const int64_t> sizes) {
    const auto whole = [](int buffer, const Tensor& tensor) {
      return plan::Part::whole(buffer, tensor.dtype(), tensor.layout());
    };
    const plan::RankParts own{
        peers_.rank(), {whole(1, x)}, plan::cut_part(whole(0, out), 0, peers_.size(), sizes)};
    const PreparedCall call =
        prepare({{line}}, {plan::plan_phase({ranks, ranks}, {&own, 1})}, {2}, std::nullopt);
    const std::array<std::byte*, 3> buffers = {static_cast<std::byte*>(out.data_ptr()),
                                               static_cast<std::byte*>(x.data_ptr())};
    if (!lockstep_.run(op, call.schedule, buffers, {}, call.digest)) {
      explain_mismatch(op, call.signature);
    }
  };
  std::string own = text;
  int64_t length = std::ssize(own);
  std::vector<int64_t> lengths(ranks.size());
  gather(Tensor::wrap(lengths.data(), {peers_.size()}, DType::kInt64),
         Tensor::wrap(&length, {1}, DType::kInt64), {});
  std::string joined(std::reduce(lengths.begin(), lengths.end()), '\0');
  gather(Tensor::wrap(joined.data(), {std::ssize(joined)}, DType::kUInt8),
         Tensor::wrap(own.data(), {length}, DType::kUInt8), lengths);
  std::vector<std::string> texts;
  for (size_t begin = 0; const int64_t size : lengths) {
    texts.push_back(joined.substr(begin, size));
    begin += size;
  }
  return texts;
}

}  // namespace restride::distributed
