#include "distributed/channels.h"

#include "distributed/communicator.h"
#include "distributed/deadlock.h"
#include "distributed/stand_ins.h"
#include "distributed/transport/cuda_ipc/ipc_transport.h"
#include "distributed/transport/nccl/nccl.h"
#include "distributed/transport/sim/sim_transport.h"
#include "runtime/device/call_site.h"
#include "runtime/interop/framework.h"

namespace restride::distributed {

class Channels::Channel : public std::enable_shared_from_this<Channel> {
 public:
  /// What one message needs, besides its tensor.
  struct Job {
    std::shared_ptr<runtime::AsyncWork> work;
    Device device;
    Watchdog::Settled is_settled{};
    std::shared_ptr<void> token{};
  };

  Channel(Communicator& communicator, const Key& key, Notice notice)
      : communicator_(communicator),
        is_send_(std::get<0>(key)),
        peer_(std::get<1>(key)),
        tag_(std::get<2>(key)),
        notice_(notice) {
    if (!notice.is_on_gpu) use_mailbox();
  }

  const Notice& notice() const { return notice_; }

  /// Whether such a message can be enqueued with no wait by the host.
  bool is_ready_for(Device device) const {
    return num_deferred_ == 0 && transport_ && !blocks_host_ && device != Device() &&
           device == carrier_for(device);
  }

  /// Enqueues it now, or else on the channel's thread. The result says when that is done.
  std::shared_future<void> start(Job job) {
    if (!is_ready_for(job.device)) return defer(std::move(job));
    run(job);
    return {};
  }

  std::shared_future<void> defer(Job job) {
    const auto enqueued = std::make_shared<std::promise<void>>();
    ++num_deferred_;
    queue_.submit([this, self = shared_from_this(), owner = communicator_.shared_from_this(),
                   expected = is_send_ ? communicator_.watchdog().expect_send() : nullptr,
                   job = std::move(job), site = runtime::CallScope::current(), enqueued]() mutable {
      try {
        const runtime::CallScope scope(site);
        run(job);
        enqueued->set_value();
      } catch (...) {
        communicator_.watchdog().fail(std::current_exception());
        enqueued->set_exception(std::current_exception());
      }
      expected.reset();
      --num_deferred_;
    });
    return enqueued->get_future().share();
  }

  /// Null if the channel holds too many copies. They count until the result is released.
  std::shared_ptr<void> reserve_copy(int64_t size_bytes) {
    if (*copied_bytes_ + size_bytes > communicator_.peers().layout().tuning.buffered_send_bytes) {
      return nullptr;
    }
    *copied_bytes_ += size_bytes;
    return {copied_bytes_.get(),
            [total = copied_bytes_, size_bytes](void*) { *total -= size_bytes; }};
  }

 private:
  std::string_view op() const { return is_send_ ? "send" : "recv"; }
  /// Two for each channel from this peer or to it: for connecting, and for elements.
  int64_t context(int which) const { return kSimulatedContext + 1 + 2 * notice_.channel + which; }

  Device carrier_for(Device device) const {
    return gpu_.value_or(device.type == DeviceType::kSim ? device : Device());
  }

  void run(Job& job) {
    const std::scoped_lock lock(mutex_);
    job.work->enqueue(streams_.on(job.device), [&](std::span<const Tensor> views) {
      if (is_send_) announce(views[0]);
      if (!transport_) connect(job.device);
      const Device carrier = carrier_for(job.device);
      if (carrier == job.device && carrier != Device()) {
        enqueue(views[0], job);
      } else {
        carry_copy(views[0], carrier, job);
      }
    });
  }

  void announce(const Tensor& x) {
    // The mailbox never reads it, and must not keep it alive.
    const auto posting = std::make_shared<Posting>(true, shape_only(x), peer_, tag_);
    posting->notice = notice_;
    posting->line_of_call = checked_line();
    posting->on_done = [expected = communicator_.watchdog().expect_send()](const Posting&) {};
    communicator_.mailbox().post(posting);
    communicator_.mailbox().keep_moving(communicator_.shared_from_this());
  }

  void enqueue(const Tensor& tensor, Job& job) {
    const Device device = tensor.device();
    runtime::PlanKey& key =
        runtime::PlanKey::begin(runtime::PlanKind::kMessage).add(is_send_ ? 1 : 0).add(peer_);
    key.add(device).add(tensor.layout(), tensor.dtype());
    std::shared_ptr<const PreparedCall> call = communicator_.cache().find(key);
    if (!call) {
      const plan::Part whole = plan::Part::whole(0, tensor.dtype(), tensor.layout());
      const plan::Operand remote{plan::remote_buffer(peer_), tensor.dtype(), 0, {}};
      const plan::Phase phase =
          is_send_ ? plan::Phase{.sends = {{peer_, whole}}}
                   : plan::Phase{.moves = {{whole.shape, whole.at, {remote}, plan::Expr()}}};
      // In one round, because the two ends may have different shapes.
      Device place = device;
      call = std::make_shared<const PreparedCall>(PreparedCall{
          .schedule = runtime::Runtime::of(place)->executor().compile(
              plan::schedule_exchange({phase}, {.num_tensors = 1, .place = device.index}))});
      communicator_.cache().insert(key, call);
    }
    communicator_.enqueue({op(), call->schedule, std::array{&tensor}, transport_.get()},
                          {.op = std::string(op()),
                           .is_settled = job.is_settled,
                           .receives = !is_send_,
                           .peer = peer_,
                           .token = std::move(job.token)});
  }

