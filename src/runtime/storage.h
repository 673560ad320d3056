#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "restride/runtime/device.h"

namespace restride {

class Lender;

/// Memory that another library can free or move although its owner is held, as PyTorch's `resize_`
/// does. Any thread may ask.
class ForeignMemory {
 public:
  virtual ~ForeignMemory() = default;

  virtual bool is_intact() const = 0;
  /// Keeps a device's memory, once it is freed, from being reused before this stream is done.
  virtual void record_stream(uintptr_t /*handle*/) const {}
  /// For uses that cannot ask first: it stays intact while the result lives. Null if the library
  /// has no means for that.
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
    kLent,           // the same, from the lender's allocator
  };

  std::byte* data = nullptr;
  int64_t size_bytes = 0;
  Device device{};
  /// Tells one simulation's memory from the next one's. 0 on the CPU.
  uint64_t runtime_id = 0;
  Kind kind = Kind::kWrapped;
  bool read_only = false;
  /// For kStreamOrdered, the result of Backend::lease.
  std::shared_ptr<void> owner{};
  /// The library on whose streams ops on it run, if not restride. It outlives the storage.
  const Lender* lender = nullptr;
  /// It lives as long as `owner`.
  const ForeignMemory* foreign = nullptr;

  bool is_own() const { return kind != Kind::kWrapped && kind != Kind::kLent; }
  bool is_intact() const { return foreign == nullptr || foreign->is_intact(); }
};

/// Throws ValueError for memory that its library has taken back.
void check_intact(std::string_view op, const Storage& storage);

}  // namespace restride
