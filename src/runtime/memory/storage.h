#pragma once

// The memory behind a Tensor, and who owns it.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "restride/runtime/device.h"

namespace restride::runtime {

class Framework;

/// Memory that another library can free or move although its owner is held, as PyTorch's `resize_`
/// does. Any thread may ask.
class ForeignMemory {
 public:
  virtual ~ForeignMemory() = default;

  /// Whether it may be used.
  virtual bool is_intact() const = 0;
  /// Whether the library's own tensor has left it. It is then intact only if restride keeps it.
  virtual bool is_abandoned() const { return !is_intact(); }
  /// Keeps a device's memory, once it is freed, from being reused before this stream is done.
  virtual void record_stream(uintptr_t /*handle*/) const {}
  /// For uses that cannot ask first: the memory outlives the result, if need be because the library
  /// refuses to move it. Null if it cannot move anyway.
  virtual std::shared_ptr<void> keep_in_place() const { return nullptr; }
};

/// The memory behind tensors. It is released with `owner`.
struct Storage {
  enum class Kind : uint8_t {
    kWrapped,
    kPlain,          // from a backend
    kPinned,         // a user's
    kStaging,        // pinned, and seen only by the executor
    kStreamOrdered,  // from a CachingAllocator, so it may be freed under pending work
    kFramework,      // the same, from the framework's allocator
  };

  std::byte* data = nullptr;
  int64_t size_bytes = 0;
  Device device{};
  /// Tells one simulation's memory from the next one's. 0 on the CPU.
  uint64_t runtime_id = 0;
  Kind kind = Kind::kWrapped;
  bool read_only = false;
  /// For kStreamOrdered, the result of Observer::lease.
  std::shared_ptr<void> owner{};
  /// The library on whose streams ops on it run, if not restride. It outlives the storage.
  const Framework* framework = nullptr;
  /// It lives as long as `owner`.
  const ForeignMemory* foreign = nullptr;

  bool is_own() const { return kind != Kind::kWrapped && kind != Kind::kFramework; }
  bool is_intact() const { return foreign == nullptr || foreign->is_intact(); }
  bool is_abandoned() const { return foreign != nullptr && foreign->is_abandoned(); }
};

/// Throws ValueError for memory that its library has taken back.
void check_intact(std::string_view op, const Storage& storage);

/// For work in the background that ends with a written tensor's memory abandoned.
[[noreturn]] void fail_lost_result(std::string_view op);

}  // namespace restride::runtime
