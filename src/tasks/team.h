#pragma once

// Lets one task's source run on a CPU thread and on a GPU's warp.

#include <bit>

#include "tasks/findings.h"
#include "tasks/values.h"

namespace restride::tasks {

/// The threads that share an item: one on a CPU, and a warp on a GPU. All of them must make the
/// calls here that combine values. A backend provides `Lanes`, with
///   kSize, lane              how many they are, and which one this is
///   shuffle(word, from)      the word that lane `from` has given
///   sync()                   what each has written, the others now see
///   add(address, n), fence() an atomic addition, and a fence that the host sees too
///   Half, BFloat             codecs
///   kHasFastSubnormals       whether they are exact too, whatever mode the caller has set
///   copy, fill, fill_rising  of runs, and expect_write, a prefetch, if there is one lane
template <class Lanes>
struct Team : Lanes {
  using Lanes::kSize;

  Findings* findings = nullptr;
  const char* op = nullptr;

  void report(Rule rule, int64_t place, int64_t value, int64_t limit) const {
    note(findings->error, rule, place, value, limit);
  }
  void warn(Rule rule, int64_t place, int64_t value, int64_t limit) const {
    note(findings->warning, rule, place, value, limit);
  }

  bool is_first() const { return this->lane == 0; }

  template <class T>
  T from_lane(T value, int lane_number) const {
    if constexpr (kSize == 1) {
      return value;
    } else if constexpr (sizeof(T) == 4) {
      return std::bit_cast<T>(this->shuffle(std::bit_cast<uint32_t>(value), lane_number));
    } else {
      const auto bits = std::bit_cast<uint64_t>(value);
      const uint64_t high = this->shuffle(static_cast<uint32_t>(bits >> 32), lane_number);
      return std::bit_cast<T>(high << 32 | this->shuffle(static_cast<uint32_t>(bits), lane_number));
    }
  }

  template <class T, class Combine>
  T reduce(T value, const Combine& combine) const {
    RESTRIDE_UNROLL
    for (int away = kSize / 2; away > 0; away /= 2) {
      value = combine(value, from_lane(value, this->lane ^ away));
    }
    return value;
  }
  int64_t sum(int64_t value) const {
    return reduce(value, [](int64_t a, int64_t b) { return wrapping_add(a, b); });
  }
  template <class T>
  T least(T value) const {
    return reduce(value, [](T a, T b) { return smaller(a, b); });
  }
  template <class T>
  T most(T value) const {
    return reduce(value, [](T a, T b) { return larger(a, b); });
  }

  bool any(bool value) const { return most(value ? 1 : 0) != 0; }

  /// The sum over this lane and those before it.
  int64_t scan(int64_t value) const {
    RESTRIDE_UNROLL
    for (int away = 1; away < kSize; away *= 2) {
      const int64_t earlier = from_lane(value, larger(this->lane - away, 0));
      if (this->lane >= away) value = wrapping_add(value, earlier);
    }
    return value;
  }

  /// Increments `counters[key]` as if the lanes took turns, and gives what this one found there.
  /// Only the first `busy` lanes take part, and of them none whose key is negative.
  int64_t take_ticket(int64_t* counters, int32_t key, int busy) const {
    if constexpr (kSize == 1) {
      return key < 0 ? 0 : counters[key]++;
    } else {
      int before = 0;
      int all = 0;
      for (int other = 0; other < busy; ++other) {
        if (from_lane(key, other) != key) continue;
        before += other < this->lane ? 1 : 0;
        ++all;
      }
      const bool takes = this->lane < busy && key >= 0;
      const int64_t first = takes ? counters[key] : 0;
      this->sync();
      if (takes && before == 0) counters[key] = first + all;
      this->sync();
      return first + before;
    }
  }

  /// These three take what for_each_run gives: all lanes share a run of several units.
  void copy_units(uint8_t* to, const uint8_t* from, int64_t units, int64_t unit_bytes) const {
    const int64_t bytes = units * unit_bytes;
    if constexpr (kSize == 1) {
      this->copy(to, from, bytes);
    } else {
      const uint64_t bits =
          reinterpret_cast<uint64_t>(to) | reinterpret_cast<uint64_t>(from) | bytes;
      visit_unit(bits, [&]<class Unit>(Unit) {
        copy_together(reinterpret_cast<Unit*>(to), reinterpret_cast<const Unit*>(from),
                      first_of(units), bytes / sizeof(Unit));
      });
    }
  }
  void fill_units(uint8_t* to, const Words<16>& pattern, int64_t units, int64_t unit_bytes) const {
    if constexpr (kSize == 1) {
      this->fill(to, pattern, units * unit_bytes);
    } else {
      visit_unit(unit_bytes, [&]<class Unit>(Unit) {
        for (int64_t i = first_of(units); i < units; i += kSize) {
          reinterpret_cast<Unit*>(to)[i] = *reinterpret_cast<const Unit*>(&pattern);
        }
      });
    }
  }
  void count_up(Ints out, Range run, int64_t first) const {
    if constexpr (kSize == 1) {
      this->fill_rising(out, run, first);
    } else {
      for (int64_t i = first_of(run.size()); i < run.size(); i += kSize) {
        out.set(run.begin + i, wrapping_add(first, i));
      }
    }
  }

