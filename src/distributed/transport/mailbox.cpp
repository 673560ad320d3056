#include "distributed/transport/mailbox.h"

#include <algorithm>
#include <cstring>

#include "core/box.h"
#include "distributed/deadlock.h"

namespace restride::distributed {
namespace {

/// Starts each fragment. Its elements follow, row-major, or after a notice the sender's line.
struct alignas(64) Label {
  int64_t tag;
  int64_t context;
  int64_t count;
  int64_t line_bytes;
  std::optional<Notice> notice;
  DType dtype;
  Dims shape;
};

Label label_of(const std::byte* fragment) {
  Label label{};
  std::memcpy(&label, fragment, sizeof(label));
  return label;
}

/// Visits the boxes that hold the elements in `range`, in order: [2, 9) of (3, 4) is the end of
/// row 0, row 1 and the start of row 2.
void for_each_box(const Tensor& tensor, Interval range, FunctionRef<void(const Tensor&)> visit) {
  if (range.empty()) return;
  if (range.size() == tensor.numel()) return visit(tensor);
  const int64_t inner = tensor.numel() / tensor.shape()[0];
  const int64_t first = ceil_div(range.begin, inner);
  const int64_t last = range.end / inner;
  const auto within = [&](int64_t row) {
    const Interval part =
        intersect({0, inner}, {range.begin - row * inner, range.end - row * inner});
    if (!part.empty()) for_each_box(tensor.select(0, row), part, visit);
  };
  if (first > last) return within(last);
  within(first - 1);
  if (first < last) visit(tensor.slice(0, first, last));
  within(last);
}

void copy_elements(const Tensor& tensor, Interval range, const std::byte* packed, bool packs) {
  auto* bytes = const_cast<std::byte*>(packed);
  const int64_t size = itemsize(tensor.dtype());
  if (tensor.is_contiguous() && !range.empty()) {
    std::byte* const own = static_cast<std::byte*>(tensor.data_ptr()) + range.begin * size;
    std::memcpy(packs ? bytes : own, packs ? own : bytes, range.size() * size);
    return;
  }
  for_each_box(tensor, range, [&](const Tensor& box) {
    const Tensor dense = Tensor::wrap(bytes, box.shape(), box.dtype());
    copy(packs ? dense : box, packs ? box : dense);
    bytes += box.nbytes();
  });
}

}  // namespace

Mailbox::Link& Mailbox::link_to(int peer) {
  auto found = links_.find(peer);
  if (found == links_.end()) found = links_.emplace(peer, Link{make_pipe(peers_, peer)}).first;
  return found->second;
}

Segment::Member& Mailbox::self() const {
  return peers_.segment().member(peers_.member_of(peers_.rank()));
}

void Mailbox::post(const std::shared_ptr<Posting>& posting) {
  peers_.check_usable(posting->op());
  const std::scoped_lock lock(mutex_);
  if (links_.empty()) {
    for (const int member : peers_.members()) link_to(member);
  }
  for (int peer = 0; peer < peers_.size() && !posting->peer; ++peer) link_to(peer);
  Link* const link = posting->peer ? &link_to(*posting->peer) : nullptr;
  ++num_pending_;
  const auto arrival =
      std::ranges::find_if(unclaimed_, [&](const auto& other) { return other->suits(*posting); });
  if (posting->is_send) {
    link->sends.push_back(posting);
  } else if (arrival == unclaimed_.end()) {
    receives_.push_back(posting);
  } else {
    match(**arrival, posting);
    deliver(**arrival);
    unclaimed_.erase(arrival);
  }
  move_all();
}

void Mailbox::keep_moving(std::shared_ptr<void> owner) {
  if (num_pending_ == 0 || !peers_.allows_background_threads()) return;
  ring_doorbell(self());
  if (is_kept_moving_.exchange(true)) return;
  background_.submit([this, owner = std::move(owner)] {
    do {
      drive([&] { return num_pending_ == 0; }, nullptr, Seconds::max());
      is_kept_moving_ = false;
    } while (num_pending_ > 0 && !is_kept_moving_.exchange(true));
  });
}

void Mailbox::move_without_thread() {
  if (num_pending_ == 0 || peers_.allows_background_threads()) return;
  const std::scoped_lock lock(mutex_);
  while (move_all()) {
  }
}

bool Mailbox::has_open_receive(int peer, int64_t tag) {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(receives_, [&](const auto& other) {
    return !other->notice && other->context == 0 && other->tag == tag &&
           other->peer.value_or(peer) == peer;
  });
}

bool Mailbox::wait(Posting& posting, std::optional<Seconds> timeout) {
  return drive([&] { return posting.is_done.load(); }, &posting, timeout.value_or(Seconds::max()));
}

bool Mailbox::drive(FunctionRef<bool()> is_done, const Posting* awaited, Seconds timeout) {
  Backoff whole(timeout);
  Backoff idle(peers_.timeout());
  for (Seconds next_check = kPollPeriod;;) {
    const uint32_t rung = self().doorbell;
    if (is_done()) return true;
    std::unique_lock lock(mutex_);
    if (move_all()) idle = Backoff(peers_.timeout());
    lock.unlock();
    if (is_done()) return true;
    // The background thread leaves the core to its process.
    while (self().doorbell == rung && !peers_.spans_hosts() && awaited != nullptr && idle.spin()) {
    }
    if (self().doorbell == rung) {
      // The network rings no bell.
      const Seconds nap = peers_.spans_hosts() ? idle.waited() / 8 + Seconds(2e-5) : kPollPeriod;
      self().on_doorbell.sleep(self().doorbell, rung, std::min({nap, kPollPeriod, timeout}));
    }
    if (whole.waited() < std::min(next_check, timeout)) continue;
    next_check = whole.waited() + kPollPeriod;
    const bool is_late = awaited != nullptr && idle.has_run_out();
    lock.lock();
    check_peers();
    if (is_late && !awaited->is_done) time_out(*awaited);
    if (whole.waited() > timeout) return is_done();
  }
}

bool Mailbox::move_all() {
  bool has_moved = false;
  try {
    if (num_pending_ > 0) peers_.check_usable(receives_.empty() ? "send" : "recv");
    for (auto& [peer, link] : links_) {
      has_moved |= num_pending_ > 0 && move_out(link);
      has_moved |= num_pending_ > 0 && move_in(peer, link);
    }
  } catch (...) {
    peers_.abandon("a send or a receive");
    fail_all(std::current_exception());
  }
  return has_moved;
}

bool Mailbox::move_out(Link& link) {
  bool has_moved = false;
  for (; !link.sends.empty(); link.sends.pop_front()) {
    Posting& posting = *link.sends.front();
    const Tensor& x = posting.tensor;
    const int64_t size = itemsize(x.dtype());
    const int64_t count = posting.notice ? 0 : x.numel();
    while (!posting.has_begun || posting.sent < count) {
      std::byte* const fragment = link.pipe->reserve();
      if (fragment == nullptr) return has_moved;
      const int64_t room = link.pipe->fragment_bytes() - int64_t{sizeof(Label)};
      const Label label{posting.tag,
                        posting.context,
                        std::min(room / size, count - posting.sent),
                        posting.notice ? std::min(room, std::ssize(posting.line_of_call)) : 0,
                        posting.notice,
                        x.dtype(),
                        x.shape()};
      std::memcpy(fragment, &label, sizeof(label));
      posting.line_of_call.copy(reinterpret_cast<char*>(fragment + sizeof(label)),
                                label.line_bytes);
      copy_elements(x, {posting.sent, posting.sent + label.count}, fragment + sizeof(label), true);
      link.pipe->commit(int64_t{sizeof(label)} + label.count * size + label.line_bytes);
      posting.sent += label.count;
      posting.has_begun = has_moved = true;
    }
    if (!link.pipe->is_flushed()) break;
    finish(posting);
  }
  return has_moved;
}

/// Asking another host for a fragment cannot be taken back, so it waits until one is due.
bool Mailbox::is_awaited(int peer, const Link& link) const {
  return num_pending_ > 0 && (peers_.member_of(peer) >= 0 || link.arriving ||
                              std::ranges::any_of(receives_, [&](const auto& r) {
                                return r->peer.value_or(peer) == peer;
                              }));
}

bool Mailbox::move_in(int peer, Link& link) {
  bool has_moved = false;
  for (const std::byte* fragment = nullptr;
       is_awaited(peer, link) && (fragment = link.pipe->peek()) != nullptr; has_moved = true) {
    const Label label = label_of(fragment);
    if (!link.arriving) {
      link.arriving = open(
          {peer, label.tag, label.context, label.dtype, label.shape, label.notice,
           std::string(reinterpret_cast<const char*>(fragment + sizeof(label)), label.line_bytes)});
    }
    Arrival& arrival = *link.arriving;
    const Interval range{arrival.received, arrival.received + label.count};
    if (arrival.aside || arrival.receiver) {
      copy_elements(arrival.aside ? *arrival.aside : arrival.receiver->tensor, range,
                    fragment + sizeof(label), false);
    }
    link.pipe->release();
    arrival.received = range.end;
    arrival.is_complete = arrival.notice || range.end == product(arrival.shape);
    deliver(arrival);
    if (arrival.is_complete) link.arriving.reset();
  }
  return has_moved;
}

std::shared_ptr<Mailbox::Arrival> Mailbox::open(Arrival arrival) {
  auto opened = std::make_shared<Arrival>(std::move(arrival));
  const auto posting =
      std::ranges::find_if(receives_, [&](const auto& other) { return opened->suits(*other); });
  if (posting == receives_.end()) {
    if (!opened->notice) opened->aside = empty(opened->shape, opened->dtype);
    unclaimed_.push_back(opened);
  } else {
    match(*opened, *posting);
    receives_.erase(posting);
  }
  return opened;
}

void Mailbox::match(Arrival& arrival, const std::shared_ptr<Posting>& posting) {
  const Tensor& out = posting->tensor;
  posting->peer = arrival.peer;
  posting->has_begun = true;
  const bool has_room = !posting->notice || arrival.notice;
  posting->notice = arrival.notice;
  if (has_room && out.dtype() == arrival.dtype &&
      (posting->takes_any_shape ? out.numel() == product(arrival.shape)
                                : out.shape() == arrival.shape)) {
    arrival.receiver = posting;
    return;
  }
  arrival.aside.reset();
  std::string report =
      fmt::format("recv: the ranks disagree: rank {} sent {} {}{}; rank {} expects {} {}",
                  arrival.peer, to_string(arrival.dtype), to_string(arrival.shape),
                  arrival.tag < 0 ? "" : fmt::format(" with tag {}", arrival.tag), peers_.rank(),
                  to_string(out.dtype()), to_string(out.shape()));
  for (const auto& [rank, line] :
       {std::pair(arrival.peer, arrival.line_of_call), {peers_.rank(), posting->line_of_call}}) {
    if (!line.empty()) report += fmt::format("\n  rank {} at {}", rank, line);
  }
  // The elements of a message on a channel disagree whenever its notice does.
  if (arrival.context == 0) report_conflict(report);
  finish(*posting, std::make_exception_ptr(MismatchError(report)));
}

/// Hands over what was set aside, so that the rest goes straight to the receiver.
void Mailbox::deliver(Arrival& arrival) {
  if (!arrival.receiver) return;
  if (arrival.aside) {
    copy_elements(arrival.receiver->tensor, {0, arrival.received},
                  static_cast<std::byte*>(arrival.aside->data_ptr()), false);
    arrival.aside.reset();
  }
  if (arrival.is_complete) finish(*std::exchange(arrival.receiver, nullptr));
}

void Mailbox::check_peers() {
  std::vector<int> gone;
  for (const int member : peers_.members()) {
    if (member != peers_.rank() && peers_.is_gone(member)) gone.push_back(member);
  }
  if (gone.empty()) return;
  // What they sent before they left still counts.
  move_all();
  try {
    for (const int peer : gone) {
      const Link& link = link_to(peer);
      const bool could_be_any = !peers_.has_closed(peer) || std::ssize(gone) == peers_.size() - 1;
      const bool is_needed = std::ranges::any_of(receives_, [&](const auto& posting) {
        return posting->peer ? posting->peer == peer : could_be_any;
      });
      if (!link.sends.empty()) peers_.lose("send", peer);
      if (is_needed || (link.arriving && link.arriving->receiver)) peers_.lose("recv", peer);
    }
  } catch (const Error&) {
    fail_all(std::current_exception());
  }
}

void Mailbox::time_out(const Posting& posting) {
  const auto waiting = std::ranges::find(receives_, &posting, &std::shared_ptr<Posting>::get);
  if (waiting != receives_.end()) {
    finish(**waiting, std::make_exception_ptr(TimeoutError(fmt::format(
                          "recv: {} sent nothing with tag {} within {} s",
                          posting.peer ? fmt::format("rank {}", *posting.peer) : "the other ranks",
                          posting.tag, peers_.timeout().count()))));
    receives_.erase(waiting);
    return;
  }
  try {
    peers_.time_out(posting.op(), {&*posting.peer, 1});
  } catch (const TimeoutError&) {
    fail_all(std::current_exception());
  }
}

void Mailbox::exchange(std::span<const std::shared_ptr<Posting>> postings) {
  for (const auto& posting : postings) post(posting);
  for (const auto& posting : postings) {
    wait(*posting, std::nullopt);
    if (posting->error) std::rethrow_exception(posting->error);
  }
}

void Mailbox::withdraw(Posting& posting) {
  const std::scoped_lock lock(mutex_);
  if (posting.is_done) return;
  if (receives_.remove_if([&](const auto& other) { return other.get() == &posting; }) > 0) {
    finish(posting);
    return;
  }
  peers_.abandon(posting.op());
  move_all();
}

void Mailbox::finish(Posting& posting, std::exception_ptr error) {
  if (posting.is_done) return;
  posting.error = std::move(error);
  if (posting.on_done) std::exchange(posting.on_done, nullptr)(posting);
  posting.is_done = true;
  --num_pending_;
  ring_doorbell(self());
}

void Mailbox::fail_all(const std::exception_ptr& error) {
  for (const auto& posting : std::exchange(receives_, {})) finish(*posting, error);
  for (auto& [peer, link] : links_) {
    for (const auto& posting : std::exchange(link.sends, {})) finish(*posting, error);
    if (link.arriving && link.arriving->receiver) finish(*link.arriving->receiver, error);
    link.arriving.reset();
  }
}

}  // namespace restride::distributed
