#include "ranks.h"

#include <gtest/gtest.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <numeric>
#include <thread>

#include "distributed/bootstrap/connect.h"

namespace restride::test {
namespace {

/// Messages by (sender, receiver, tag).
class PostOffice {
 public:
  using Route = std::array<int64_t, 3>;

  void put(Route route, const void* data, int64_t size_bytes) {
    const std::scoped_lock lock(mutex_);
    queues_[route].emplace_back(static_cast<const char*>(data), size_bytes);
    changed_.notify_all();
  }

  std::optional<std::string> take(Route route, Seconds timeout) {
    std::unique_lock lock(mutex_);
    std::deque<std::string>& queue = queues_[route];
    if (!changed_.wait_for(lock, timeout, [&] { return !queue.empty(); })) return std::nullopt;
    std::string message = std::move(queue.front());
    queue.pop_front();
    return message;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Route, std::deque<std::string>> queues_;
};

class TestTransport final : public Transport {
 public:
  TestTransport(PostOffice& office, Carried& traffic, int rank, const Site& site)
      : office_(office), traffic_(traffic), rank_(rank), site_(site) {}

  std::string name() const override { return "test"; }
  int64_t rank() const override { return rank_; }
  int64_t size() const override { return std::ssize(site_.hosts); }

  std::unique_ptr<Request> send(const Tensor& buffer, int64_t peer, int64_t tag) override {
    EXPECT_TRUE(site_.has_threads || thread_ == std::this_thread::get_id());
    EXPECT_LE(buffer.numel(), kMaxMessageBytes);
    traffic_.network_bytes += buffer.numel();
    ++traffic_.network_messages;
    office_.put({rank_, peer, tag}, buffer.data_ptr(), buffer.numel());
    return std::make_unique<Polled>([](Seconds) { return true; });
  }

  std::unique_ptr<Request> recv(const Tensor& buffer, int64_t peer, int64_t tag) override {
    return std::make_unique<Polled>([=, this](Seconds timeout) {
      EXPECT_TRUE(site_.has_threads || thread_ == std::this_thread::get_id());
      const std::optional<std::string> message = office_.take({peer, rank_, tag}, timeout);
      if (!message) return false;
      EXPECT_LE(std::ssize(*message), buffer.numel());
      std::memcpy(buffer.data_ptr(), message->data(), message->size());
      return true;
    });
  }

  bool allows_background_threads() const override { return site_.has_threads; }
  bool has_sums() const override { return site_.has_sums; }
  std::unique_ptr<Summer> make_summer(std::span<const int64_t> ranks, uint64_t /*id*/) override {
    return std::make_unique<TestSummer>(*this, ranks);
  }

 private:
  struct TestSummer final : Summer {
    TestSummer(TestTransport& own, std::span<const int64_t> members)
        : transport(own), ranks(members.begin(), members.end()) {}

    std::unique_ptr<Request> sum(const Tensor& values) override {
      ++transport.traffic_.native_sums;
      for (const int64_t peer : ranks) {
        transport.office_.put({transport.rank_, peer, kTag}, values.data_ptr(), values.nbytes());
      }
      values.fill_(0);
      for (const int64_t peer : ranks) {
        std::string term =
            transport.office_.take({peer, transport.rank_, kTag}, Seconds(60)).value();
        copy(values, reduce({values, Tensor::wrap(term.data(), values.shape(), values.dtype())},
                            ReduceOp::kSum));
      }
      return std::make_unique<Polled>([](Seconds) { return true; });
    }

    static constexpr int64_t kTag = -1;
    TestTransport& transport;
    std::vector<int64_t> ranks;
  };

  struct Polled final : Request {
    explicit Polled(std::function<bool(Seconds)> function) : poll(std::move(function)) {}
    bool wait(Seconds timeout) override { return is_done = is_done || poll(timeout); }

    std::function<bool(Seconds)> poll;
    bool is_done = false;
  };

  PostOffice& office_;
  Carried& traffic_;
  int rank_;
  const Site& site_;
  std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace

GroupTuning Site::tiny_tuning() {
  return {.slot_bytes = 256,
          .network_slot_bytes = 512,
          .device_slot_bytes = 1024,
          .least_cell_bytes = 128,
          .direct_bytes = 96,
          .bounce_bytes = 24,
          .fragment_bytes = 320,
          .relayed_cell_bytes = 56,
          .native_sum_bytes = 512,
          .buffered_send_bytes = 4096};
}

void run_ranks(const Site& cluster, const std::function<void(const Group&)>& body,
               Carried* traffic) {
  PostOffice office;
  Carried unused;
  Carried& counts = traffic != nullptr ? *traffic : unused;
  const int size = static_cast<int>(cluster.hosts.size());
  const std::string name = random_name();
  const auto run = [&](int rank) {
    GroupLayout layout{name + std::to_string(cluster.hosts[rank]),
                       rank,
                       cluster.hosts,
                       cluster.timeout,
                       std::make_shared<TestTransport>(office, counts, rank, cluster),
                       std::vector<int>(size),
                       std::vector<int64_t>(size, 0),
                       cluster.tuning};
    std::iota(layout.transport_ranks.begin(), layout.transport_ranks.end(), 0);
    try {
      const Group group(std::make_shared<Communicator>("init", std::move(layout), [](int) {}));
      body(group);
      group.close();
      // Its threads use the transport, which must not outlive this function.
      while (group.communicator().use_count() > 1) std::this_thread::sleep_for(Seconds(1e-3));
    } catch (const std::exception& error) {
      ADD_FAILURE() << "rank " << rank << ": " << error.what();
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) threads.emplace_back(run, rank);
}

}  // namespace restride::test