  /// For a tensor that is not where the transport is. The host waits.
  void carry_copy(const Tensor& tensor, Device carrier, Job& job) {
    const Tensor on_host = empty(tensor.shape(), tensor.dtype());
    if (is_send_) copy(on_host, tensor);
    if (carrier == Device()) {
      const runtime::DeviceTransport::Buffer bytes{
          peer_, Tensor(on_host.storage(), Layout::contiguous({on_host.nbytes()}), DType::kUInt8)};
      transport_->transfer(op(), {&bytes, is_send_ ? 1U : 0U}, {&bytes, is_send_ ? 0U : 1U},
                           runtime::Runtime::cpu().default_stream(0).queue);
      transport_->check();
    } else {
      const StreamGuard on(streams_.on(carrier));
      const Tensor there = empty(tensor.shape(), tensor.dtype(), carrier);
      if (is_send_) copy(there, on_host);
      enqueue(there, job);
      if (!is_send_) copy(on_host, there);
    }
    if (!is_send_) copy(tensor, on_host);
  }

  /// Between GPUs over NCCL or else CUDA IPC, if they allow it. All else goes through the mailbox.
  void connect(Device device) {
    std::string id;
    const bool is_able =
        device.type == DeviceType::kCuda &&
        device_failure_of([&] { id = is_send_ ? make_nccl_id() : describe_nccl(); }).empty();
    const auto [theirs, is_willing] = swap(is_able, is_send_ ? id : "");
    std::shared_ptr<runtime::DeviceTransport> nccl;
    if (is_able && is_willing) {
      Watchdog& watchdog = communicator_.watchdog();
      const auto wait = [&watchdog, op = op()](FunctionRef<bool()> is_done) {
        watchdog.wait_until(op, is_done);
      };
      device_failure_of([&] {
        nccl = connect_nccl({runtime::Runtime::of(device), device.index, is_send_ ? id : theirs,
                             is_send_ ? 0 : 1, 2, /*is_pair=*/true, wait});
      });
      if (!swap(nccl != nullptr, "").second) nccl.reset();
    }
    transport_ = nccl;
    const bool is_near =
        device.type == DeviceType::kCuda && communicator_.peers().member_of(peer_) >= 0;
    if (!nccl && swap(is_near, "").second && is_near) {
      transport_ = connect_ipc_channel(device, is_send_, std::bind_front(&Channel::swap, this));
      blocks_host_ = transport_ != nullptr;
    }
    if (!transport_) return use_mailbox();
    gpu_ = device;
    communicator_.watchdog().guard(transport_);
  }

  void use_mailbox() {
    transport_ =
        make_sim_transport(communicator_.mailbox(), context(1), communicator_.weak_from_this(),
                           communicator_.channels().follows_nccl_);
    communicator_.watchdog().guard(transport_);
  }

  /// Gives the other end's answer.
  std::pair<std::string, bool> swap(bool yes, const std::string& id) {
    const Tensor own = zeros({kNcclIdBytes + 1}, DType::kUInt8);
    const Tensor other = zeros({kNcclIdBytes + 1}, DType::kUInt8);
    auto* const bytes = static_cast<char*>(own.data_ptr());
    id.copy(bytes, kNcclIdBytes);
    bytes[kNcclIdBytes] = yes ? 1 : 0;
    // The tag tells this channel from the one in the other direction that has its number.
    const std::array postings = {
        std::make_shared<Posting>(true, own, peer_, is_send_ ? 0 : 1, context(0)),
        std::make_shared<Posting>(false, other, peer_, is_send_ ? 1 : 0, context(0))};
    communicator_.mailbox().exchange(postings);
    const auto* const answer = static_cast<const char*>(other.data_ptr());
    return {std::string(answer, kNcclIdBytes), answer[kNcclIdBytes] != 0};
  }

