#pragma once

// A CUDA driver without a GPU. It runs kernels on the host, and runs nothing until the host or
// another stream waits for it, so a missing wait gives wrong values. As the real one does, it
// refuses handles of a context that is not current. One exists at a time, for one thread.

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "backends/cuda/driver.h"

namespace restride::test {

class FakeDriver {
 public:
  using Work = std::function<void()>;

  /// What a stream was given while it was being captured.
  struct Graph {
    std::vector<Work> work;
    std::vector<std::shared_ptr<void>> objects;

    void replay() const {
      for (const Work& step : work) step();
    }
  };

  struct Context;
  struct Stream {
    Context* context;
    std::deque<Work> pending{};
    int64_t finished = 0;
    Graph* graph = nullptr;

    void run_until(int64_t position);
  };
  struct Context {
    int ordinal = 0;
    bool is_retained = false;
    Stream* default_stream = nullptr;
    std::vector<Context*> peers{};
  };

  explicit FakeDriver(int gpus);
  ~FakeDriver();
  FakeDriver(const FakeDriver&) = delete;
  FakeDriver& operator=(const FakeDriver&) = delete;

  static cuda::Driver functions();
  static Stream& stream(uintptr_t handle);
  void finish_all();

  int version = 13000;
  int capability = 90;
  bool has_peers = true;
  int64_t free_bytes = int64_t{1} << 32;
  /// What the next launch returns.
  cuda::Status launch_status = cuda::kSuccess;

  int launches = 0;
  int copies = 0;
  int host_waits = 0;
  std::deque<Context> contexts;
  Context* current = nullptr;
  std::deque<Stream> streams;
  /// Each by its address.
  std::map<std::byte*, int64_t, std::less<>> device_blocks;
  std::map<std::byte*, int64_t, std::less<>> pinned_blocks;
  std::vector<std::shared_ptr<void>> handles;

  /// Memory from a pool, or virtual memory, which peer access does not cover.
  struct Mapping {
    std::span<std::byte> bytes;
    bool is_pool;
    std::vector<int> open_to;
  };
  std::deque<Mapping> mappings;
};

}  // namespace restride::test
