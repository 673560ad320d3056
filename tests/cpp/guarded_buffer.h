#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace restride::test {

/// Bytes between two inaccessible pages, so that a stray load faults just as a stray store does.
class GuardedBuffer {
 public:
  /// `slack_bytes` separate the bytes from the page behind them if `at_end`, and else from the one
  /// in front. Everything accessible starts out random.
  GuardedBuffer(int64_t size_bytes, int64_t slack_bytes, bool at_end, uint64_t seed);
  ~GuardedBuffer();
  GuardedBuffer(const GuardedBuffer&) = delete;
  GuardedBuffer& operator=(const GuardedBuffer&) = delete;

  std::byte* data() const { return data_; }
  /// The bytes and the guard bytes around them.
  std::span<std::byte> accessible() const { return accessible_; }

 private:
  std::span<std::byte> accessible_;
  std::byte* data_;
};

}  // namespace restride::test
