#include "comm/messages.h"

#include "comm/communicator.h"
#include "comm/pending_call.h"
#include "comm/working_copies.h"

namespace restride {
namespace {

class PendingMessage final : public PendingCall {
 public:
  PendingMessage(Communicator& communicator, const Message& message, std::shared_ptr<void> owner)
      : owner_(std::move(owner)),
        communicator_(communicator),
        tensor_(message.tensor),
        copies_(op_of(message), {&tensor_, message.is_send ? 1U : 0U},
                {&tensor_, message.is_send ? 0U : 1U}, /*uses_fabric=*/false) {
    if (message.peer) {
      check_rank(op_of(message), message.is_send ? "dst" : "src", *message.peer,
                 communicator.peers().size());
    }
    letter_.reset(new Letter{message.is_send, *copies_.pointers()[0], message.peer, message.tag,
                             message.takes_any_shape});
    communicator.mailbox().post(letter_);
  }

  bool is_completed() override {
    if (!letter_->is_done) return false;
    if (letter_->error) return true;
    std::call_once(copied_, [&] {
      copies_.finish();
      is_lost_ = !letter_->is_send && tensor_.storage()->is_abandoned();
    });
    return true;
  }

  Tensor wait(std::optional<Seconds> timeout) override {
    if (fork_.has_forked()) communicator_.peers().check_usable(letter_->op());
    if (!communicator_.mailbox().wait(*letter_, timeout)) {
      fail<TimeoutError>("{}: it is still under way after {} s", letter_->op(), timeout->count());
    }
    if (letter_->error) std::rethrow_exception(letter_->error);
    is_completed();
    if (is_lost_) fail_lost_result(letter_->op());
    return letter_->is_send ? no_result() : tensor_;
  }

  std::optional<int64_t> source() override {
    return letter_->is_done && !letter_->is_send ? letter_->peer : std::nullopt;
  }

  Letter& letter() { return *letter_; }

 private:
  static std::string_view op_of(const Message& message) {
    return message.is_send ? "send" : "recv";
  }

  std::shared_ptr<void> owner_;
  Communicator& communicator_;
  Tensor tensor_;
  WorkingCopies copies_;
  std::once_flag copied_;
  bool is_lost_ = false;
  std::shared_ptr<Letter> letter_;
  ForkDetector fork_;
};

}  // namespace

int64_t pass_now(Communicator& communicator, const Message& message) {
  PendingMessage pending(communicator, message, nullptr);
  try {
    pending.wait(std::nullopt);
  } catch (...) {
    communicator.mailbox().withdraw(pending.letter());
    throw;
  }
  return *pending.letter().peer;
}

Work start(const std::shared_ptr<Communicator>& communicator, const Message& message) {
  Work work(std::make_shared<PendingMessage>(*communicator, message, communicator));
  communicator->mailbox().keep_moving(communicator);
  return work;
}

}  // namespace restride
