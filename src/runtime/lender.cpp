#include "runtime/lender.h"

#include <algorithm>

#include "core/check.h"
#include "runtime/runtime.h"
#include "runtime/safeguard.h"

namespace restride {
namespace {

StreamState* stream_of(Runtime& runtime, const Lender* lender, int device) {
  if (lender == nullptr) return runtime.current_stream(device);
  return &runtime.external_stream(device, lender->current_stream({runtime.type(), device}));
}

}  // namespace

Device hardware_device(Device device) {
  const std::shared_ptr<Runtime> runtime = Runtime::of(device);
  return {device.type, runtime->backend().hardware_device(device.index)};
}

Tensor new_result(std::string_view op, const Dims& shape, DType dtype, Device device,
                  const Tensor& like) {
  try {
    const Lender* const lender = like.storage()->lender;
    if (lender == nullptr || device.type != like.device().type) return empty(shape, dtype, device);
    Runtime::of(device);
    return hardware_device(device) == device ? lender->empty(shape, dtype, device)
                                             : empty(shape, dtype, device);
  } catch (...) {
    rethrow_naming(op);
  }
}

Stream working_stream(const Tensor& tensor) {
  Device device = tensor.device();
  const std::shared_ptr<Runtime> runtime = Runtime::of(device);
  return runtime->share(*stream_of(*runtime, tensor.storage()->lender, device.index));
}

Tensor take_over(const Tensor& tensor) {
  const std::shared_ptr<Storage>& lent = tensor.storage();
  if (lent->lender == nullptr) return tensor;
  const Stream own = current_stream(tensor.device());
  if (const Stream theirs = working_stream(tensor); theirs != own) own.wait_stream(theirs);
  Storage storage = *lent;
  storage.kind = Storage::Kind::kWrapped;
  storage.owner = lent;
  storage.lender = nullptr;
  return {std::make_shared<Storage>(std::move(storage)), tensor.layout(), tensor.dtype()};
}

LentStreams::LentStreams(Runtime& runtime, std::span<const Tensor* const> tensors)
    : runtime_(runtime) {
  if (std::ranges::none_of(tensors,
                           [](const Tensor* t) { return t->storage()->lender != nullptr; })) {
    return;
  }
  std::vector<std::pair<int, const Lender*>> users;
  for (const Tensor* tensor : tensors) {
    const Storage& storage = *tensor->storage();
    const std::pair user(storage.device.index, storage.lender);
    if (storage.device != Device() && std::ranges::count(users, user) == 0) users.push_back(user);
  }
  std::ranges::stable_partition(users, [](const auto& user) { return user.second != nullptr; });
  for (const auto& [device, lender] : users) {
    StreamState* const stream = stream_of(runtime, lender, device);
    const auto loan = std::ranges::find(loans_, device, &Loan::device);
    if (loan == loans_.end()) {
      loans_.push_back({device, runtime.current_stream(device), stream, {}});
    } else if (stream != loan->used && !loan->used->queue.is_capturing()) {
      // A graph's replays come in the order that its user gives them.
      loan->others.push_back(stream);
      if (upholds(Safeguard::kWaitForOwnStream)) {
        loan->used->queue.wait(*stream->queue.record(/*timed=*/false));
      }
    }
  }
  for (const Loan& loan : loans_) runtime.current_stream(loan.device) = loan.used;
}

LentStreams::~LentStreams() {
  for (const Loan& loan : loans_) runtime_.current_stream(loan.device) = loan.own;
}

void LentStreams::join() {
  for (const Loan& loan : loans_) {
    for (StreamState* other : loan.others) {
      if (upholds(Safeguard::kJoinOwnStream)) {
        other->queue.wait(*loan.used->queue.record(/*timed=*/false));
      }
    }
  }
}

}  // namespace restride