 private:
  int first_of(int64_t units) const { return units == 1 ? 0 : this->lane; }

  /// A lane has several loads under way before its first store.
  template <class Unit>
  static void copy_together(Unit* to, const Unit* from, int64_t first, int64_t count) {
    constexpr int kLoads = 4;
    RESTRIDE_NO_UNROLL
    for (; first < count; first += kLoads * kSize) {
      std::array<Unit, kLoads> loaded{};
      RESTRIDE_UNROLL
      for (int k = 0; k < kLoads; ++k) {
        if (first + k * kSize < count) loaded[k] = from[first + k * kSize];
      }
      RESTRIDE_UNROLL
      for (int k = 0; k < kLoads; ++k) {
        if (first + k * kSize < count) to[first + k * kSize] = loaded[k];
      }
    }
  }

  void note(Finding& finding, Rule rule, int64_t place, int64_t value, int64_t limit) const {
    if (Lanes::add(&finding.count, 1) != 0) return;
    finding.op = op;
    finding.rule = rule;
    finding.place = place;
    finding.value = value;
    finding.limit = limit;
    Lanes::fence();
    finding.is_described = 1;
  }
};

/// Such a task runs faster when it is compiled for its `form()`, a number, which `assume` then
/// writes back as constants.
template <class Work>
concept HasForms = requires(Work work) { work.assume(work.form()); };

/// A GPU kernel's argument. Each of its warps takes an item.
template <class Work>
struct Launched {
  Work work;
  int64_t items;
  Findings* findings;
  const char* op;

  uint32_t form() const {
    if constexpr (HasForms<Work>) return work.form();
    return 0;
  }

  template <class Lanes>
  void run_as(uint32_t own_form, Lanes lanes, int64_t item) const {
    if constexpr (HasForms<Work>) {
      Launched known = *this;
      known.work.assume(own_form);
      known.run(lanes, item);
    } else {
      run(lanes, item);
    }
  }

  template <class Lanes>
  void run(Lanes lanes, int64_t item) const {
    if (item < items) work.run(Team<Lanes>{lanes, findings, op}, item);
  }
};

inline constexpr int kWarpsPerBlock = 4;

/// The last of the segments (low, high] that starts at `position` or before, and else `low`.
template <class Start>
int64_t find_segment(const Start& start, int64_t low, int64_t high, int64_t position) {
  while (low < high) {
    const int64_t middle = high - (high - low) / 2;
    if (start(middle) <= position) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

/// Goes on from `segment`, which holds the start of `range`.
template <class Start, class Visit>
void walk_segments(const Start& start, int64_t count, int64_t segment, Range range,
                   const Visit& visit) {
  for (int64_t from = range.begin; from < range.end; ++segment) {
    const int64_t to = segment + 1 < count ? smaller(start(segment + 1), range.end) : range.end;
    if (to <= from) continue;
    visit(segment, Range{from, to});
    from = to;
  }
}

/// Cuts `range` at the `count` positions `start(i)`, and calls `visit(i, part)` in order. The
/// segment before the first position is -1. Every position is visited once, even if they fall.
template <class Start, class Visit>
void for_each_segment(const Start& start, int64_t count, Range range, const Visit& visit) {
  walk_segments(start, count, find_segment(start, -1, count - 1, range.begin), range, visit);
}

/// The same, shared out. The whole team gets each part, unless they are so short that lanes had
/// better take single positions in turn.
template <class Team, class Start, class Visit>
void for_each_run(const Team& team, const Start& start, int64_t count, Range range,
                  const Visit& visit) {
  int64_t segment = find_segment(start, -1, count - 1, range.begin);
  const int64_t too_many = segment + 1 + range.size() / Team::kSize;
  if (Team::kSize == 1 || too_many >= count || start(too_many) >= range.end) {
    return walk_segments(start, count, segment, range, visit);
  }
  const int64_t last = find_segment(start, segment, count - 1, range.end - 1);
  for (int64_t at = range.begin + team.lane; at < range.end; at += Team::kSize) {
    segment = find_segment(start, segment, last, at);
    visit(segment, Range{at, at + 1});
  }
}

}  // namespace restride::tasks
