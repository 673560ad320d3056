#pragma once

// A device that runs everything at once on the CPU's kernels. As a GPU does, it goes on after a
// task has found bad data. It fails the test if a task writes a byte that it has not declared.

#include <cstring>
#include <deque>

#include "backends/cpu/options.h"
#include "layers.h"
#include "support.h"
#include "tasks/task.h"

namespace restride::test {

class StrictBackend final : public Backend {
 public:
  explicit StrictBackend(const cpu::Options& options) : cpu_(cpu::make_backend(options)) {}

  int device_count() const override { return 1; }
  std::string describe() const override { return cpu_->describe(); }
  DeviceProperties properties(int device) const override { return cpu_->properties(device); }
  bool can_access_peer(int /*device*/, int /*peer*/) const override { return false; }
  std::unique_ptr<const Program> compile(const Plan& plan) override { return cpu_->compile(plan); }
  Queue& make_queue(const QueueSpec& spec) override {
    return queues_.emplace_back(*this, cpu_->make_queue(spec));
  }
  void synchronize(int /*device*/) override {}

  std::shared_ptr<Storage> allocate(int /*device*/, int64_t size_bytes) override {
    std::shared_ptr<Storage> segment = cpu_->allocate(0, size_bytes);
    segment->device = {DeviceType::kCuda, 0};
    std::memset(segment->data, 0xEE, size_bytes);
    segments_.emplace_back(segment, std::span(segment->data, size_bytes));
    return segment;
  }

 private:
  class StrictQueue final : public Queue {
   public:
    StrictQueue(StrictBackend& backend, Queue& cpu) : backend_(backend), cpu_(cpu) {}

    void launch(const Launch& launch) override { cpu_.launch(launch); }
    void call(StreamFunction function, const LaunchOptions& options) override {
      cpu_.call(std::move(function), options);
    }
    std::shared_ptr<NativeEvent> record(bool timed) override { return cpu_.record(timed); }
    void wait(const NativeEvent& /*event*/) override {}

    void run(const tasks::Task& task, const LaunchOptions& accesses) override {
      tasks::Findings ignored;
      tasks::Task own = task;
      if (own.findings == nullptr) own.findings = &ignored;
      std::vector<std::string> copies;
      copies.reserve(backend_.segments_.size());
      for (const auto& [segment, bytes] : backend_.segments_) copies.emplace_back(watched(bytes));
      cpu_.run(own, accesses);
      for (size_t i = 0; i < copies.size(); ++i) {
        const std::string_view now = watched(backend_.segments_[i].second);
        for (const Tensor& written : accesses.writes) {
          const auto at = reinterpret_cast<uintptr_t>(written.data_ptr()) -
                          reinterpret_cast<uintptr_t>(now.data());
          if (at < now.size())
            copies[i].replace(at, written.nbytes(), now.substr(at, written.nbytes()));
        }
        EXPECT_TRUE(copies[i] == now) << task.op << " wrote out of bounds";
      }
    }

   private:
    /// Small tensors come from the front of a segment.
    static std::string_view watched(std::span<std::byte> bytes) {
      return {reinterpret_cast<const char*>(bytes.data()),
              std::min<size_t>(bytes.size(), 256 * kKiB)};
    }

    StrictBackend& backend_;
    Queue& cpu_;
  };

  std::unique_ptr<Backend> cpu_;
  std::deque<StrictQueue> queues_;
  std::vector<std::pair<std::shared_ptr<Storage>, std::span<std::byte>>> segments_;
};

}  // namespace restride::test
