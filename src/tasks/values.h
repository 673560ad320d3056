#pragma once

// Tasks are the work that follows data, and so is no list of moves. Each is a plain struct of
// arguments, whose `run(team, item)` does one of its independent items. Every backend compiles
// these files, so they use little of the standard library. Whatever the data holds, a task stays
// inside its arrays.

#include <array>
#include <cstdint>

#include "core/numbers/extremes.h"
#include "core/unroll.h"

namespace restride::tasks {

constexpr int64_t clamped(int64_t value, int64_t low, int64_t high) {
  return larger(low, smaller(value, high));
}

/// Whether `index` is in [0, count).
constexpr bool is_below(int64_t index, int64_t count) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(count);
}

/// Unchecked data may overflow.
constexpr int64_t wrapping_add(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}

constexpr int64_t wrapping_sub(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) - static_cast<uint64_t>(b));
}

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

/// [0, total) in steps. There is always one, so that a task on nothing still checks its data.
struct Grid {
  int64_t total = 0;
  int64_t step = 1;
  int64_t count = 1;

  Range operator[](int64_t index) const {
    return {index * step, smaller(index * step + step, total)};
  }
};

/// An aligned array of int32 or int64, or none.
struct Ints {
  void* data = nullptr;
  bool is_wide = false;

  bool exists() const { return data != nullptr; }
  void* address(int64_t i) const { return static_cast<uint8_t*>(data) + i * (is_wide ? 8 : 4); }
  int64_t operator[](int64_t i) const {
    return is_wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
  template <class Visit>
  void visit(const Visit& use) const {
    is_wide ? use(static_cast<const int64_t*>(data)) : use(static_cast<const int32_t*>(data));
  }
  void set(int64_t i, int64_t value) const {
    if (is_wide) {
      static_cast<int64_t*>(data)[i] = value;
    } else {
      static_cast<int32_t*>(data)[i] = static_cast<int32_t>(value);
    }
  }
};

/// Where segments begin, and the last one ends.
struct Boundaries {
  /// Without them, every segment is `step` long.
  Ints offsets{};
  int64_t count = 0;
  int64_t step = 1;
  /// The offsets are inclusive sums, which leave out the first boundary, 0.
  bool omits_zero = false;

  int64_t operator[](int64_t i) const {
    if (!offsets.exists()) return i * step;
    if (omits_zero) return i == 0 ? 0 : offsets[i - 1];
    return offsets[i * step];
  }
};

template <int kBytes>
struct alignas(kBytes) Words {
  std::array<uint32_t, kBytes / 4> words;
};

/// Little-endian, at any alignment.
template <int kBytes>
uint32_t load_bytes(const uint8_t* from) {
  uint32_t value = 0;
  RESTRIDE_UNROLL
  for (int i = 0; i < kBytes; ++i) value |= uint32_t{from[i]} << (8 * i);
  return value;
}

template <int kBytes>
void store_bytes(uint8_t* to, uint32_t value) {
  RESTRIDE_UNROLL
  for (int i = 0; i < kBytes; ++i) to[i] = static_cast<uint8_t>(value >> (8 * i));
}

/// Calls `visit` with the widest unit, of up to 16 bytes, whose size divides `bits`.
template <class Visit>
void visit_unit(uint64_t bits, const Visit& visit) {
  if (bits % 16 == 0) return visit(Words<16>{});
  if (bits % 8 == 0) return visit(uint64_t{});
  if (bits % 4 == 0) return visit(uint32_t{});
  bits % 2 == 0 ? visit(uint16_t{}) : visit(uint8_t{});
}

/// 1, 2, 4, 8 or 16 aligned bytes.
inline void move_unit(uint8_t* to, const uint8_t* from, int64_t bytes) {
  visit_unit(bytes, [&]<class Unit>(Unit) {
    *reinterpret_cast<Unit*>(to) = *reinterpret_cast<const Unit*>(from);
  });
}

}  // namespace restride::tasks
