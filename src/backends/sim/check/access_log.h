#pragma once

// The past accesses that a later one could race with.

#include <array>
#include <list>
#include <map>
#include <memory>

#include "backends/sim/check/access.h"
#include "backends/sim/check/operation.h"
#include "core/function_ref.h"

namespace restride::sim {

/// An access by a stream's operation number `tick`, counted from 1.
struct Record {
  Access access;
  int64_t tick = 0;
  std::shared_ptr<const Operation> operation;
};

/// One stream's accesses, by age and by address.
class AccessLog {
 public:
  /// Returns whether to drop the record.
  using Visitor = FunctionRef<bool(const Record&)>;

  /// Replaces an earlier access to the same box in the same way: whatever is unordered with that
  /// one is unordered with this one too.
  void add(Record record);

  /// Visits every write that shares a byte with `box`, and few others; with `reads_too`, the reads.
  void visit(const Access& box, bool reads_too, Visitor visitor);

  void drop_through(int64_t tick);
  void drop_oldest() { erase(by_age_.begin()); }

  size_t size() const { return by_age_.size(); }
  int64_t latest_tick() const { return by_age_.empty() ? 0 : by_age_.back().record.tick; }

 private:
  /// Boxes of about one size and place. The spans of columns all meet, so those are told apart by
  /// their addresses modulo a period: column 3 of float32 (4, 10) is bytes 12 to 16 of every 40.
  struct Group {
    bool writes = false;
    /// A span of class c has fewer than 2^c bytes, which bounds how far back a search must start.
    int size_class = 0;
    /// The span's beginning, in units of 2^c.
    int64_t cell = 0;
    /// 0 for a box without gaps.
    int64_t period = 0;
    /// The same bound for the bytes that it takes of each period.
    int run_class = 0;

    friend auto operator<=>(const Group&, const Group&) = default;
  };
  struct Key {
    Group group;
    /// The span's beginning, modulo the period.
    int64_t phase = 0;
    int64_t begin = 0;
    uint64_t geometry = 0;

    friend auto operator<=>(const Key&, const Key&) = default;
  };
  struct Item {
    Record record;
    Key key{};
    int64_t end = 0;
  };
  using Index = std::map<Key, std::list<Item>::iterator>;

  /// Each returns the entry after those that it has looked at.
  Index::iterator visit_entry(Index::iterator entry, Interval span, Visitor visitor);
  Index::iterator visit_group(Group group, const Access& box, Visitor visitor);
  void erase(std::list<Item>::iterator item);

  std::list<Item> by_age_;  // oldest first
  Index by_address_;
  std::array<uint64_t, 2>
      size_classes_{};  // of reads and writes, a bit for each that may be present
};

}  // namespace restride::sim
