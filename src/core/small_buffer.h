#pragma once

// Temporary arrays on the hot path.

#include <array>
#include <cstddef>
#include <span>
#include <vector>

namespace restride {

/// An uninitialized array whose size is known at run time. Short ones stay off the heap, which
/// small calls cannot afford.
template <class T, size_t kInline = 16>
class SmallBuffer {
 public:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init)
  explicit SmallBuffer(size_t size) : heap_(size > kInline ? size : 0), size_(size) {}

  T* data() { return size_ > kInline ? heap_.data() : inline_.data(); }
  T& operator[](size_t i) { return data()[i]; }
  std::span<T> span() { return {data(), size_}; }

 private:
  std::array<T, kInline> inline_;
  std::vector<T> heap_;
  size_t size_;
};

}  // namespace restride
