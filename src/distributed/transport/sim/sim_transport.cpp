#include "distributed/transport/sim/sim_transport.h"

#include <map>
#include <mutex>

#include "restride/ops/ops.h"

namespace restride::distributed {
namespace {

class SimTransport final : public runtime::DeviceTransport,
                           public std::enable_shared_from_this<SimTransport> {
 public:
  SimTransport(Mailbox& mailbox, int64_t context, std::weak_ptr<void> owner,
               bool waits_for_receives)
      : mailbox_(mailbox),
        context_(context),
        owner_(std::move(owner)),
        waits_for_receives_(waits_for_receives) {}

  std::string name() const override { return "simulated NCCL"; }

  void transfer(std::string_view op, std::span<const Buffer> sends,
                std::span<const Buffer> receives, runtime::Queue& queue) override {
    Staged step;
    for (const auto& [peer, bytes] : sends) post(step, true, peer, step.read(bytes));
    for (const auto& [peer, bytes] : receives) post(step, false, peer, step.write(bytes));
    if (waits_for_receives_) {
      for (const Buffer& send : sends) post_receipt(step, false, send.peer);
      for (const Buffer& receive : receives) post_receipt(step, true, receive.peer);
    }
    enqueue(op, step, queue);
  }

  /// Each rank that gets something hears from all that give something.
  void run(std::string_view op, const plan::NativeCollective& call, const Tensor& input,
           const Tensor& output, runtime::Queue& queue) override {
    using Kind = plan::CollectiveKind;
    const int size = mailbox_.peers().size();
    const auto piece = [&](const Tensor& whole, int rank) {
      return whole.view({size, whole.numel() / size}).select(0, rank);
    };
    Staged step;
    const Tensor given = step.read(input);
    const Tensor result = step.write(output);
    std::vector<Tensor> terms;
    for (int peer = 0; peer < size; ++peer) {
      if (input.numel() > 0 && (call.kind == Kind::kReduce      ? peer == call.root
                                : call.kind == Kind::kBroadcast ? peer != call.root
                                                                : true)) {
        post(step, true, peer, call.kind == Kind::kReduceScatter ? piece(given, peer) : given);
      }
      if (output.numel() == 0) continue;
      if (call.kind == Kind::kAllGather) {
        post(step, false, peer, piece(result, peer));
      } else if (call.kind != Kind::kBroadcast) {
        post(step, false, peer, terms.emplace_back(empty(result.shape(), DType::kUInt8)));
      } else if (peer == call.root) {
        if (input.numel() == 0) post(step, false, peer, result);
        if (input.numel() > 0) terms.push_back(given);
      }
    }
    if (!terms.empty()) {
      step.finish = [terms, result, call] {
        const auto typed = [&](const Tensor& bytes) {
          return Tensor::wrap(bytes.data_ptr(), {bytes.numel() / itemsize(call.dtype)}, call.dtype);
        };
        std::vector<Tensor> values;
        values.reserve(terms.size());
        for (const Tensor& term : terms) values.push_back(typed(term));
        copy(typed(result), reduce(values, call.op));
      };
    }
    enqueue(op, step, queue);
  }

  void check() override {
    const std::scoped_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
  }

  /// The mailbox ends every wait once the group has failed.
  void abort() override {}

 private:
  /// It works on copies in host memory, so that its wait touches none of the device's.
  struct Staged {
    Tensor read(const Tensor& bytes) {
      reads.push_back(bytes);
      return read_copies.emplace_back(empty(bytes.shape(), DType::kUInt8));
    }
    Tensor write(const Tensor& bytes) {
      writes.push_back(bytes);
      return written_copies.emplace_back(zeros(bytes.shape(), DType::kUInt8));
    }

    std::vector<Tensor> reads, read_copies, writes, written_copies;
    std::vector<std::shared_ptr<Posting>> postings;
    std::function<void()> finish;
  };

  /// Numbering the messages of each pair matches them in the order of the calls, in whatever order
  /// their streams run.
  void post(Staged& step, bool is_send, int peer, const Tensor& bytes) {
    step.postings.push_back(
        std::make_shared<Posting>(is_send, bytes, peer, counts_[{is_send, peer}]++, context_));
  }

  /// Their tags are below 0, apart from those of the other direction's elements.
  void post_receipt(Staged& step, bool is_send, int peer) {
    step.postings.push_back(std::make_shared<Posting>(is_send, zeros({1}, DType::kUInt8), peer,
                                                      -++counts_[{is_send, peer}], context_));
  }

  void enqueue(std::string_view op, const Staged& step, runtime::Queue& queue) {
    const std::string name(op);
    if (!step.reads.empty()) {
      queue.call(
          [copies = step.read_copies](std::span<const Tensor> reads, auto) {
            for (size_t i = 0; i < reads.size(); ++i) copy(copies[i], reads[i]);
          },
          {.reads = step.reads, .name = name});
    }
    queue.wait_for_peers(
        op, [self = shared_from_this(), owner = owner_.lock(), postings = step.postings,
             finish = step.finish] { self->exchange(postings, finish); });
    if (step.writes.empty()) return;
    queue.call(
        [copies = step.written_copies](auto, std::span<const Tensor> writes) {
          for (size_t i = 0; i < writes.size(); ++i) copy(writes[i], copies[i]);
        },
        {.writes = step.writes, .name = name});
  }

  void exchange(std::span<const std::shared_ptr<Posting>> postings,
                const std::function<void()>& finish) {
    try {
      mailbox_.exchange(postings);
      if (finish) finish();
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
  }

  Mailbox& mailbox_;
  int64_t context_;
  std::weak_ptr<void> owner_;
  bool waits_for_receives_;
  std::map<std::pair<bool, int>, int64_t> counts_;
  std::mutex mutex_;
  std::exception_ptr failure_;
};

}  // namespace

std::shared_ptr<runtime::DeviceTransport> make_sim_transport(Mailbox& mailbox, int64_t context,
                                                             std::weak_ptr<void> owner,
                                                             bool waits_for_receives) {
  return std::make_shared<SimTransport>(mailbox, context, std::move(owner), waits_for_receives);
}

}  // namespace restride::distributed
