#include "distributed/messages.h"

#include "distributed/collective.h"
#include "distributed/communicator.h"
#include "distributed/deadlock.h"
#include "distributed/stand_ins.h"
#include "runtime/device/call_site.h"

namespace restride::distributed {
namespace {

/// A message in the mailbox. A receive may find there that it goes on on a channel.
class PostedMessage final : public PendingCall, public std::enable_shared_from_this<PostedMessage> {
 public:
  PostedMessage(Communicator& communicator, const MessageCall& call)
      : communicator_(communicator.shared_from_this()),
        tensor_(call.tensor),
        on_host_(call.op(), {&tensor_, call.is_send ? 1U : 0U}, {&tensor_, call.is_send ? 0U : 1U},
                 {.needs_host = true}),
        posting_(std::make_shared<Posting>(call.is_send, on_host_.all()[0], call.peer, call.tag)) {
    posting_->takes_any_shape = call.takes_any_shape;
    posting_->line_of_call = checked_line();
    if (call.is_send || tensor_.device() == Device()) return;
    if (tensor_.device().type == DeviceType::kSim) {
      claim_tensor();
    } else {
      work_ = std::make_shared<runtime::AsyncWork>(std::vector{tensor_});
    }
  }

  void post() {
    if (!posting_->is_send) {
      posting_->on_done = [self = shared_from_this(),
                           site = runtime::CallScope::current()](const Posting&) {
        const runtime::CallScope scope(site);
        self->follow_notice();
      };
    }
    communicator_->mailbox().post(posting_);
  }

  bool is_enqueued() override { return posting_->is_done && sequel_ && sequel_->is_enqueued(); }

  bool is_completed() override {
    communicator_->mailbox().move_without_thread();
    if (!posting_->is_done) return false;
    if (posting_->error) return true;
    if (sequel_) return sequel_->is_completed();
    std::call_once(copied_, [&] {
      if (claim_) claim_->join();
      on_host_.finish();
      is_lost_ = !posting_->is_send && tensor_.storage()->is_abandoned();
    });
    return true;
  }

  Tensor wait(std::optional<Seconds> timeout) override {
    runtime::CallScope::name_group_call(posting_->op());
    if (communicator_->peers().has_forked()) communicator_->check_usable(posting_->op());
    if (!communicator_->mailbox().wait(*posting_, timeout)) {
      fail<TimeoutError>("{}: it is still under way after {} s", posting_->op(), timeout->count());
    }
    if (posting_->error) {
      if (claim_) claim_->join();
      communicator_->watchdog().check();
      std::rethrow_exception(posting_->error);
    }
    if (sequel_) {
      Tensor result = sequel_->wait(timeout);
      if (claim_) claim_->join();
      return result;
    }
    is_completed();
    if (is_lost_) runtime::fail_lost_result(posting_->op());
    return posting_->is_send ? no_result() : tensor_;
  }

  std::optional<int64_t> source() override {
    return posting_->is_done && !posting_->is_send ? posting_->peer : std::nullopt;
  }

  void withdraw() { communicator_->mailbox().withdraw(*posting_); }

 private:
  /// The device's work is enqueued only when the notice comes. The checker hears of the write at
  /// once, so that its verdict does not depend on when that is.
  void claim_tensor() {
    Device device = tensor_.device();
    const Stream stream = runtime::Runtime::of(device)->dedicated_stream(device.index);
    claim_ = std::make_shared<runtime::AsyncWork>(std::vector{tensor_});
    claim_->enqueue(stream, [&](std::span<const Tensor> views) {
      stream.launch([](auto, auto) {}, {.writes = {views[0]}, .name = "recv"});
      work_ = std::make_shared<runtime::AsyncWork>(std::vector{tensor_});
    });
  }

  void follow_notice() {
    std::shared_ptr<runtime::AsyncWork> work = std::move(work_);
    if (!posting_->notice) return;
    // Its sender's device has begun, so it cannot be dropped as other messages are.
    if (posting_->error) return communicator_->watchdog().fail(posting_->error);
    if (!work) work = std::make_shared<runtime::AsyncWork>(std::vector{tensor_});
    sequel_ = communicator_->channels().receive_after(*posting_, tensor_, work);
  }

  std::shared_ptr<Communicator> communicator_;
  Tensor tensor_;
  StandIns on_host_;
  std::shared_ptr<Posting> posting_;
  std::shared_ptr<runtime::AsyncWork> claim_;
  std::shared_ptr<runtime::AsyncWork> work_;
  std::shared_ptr<PendingCall> sequel_;
  std::once_flag copied_;
  bool is_lost_ = false;
};

/// Null if it goes through the mailbox, at least at first.
std::shared_ptr<PendingCall> on_channel(Communicator& communicator, const MessageCall& call,
                                        bool is_async) {
  note_group_call(call.op(), communicator.queue());
  communicator.check_usable(call.op());
  if (call.peer) {
    check_rank(call.op(), call.is_send ? "dst" : "src", *call.peer, communicator.peers().size());
  }
  if (call.is_send) return communicator.channels().send(call, is_async);
  if (call.tensor.device() == Device()) return nullptr;
  runtime::find_hazards(call.op(), plan::Plan(), {std::array{&call.tensor}});
  return communicator.channels().receive_at_once(call);
}

}  // namespace

void pass_now(Communicator& communicator, const MessageCall& call) {
  if (const std::shared_ptr<PendingCall> pending = on_channel(communicator, call, false)) {
    pending->wait(std::nullopt);
    return;
  }
  const auto message = std::make_shared<PostedMessage>(communicator, call);
  try {
    message->post();
    message->wait(std::nullopt);
  } catch (...) {
    message->withdraw();
    throw;
  }
}

Work start(Communicator& communicator, const MessageCall& call) {
  if (auto pending = on_channel(communicator, call, true)) return Work(std::move(pending));
  const auto message = std::make_shared<PostedMessage>(communicator, call);
  message->post();
  communicator.mailbox().keep_moving(communicator.shared_from_this());
  return Work(message);
}

}  // namespace restride::distributed