  Communicator& communicator_;
  bool is_send_;
  int peer_;
  int64_t tag_;
  Notice notice_;
  SerialQueue queue_;
  std::atomic<int64_t> num_deferred_{0};
  std::shared_ptr<std::atomic<int64_t>> copied_bytes_ = std::make_shared<std::atomic<int64_t>>(0);
  std::mutex mutex_;
  GroupStreams streams_;
  // Set by the first message, which is deferred, or at once.
  std::shared_ptr<runtime::DeviceTransport> transport_;
  std::optional<Device> gpu_;
  bool blocks_host_ = false;
};

std::shared_ptr<Channels::Channel> Channels::find(const Key& key) {
  if (!has_any_) return nullptr;
  const std::scoped_lock lock(mutex_);
  const auto found = channels_.find(key);
  return found != channels_.end() ? found->second : nullptr;
}

std::shared_ptr<Channels::Channel> Channels::open(const Key& key, Notice notice) {
  const auto [is_send, peer, tag] = key;
  const std::scoped_lock lock(mutex_);
  if (const auto found = channels_.find(key); found != channels_.end()) return found->second;
  if (is_send && num_sending_[peer] == kMostChannels) return nullptr;
  if (is_send) notice.channel = num_sending_[peer]++;
  has_any_ = true;
  return channels_[key] = std::make_shared<Channel>(communicator_, key, notice);
}

std::shared_ptr<PendingCall> Channels::send(const MessageCall& call, bool is_async) {
  const Tensor& x = call.tensor;
  const Device device = x.device();
  const Key key(true, static_cast<int>(*call.peer), call.tag);
  // A tag's messages all take one way once it has a channel, because the receiver counts on that.
  std::shared_ptr<Channel> channel = find(key);
  if (!channel && device != Device() && communicator_.may_reach(device) &&
      *call.peer != communicator_.peers().rank() &&
      communicator_.peers().allows_background_threads()) {
    channel = open(key, {.is_on_gpu = device.type == DeviceType::kCuda});
  }
  if (!channel) return nullptr;
  // The caller's stream waits only for a copy, so that ranks may all send before they receive.
  const bool is_captured =
      device != Device() && runtime::working_stream(x).state()->queue.is_capturing();
  Channel::Job job{
      .work = nullptr,
      .device = device,
      .token = is_captured || follows_nccl_ ? nullptr : channel->reserve_copy(x.nbytes())};
  if (!job.token) {
    const auto work = job.work = std::make_shared<runtime::AsyncWork>(std::vector{x});
    return pending_on_device("send", communicator_, {work, channel->start(std::move(job))});
  }
  const auto send_copy = [&](std::span<const Tensor> views) {
    job.work = std::make_shared<runtime::AsyncWork>(std::vector{views[0].clone()});
  };
  std::shared_ptr<runtime::AsyncWork> copying;
  if (is_async && device != Device()) {
    copying = std::make_shared<runtime::AsyncWork>(std::vector{x});
    copying->enqueue(copy_streams_.on(device), send_copy);
  } else {
    send_copy({&x, 1});
  }
  channel->start(std::move(job));
  return pending_on_device("send", communicator_, {copying});
}

std::shared_ptr<PendingCall> Channels::receive_at_once(const MessageCall& call) {
  if (!call.peer) return nullptr;
  const Tensor& out = call.tensor;
  const auto peer = static_cast<int>(*call.peer);
  const Key key(false, peer, call.tag);
  const bool is_certain = follows_nccl_ && peer != communicator_.peers().rank();
  const std::shared_ptr<Channel> channel = is_certain ? open(key, {}) : find(key);
  // In this order: a receive that has just been matched is deferred by then.
  if (!channel || communicator_.mailbox().has_open_receive(peer, call.tag) ||
      !channel->is_ready_for(out.device())) {
    return nullptr;
  }
  const auto work = std::make_shared<runtime::AsyncWork>(std::vector{out});
  const auto is_settled = std::make_shared<std::atomic<bool>>(false);
  const auto posting = std::make_shared<Posting>(false, shape_only(out), peer, call.tag);
  posting->takes_any_shape = call.takes_any_shape;
  posting->notice = channel->notice();
  posting->line_of_call = checked_line();
  posting->on_done = [&watchdog = communicator_.watchdog(), is_settled](const Posting& done) {
    if (done.error) watchdog.fail(done.error);
    *is_settled = true;
  };
  communicator_.mailbox().post(posting);
  communicator_.mailbox().keep_moving(communicator_.shared_from_this());
  return pending_on_device("recv", communicator_,
                           {work, channel->start({work, out.device(), is_settled}), out, peer});
}

std::shared_ptr<PendingCall> Channels::receive_after(
    const Posting& notice, const Tensor& out, const std::shared_ptr<runtime::AsyncWork>& work) {
  const std::shared_ptr<Channel> channel = open({false, *notice.peer, notice.tag}, *notice.notice);
  return pending_on_device("recv", communicator_,
                           {work, channel->defer({work, out.device()}), out, *notice.peer});
}

}  // namespace restride::distributed
