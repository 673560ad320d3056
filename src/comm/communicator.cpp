#include "comm/communicator.h"

#include <algorithm>
#include <numeric>

#include "core/process_wide.h"
#include "core/small_buffer.h"
#include "core/text.h"
#include "runtime/lender.h"
#include "runtime/runtime.h"

namespace restride {
namespace {

constexpr int64_t kCacheBytes = 32 * kMiB;

const ExchangeProgram& no_exchange() {
  return process_wide([] { return ExchangeProgram(); });
}

void note_place(Terms& terms, bool uses_fabric) {
  terms.lines.emplace_back(uses_fabric ? "its tensors on a GPU" : "its tensors in host memory");
}

template <class Work>
std::string failure_of(const Work& work) {
  try {
    work();
    return {};
  } catch (const DeviceError& error) {
    return error.what();
  }
}

}  // namespace

Communicator::Communicator(std::string_view op, Roster roster,
                           FunctionRef<void(int rank)> check_coming)
    : peers_(op, std::move(roster), check_coming),
      host_(peers_),
      mailbox_(peers_),
      cache_(kCacheBytes) {}

Communicator::~Communicator() {
  // NCCL's threads are not in the child.
  if (fork_.has_forked()) std::ignore = device_.release();
}

std::string Communicator::transports() {
  std::string text = peers_.has_single_copy() ? "shared memory, single copy" : "shared memory";
  if (peers_.spans_hosts()) text += ", " + peers_.roster().transport->name();
  const std::scoped_lock lock(mutex_);
  return text + fabric_note_;
}

Stream Communicator::side_stream(const Tensor& tensor) {
  const std::pair key(tensor.storage()->runtime_id, tensor.device().index);
  const std::scoped_lock lock(mutex_);
  std::erase_if(side_streams_,
                [](const auto& entry) { return !entry.second.state()->runtime.is_usable(); });
  return side_streams_.try_emplace(key, tensor.device()).first->second;
}

bool Communicator::reaches_by_fabric(std::string_view op, std::span<const Tensor> inputs,
                                     std::span<const Tensor> outputs) {
  if (inputs.empty() && outputs.empty()) return false;
  const Tensor& first = inputs.empty() ? outputs.front() : inputs.front();
  const Device device = first.storage()->device;
  if (device.type != DeviceType::kCuda && !peers_.roster().tuning.make_test_fabric) return false;
  const auto is_there = [&](const Tensor& tensor) { return tensor.device() == device; };
  if (!std::ranges::all_of(inputs, is_there) || !std::ranges::all_of(outputs, is_there))
    return false;
  if (working_stream(first).state()->queue.is_capturing()) {
    fail<DeviceError>("{}: a graph cannot capture a collective between processes", op);
  }
  if (!has_tried_fabric_) connect_fabric(op, device);
  return device_ != nullptr && device_->device() == device;
}

void Communicator::connect_fabric(std::string_view op, Device device) {
  const auto& make_test_fabric = peers_.roster().tuning.make_test_fabric;
  const std::string line = fmt::format("its first call on a GPU ({})", op);
  const auto first_failure = [&](const std::string& own) {
    const std::vector<std::string> failures = share(op, line, own);
    const auto found = std::ranges::find_if_not(failures, &std::string::empty);
    return found == failures.end() ? std::string() : *found;
  };
  std::string id;
  std::string failure = first_failure(failure_of([&] {
    if (!make_test_fabric) id = peers_.rank() == 0 ? make_nccl_id() : describe_nccl();
  }));
  if (failure.empty()) {
    id = share(op, line, id).front();
    const auto start = [&] {
      return make_test_fabric ? make_test_fabric(peers_.rank())
                              : start_nccl(id, peers_.rank(), peers_.size());
    };
    try {
      failure = first_failure(failure_of(
          [&] { device_ = std::make_unique<DeviceExchange>(op, peers_, device, start); }));
    } catch (...) {
      peers_.abandon(op);
      throw;
    }
  }
  has_tried_fabric_ = true;
  if (!failure.empty()) device_.reset();
  const std::scoped_lock lock(mutex_);
  fabric_note_ =
      device_ ? ", " + device_->name() : fmt::format(", GPUs through the host ({})", failure);
}

PreparedCall Communicator::prepare(Terms terms, const Exchange& exchange, int num_tensors,
                                   bool uses_fabric) {
  note_place(terms, uses_fabric);
  const Stamp stamp = terms.stamp(peers_.rank());
  const GroupTuning& tuning = peers_.roster().tuning;
  ProgramOptions options{num_tensors, peers_.cell_bytes(false), peers_.cell_bytes(true)};
  Device device;
  if (uses_fabric) {
    device = device_->device();
    options.cell_bytes = options.shared_cell_bytes =
        std::max(tuning.device_slot_bytes / peers_.size() / 64 * 64, tuning.least_cell_bytes);
    options.is_direct = true;
  } else {
    options.ranks_on_host = std::ssize(peers_.members());
    options.least_streamed_bytes = tuning.least_cell_bytes;
    if (peers_.has_single_copy()) options.single_copy_bytes = tuning.single_copy_bytes;
  }
  return {std::move(terms), stamp, uses_fabric,
          ExchangeProgram(exchange, options, Runtime::of(device)->executor())};
}

void Communicator::run(std::string_view op, const PreparedCall& call,
                       std::span<const Tensor* const> tensors) {
  if (call.uses_fabric) {
    agree(op, call);
    device_->run(op, call.program, tensors);
    meet_after_fabric(op);
    return;
  }
  SmallBuffer<std::byte*> addresses(tensors.size());
  std::ranges::transform(tensors, addresses.data(), [](const Tensor* tensor) {
    return static_cast<std::byte*>(tensor->data_ptr());
  });
  if (!host_.run(op, call.program, addresses.span(), call.stamp)) explain_mismatch(op, call.terms);
}

void Communicator::run_native(const Collective& call, const PreparedCall& prepared,
                              const Tensor* out) {
  agree(call.name(), prepared);
  device_->run_native(call, out);
  meet_after_fabric(call.name());
}

void Communicator::agree(std::string_view op, const PreparedCall& call) {
  if (!host_.run(op, no_exchange(), {}, call.stamp)) explain_mismatch(op, call.terms);
}

void Communicator::meet_after_fabric(std::string_view op) { host_.run(op, no_exchange(), {}, {}); }

void Communicator::refuse(std::string_view op, Terms terms, bool uses_fabric) {
  if (!terms.lines.empty()) note_place(terms, uses_fabric);
  try {
    throw;
  } catch (const std::exception& error) {
    terms.refusal = error.what();
    std::ranges::replace_if(terms.refusal, [](unsigned char c) { return c < ' '; }, ' ');
    terms.refusal += terms.refusal.empty() ? "it failed" : "";
  }
  host_.run(op, no_exchange(), {}, terms.stamp(peers_.rank()));
  const std::string difference = find_difference(all_terms(op, terms));
  if (difference.empty()) throw;
  fail<MismatchError>("{}: {}", op, difference);
}

std::vector<Terms> Communicator::all_terms(std::string_view op, const Terms& own) {
  std::vector<Terms> ranks;
  for (const std::string& text : share(op, "its terms", own.encode())) {
    ranks.push_back(Terms::decode(text));
  }
  return ranks;
}

void Communicator::explain_mismatch(std::string_view op, const Terms& own) {
  const std::vector<Terms> ranks = all_terms(op, own);
  const std::string difference = find_difference(ranks);
  fail<MismatchError>("{}: {}", op, difference.empty() ? find_objection(ranks) : difference);
}

std::vector<std::string> Communicator::share(std::string_view op, const std::string& line,
                                             const std::string& text) {
  const Team team = Team::whole(peers_.size(), peers_.rank());
  const auto gather = [&](const Tensor& out, const Tensor& x, std::span<const int64_t> sizes) {
    const auto whole = [](int buffer, const Tensor& tensor) {
      return Parcel{tensor.shape(), Operand::of(buffer, tensor.dtype(), tensor.layout())};
    };
    const Phase phase = gather_phase(team, team.ranks, whole(1, x),
                                     cut_parcel(whole(0, out), 0, team.size(), sizes), false);
    run(op, prepare({{line}}, {phase}, 2, /*uses_fabric=*/false), std::array{&out, &x});
  };
  std::string own = text;
  int64_t length = std::ssize(own);
  std::vector<int64_t> lengths(team.size());
  gather(Tensor::wrap(lengths.data(), {team.size()}, DType::kInt64),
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

}  // namespace restride
