#include "ranks.h"

#include <gtest/gtest.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <numeric>
#include <thread>

#include "comm/connect.h"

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
  TestTransport(PostOffice& office, Carried& traffic, int rank, int size)
      : office_(office), traffic_(traffic), rank_(rank), size_(size) {}

  std::string name() const override { return "test"; }
  int64_t rank() const override { return rank_; }
  int64_t size() const override { return size_; }

  std::unique_ptr<Request> send(const Tensor& buffer, int64_t peer, int64_t tag) override {
    traffic_.network_bytes += buffer.numel();
    office_.put({rank_, peer, tag}, buffer.data_ptr(), buffer.numel());
    return std::make_unique<Polled>([](Seconds) { return true; });
  }

  std::unique_ptr<Request> recv(const Tensor& buffer, int64_t peer, int64_t tag) override {
    return std::make_unique<Polled>([=, this](Seconds timeout) {
      const std::optional<std::string> message = office_.take({peer, rank_, tag}, timeout);
      if (!message) return false;
      EXPECT_LE(std::ssize(*message), buffer.numel());
      std::memcpy(buffer.data_ptr(), message->data(), message->size());
      return true;
    });
  }

 private:
  struct Polled final : Request {
    explicit Polled(std::function<bool(Seconds)> function) : poll(std::move(function)) {}
    bool wait(Seconds timeout) override { return is_done = is_done || poll(timeout); }

    std::function<bool(Seconds)> poll;
    bool is_done = false;
  };

  PostOffice& office_;
  Carried& traffic_;
  int rank_;
  int size_;
};

/// NCCL's contracts, on host memory.
class TestFabric final : public Fabric {
 public:
  TestFabric(PostOffice& office, Carried& traffic, int rank, int size)
      : office_(office), traffic_(traffic), rank_(rank), size_(size) {}

  std::string name() const override { return "test fabric"; }
  bool is_ready() override { return true; }

  void transfer(std::span<const Message> sends, std::span<const Message> receives,
                uintptr_t /*stream*/) override {
    for (const Message& send : sends) {
      ++traffic_.fabric_messages;
      traffic_.fabric_source = send.data;
      for (const Message& receive : receives) {
        EXPECT_TRUE(send.data + send.size_bytes <= receive.data ||
                    receive.data + receive.size_bytes <= send.data);
      }
      office_.put({rank_, send.peer, kTag}, send.data, send.size_bytes);
    }
    for (const auto& [peer, data, size_bytes] : receives) {
      const std::string message = take(peer);
      ASSERT_EQ(std::ssize(message), size_bytes);
      std::memcpy(data, message.data(), message.size());
    }
  }

  void run(const Native& call, uintptr_t /*stream*/) override {
    using Kind = Collective::Kind;
    ++traffic_.native_calls;
    traffic_.fabric_source = call.in;
    const int64_t bytes = call.count * itemsize(call.dtype);
    for (int peer = 0; peer < size_; ++peer) {
      const int64_t offset = call.kind == Kind::kReduceScatter ? peer * bytes : 0;
      office_.put({rank_, peer, kTag}, static_cast<const char*>(call.in) + offset, bytes);
    }
    std::deque<std::string> messages;
    std::vector<Tensor> parts;
    parts.reserve(size_);
    for (int peer = 0; peer < size_; ++peer) {
      parts.push_back(
          Tensor::wrap(messages.emplace_back(take(peer)).data(), {call.count}, call.dtype));
    }
    if (call.kind == Kind::kReduce && rank_ != call.root) return;
    Tensor result = parts[call.root];
    if (call.kind == Kind::kAllGather) {
      result = cat(parts);
    } else if (call.kind != Kind::kBroadcast) {
      result = reduce(parts, call.op);
    }
    std::memcpy(call.out, result.data_ptr(), result.nbytes());
  }

 private:
  static constexpr int64_t kTag = -1;

  std::string take(int peer) { return office_.take({peer, rank_, kTag}, Seconds(60)).value(); }

  PostOffice& office_;
  Carried& traffic_;
  int rank_;
  int size_;
};

}  // namespace

GroupTuning Site::tiny_tuning() {
  return {.slot_bytes = 256,
          .network_slot_bytes = 512,
          .device_slot_bytes = 1024,
          .least_cell_bytes = 128,
          .single_copy_bytes = 96,
          .fragment_bytes = 320};
}

void run_ranks(const Site& cluster, const std::function<void(const Group&)>& body,
               Carried* traffic) {
  PostOffice office;
  Carried unused;
  Carried& counts = traffic != nullptr ? *traffic : unused;
  const int size = static_cast<int>(cluster.hosts.size());
  const std::string name = random_name();
  const auto run = [&](int rank) {
    Roster roster{name + std::to_string(cluster.hosts[rank]),
                  rank,
                  cluster.hosts,
                  cluster.timeout,
                  std::make_shared<TestTransport>(office, counts, rank, size),
                  std::vector<int>(size),
                  std::vector<int64_t>(size, 0),
                  cluster.tuning};
    std::iota(roster.transport_ranks.begin(), roster.transport_ranks.end(), 0);
    if (cluster.has_fabric) {
      roster.tuning.make_test_fabric = [&](int own) {
        return std::make_unique<TestFabric>(office, counts, own, size);
      };
    }
    try {
      body(Group(std::make_shared<Communicator>("init", std::move(roster), [](int) {})));
    } catch (const std::exception& error) {
      ADD_FAILURE() << "rank " << rank << ": " << error.what();
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) threads.emplace_back(run, rank);
}

}  // namespace restride::test
