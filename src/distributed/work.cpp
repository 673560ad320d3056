#include "distributed/work.h"

#include <thread>

#include "core/system/process_wide.h"
#include "distributed/communicator.h"
#include "distributed/deadlock.h"
#include "runtime/interop/framework.h"

namespace restride {
namespace {

/// A wait of the host for one call.
class CallWait {
 public:
  CallWait(std::string_view op, std::optional<Seconds> timeout)
      : op_(op), timeout_(timeout.value_or(Seconds::max())), backoff_(timeout_) {}

  /// `wait_for(most)` says whether it is over.
  void until(const ForkDetector& fork, FunctionRef<bool(Seconds most)> wait_for) {
    if (wait_for(Seconds(0))) return;
    if (fork.has_forked()) fail<Error>("{}: the call belongs to the parent of this fork", op_);
    while (!wait_for(std::min(distributed::kPollPeriod, timeout_))) {
      if (!backoff_.has_run_out()) continue;
      fail<TimeoutError>("{}: it is still under way after {} s", op_, timeout_.count());
    }
  }

 private:
  std::string_view op_;
  Seconds timeout_;
  distributed::Backoff backoff_;
};

template <class Value>
bool is_ready(const std::shared_future<Value>& future, Seconds most = {}) {
  return !future.valid() || future.wait_for(most) == std::future_status::ready;
}

/// The thread may be one of the program's, so it gets its own streams back.
Tensor on_streams(std::span<const Stream> streams, FunctionRef<Tensor()> work) {
  if (streams.empty()) return work();
  const StreamGuard on(streams[0]);
  return on_streams(streams.subspan(1), work);
}

class BackgroundCall final : public distributed::PendingCall {
 public:
  BackgroundCall(std::string_view op, distributed::SerialQueue queue,
                 std::shared_future<Tensor> result)
      : op_(op), queue_(std::move(queue)), result_(std::move(result)) {}

  bool is_completed() override { return is_over(Seconds(0)); }

  Tensor wait(std::optional<Seconds> timeout) override {
    CallWait(op_, timeout).until(fork_, [&](Seconds most) { return is_over(most); });
    const Tensor& result = result_.get();
    if (result.device() != Device()) result.record_stream(current_stream(result.device()));
    return result;
  }

 private:
  bool is_over(Seconds most) {
    while (!is_ready(result_) && !fork_.has_forked() && queue_.run_next()) {
    }
    return is_ready(result_, most);
  }

  std::string op_;
  distributed::SerialQueue queue_;
  std::shared_future<Tensor> result_;
  ForkDetector fork_;
};

class EnqueuedCall final : public distributed::PendingCall {
 public:
  EnqueuedCall(std::string_view op, distributed::Communicator& communicator,
               distributed::DeviceCall call)
      : op_(op), communicator_(communicator.shared_from_this()), call_(std::move(call)) {}

  bool is_enqueued() override { return is_ready(call_.enqueued); }
  std::optional<int64_t> source() override { return call_.source; }

  bool is_completed() override {
    if (communicator_->watchdog().has_failed()) return true;
    return is_enqueued() && (!call_.work || call_.work->query());
  }

  /// With a timeout the host waits too, as it does for ProcessGroupNCCL.
  Tensor wait(std::optional<Seconds> timeout) override {
    if (fork_.has_forked()) communicator_->check_usable(op_);
    CallWait(op_, timeout).until(fork_, [&](Seconds most) {
      if (!is_ready(call_.enqueued, most)) return false;
      if (!timeout || is_completed()) return true;
      std::this_thread::sleep_for(std::min(most, Seconds(1e-4)));
      return false;
    });
    const std::scoped_lock lock(mutex_);
    if (!has_succeeded_) communicator_->watchdog().check_finished();
    has_succeeded_ = has_succeeded_ || timeout;
    if (call_.work) call_.work->join();
    if (call_.is_new) call_.result.record_stream(runtime::working_stream(call_.result));
    return call_.result;
  }

 private:
  std::string op_;
  std::shared_ptr<distributed::Communicator> communicator_;
  distributed::DeviceCall call_;
  std::mutex mutex_;
  bool has_succeeded_ = false;
  ForkDetector fork_;
};

}  // namespace

Work distributed::start_in_background(std::string_view op, distributed::Communicator& communicator,
                                      std::vector<Tensor> tensors, distributed::CollectiveJob job) {
  communicator.check_usable(op);
  std::vector<Stream> streams;
  for (Tensor& tensor : tensors) {
    if (tensor.device() == Device()) continue;
    const Stream own = communicator.streams().on(tensor.device());
    if (tensor.storage()->framework == nullptr) own.wait_stream(runtime::working_stream(tensor));
    const StreamGuard on(own);
    tensor = runtime::take_over(tensor);
    if (std::ranges::count(streams, own) == 0) streams.push_back(own);
  }
  auto promise = std::make_shared<std::promise<Tensor>>();
  Work work(
      std::make_shared<BackgroundCall>(op, communicator.queue(), promise->get_future().share()));
  communicator.queue().submit([owner = communicator.shared_from_this(), promise,
                               streams = std::move(streams), tensors = std::move(tensors),
                               job = std::move(job), site = runtime::CallScope::current()] {
    try {
      const runtime::CallScope scope(site);
      promise->set_value(on_streams(streams, [&] { return job(tensors); }));
    } catch (...) {
      promise->set_exception(std::current_exception());
    }
  });
  return work;
}

Work distributed::failed_work(const std::exception_ptr& error) {
  std::promise<Tensor> promise;
  promise.set_exception(error);
  return Work(std::make_shared<BackgroundCall>("wait", distributed::SerialQueue(),
                                               promise.get_future().share()));
}

std::shared_ptr<distributed::PendingCall> distributed::pending_on_device(
    std::string_view op, distributed::Communicator& communicator, distributed::DeviceCall call) {
  return std::make_shared<EnqueuedCall>(op, communicator, std::move(call));
}

const Tensor& distributed::no_result() {
  return process_wide([] { return empty({0}, DType::kUInt8); });
}

bool Work::is_completed() const { return call_->is_completed(); }

Tensor Work::wait(std::optional<Seconds> timeout) const {
  if (!timeout) return call_->wait(timeout);
  distributed::check_timeout("wait", *timeout);
  const distributed::BoundedWait bounded;
  return call_->wait(timeout);
}

std::optional<int64_t> Work::source() const { return call_->source(); }

bool Work::is_enqueued() const { return call_->is_enqueued(); }

}  // namespace restride
