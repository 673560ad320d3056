#include "comm/pending_call.h"

#include <future>

#include "comm/communicator.h"
#include "core/process_wide.h"
#include "runtime/lender.h"

namespace restride {
namespace {

class PendingCollective final : public PendingCall {
 public:
  PendingCollective(std::string_view op, std::shared_future<Tensor> result)
      : op_(op), result_(std::move(result)) {}

  bool is_completed() override { return result_.wait_for(Seconds(0)) == std::future_status::ready; }

  Tensor wait(std::optional<Seconds> timeout) override {
    Patience patience(timeout.value_or(Seconds::max()));
    while (!is_completed()) {
      if (fork_.has_forked()) fail<Error>("{}: the call belongs to the parent of this fork", op_);
      if (result_.wait_for(std::min(kNap, timeout.value_or(kNap))) == std::future_status::ready)
        break;
      if (patience.has_run_out()) {
        fail<TimeoutError>("{}: it is still under way after {} s", op_, timeout->count());
      }
    }
    const Tensor& result = result_.get();
    if (result.device() != Device()) result.record_stream(current_stream(result.device()));
    return result;
  }

 private:
  std::string op_;
  std::shared_future<Tensor> result_;
  ForkDetector fork_;
};

}  // namespace

Work start_collective(std::string_view op, const std::shared_ptr<Communicator>& communicator,
                      std::vector<Tensor> tensors, CollectiveJob job) {
  communicator->peers().check_usable(op);
  std::vector<Stream> streams;
  for (Tensor& tensor : tensors) {
    if (tensor.device() == Device()) continue;
    const Stream own = communicator->side_stream(tensor);
    if (tensor.storage()->lender == nullptr) own.wait_stream(working_stream(tensor));
    const StreamGuard on(own);
    tensor = take_over(tensor);
    if (std::ranges::count(streams, own) == 0) streams.push_back(own);
  }
  auto promise = std::make_shared<std::promise<Tensor>>();
  Work work(std::make_shared<PendingCollective>(op, promise->get_future().share()));
  communicator->turns().submit([communicator, promise, streams = std::move(streams),
                                tensors = std::move(tensors), job = std::move(job)] {
    try {
      for (const Stream& stream : streams) set_stream(stream);
      promise->set_value(job(tensors));
    } catch (...) {
      promise->set_exception(std::current_exception());
    }
  });
  return work;
}

const Tensor& no_result() {
  return process_wide([] { return empty({0}, DType::kUInt8); });
}

bool Work::is_completed() const { return call_->is_completed(); }

Tensor Work::wait(std::optional<Seconds> timeout) const {
  if (timeout) check_timeout("wait", *timeout);
  return call_->wait(timeout);
}

std::optional<int64_t> Work::source() const { return call_->source(); }

}  // namespace restride
