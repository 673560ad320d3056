#pragma once

// A short list of integers: a shape, strides or an index.

#include <algorithm>
#include <array>
#include <cassert>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "restride/core/export.h"

namespace restride {

inline constexpr int kMaxDims = 16;

/// Up to 16 sizes, strides or indices, stored inline. One more throws ValueError.
class RESTRIDE_API Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const int64_t> values) {
    if (values.size() > kMaxDims) throw_too_many(values.size());
    for (const int64_t value : values) values_[size_++] = value;
  }

  static Dims filled(int count, int64_t value) {
    Dims dims;
    for (int i = 0; i < count; ++i) dims.push_back(value);
    return dims;
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t& operator[](int i) { return values_[checked(i)]; }
  int64_t operator[](int i) const { return values_[checked(i)]; }
  int64_t& back() { return (*this)[size_ - 1]; }
  int64_t back() const { return (*this)[size_ - 1]; }
  int64_t* begin() { return values_.data(); }
  int64_t* end() { return values_.data() + size_; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + size_; }

  void push_back(int64_t value) {
    if (size_ == kMaxDims) throw_too_many(kMaxDims + 1);
    values_[size_++] = value;
  }
  void pop_back() { --size_; }
  void insert(int position, int64_t value) {
    push_back(value);
    std::rotate(begin() + position, end() - 1, end());
  }
  void erase(int position) {
    std::rotate(begin() + position, begin() + position + 1, end());
    --size_;
  }

  friend bool operator==(const Dims& a, const Dims& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  [[noreturn]] static void throw_too_many(size_t count);
  /// Sanitizers do not see an index that is past the size but inside the array.
  int checked(int i) const {
    assert(i >= 0 && i < size_);
    return i;
  }

  int size_ = 0;
  std::array<int64_t, kMaxDims> values_{};
};

/// As Python prints a tuple: "(2, 3)".
RESTRIDE_API std::string to_string(const Dims& dims);

}  // namespace restride
