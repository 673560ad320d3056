#pragma once

// The past accesses that a later one could race with.

#include <bit>
#include <list>
#include <map>
#include <memory>

#include "backends/sim/access.h"
#include "backends/sim/operation.h"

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
  /// Replaces an earlier access to the same box in the same way: whatever is unordered with that
  /// one is unordered with this one too.
  void add(Record record);

  /// Visits the records whose spans meet `span`, and drops those for which `visitor` returns true.
  template <class Visitor>
  void visit(Interval span, const Visitor& visitor) {
    for (uint64_t left = size_classes_; left != 0; left &= left - 1) {
      const int size_class = std::countr_zero(left);
      auto entry =
          by_address_.lower_bound({size_class, span.begin - (int64_t{1} << size_class), 0});
      while (entry != by_address_.end() && entry->first < Key{size_class, span.end, 0}) {
        const auto item = entry->second;
        ++entry;
        if (item->end > span.begin && visitor(item->record)) erase(item);
      }
    }
  }

  void drop_through(int64_t tick);
  void drop_oldest() { erase(by_age_.begin()); }

  size_t size() const { return by_age_.size(); }
  int64_t latest_tick() const { return by_age_.empty() ? 0 : by_age_.back().record.tick; }

 private:
  /// A span of class c has fewer than 2^c bytes, which bounds how far back a search must start.
  struct Key {
    int size_class;
    int64_t begin;
    uint64_t geometry;

    friend auto operator<=>(const Key&, const Key&) = default;
  };
  struct Item {
    Record record;
    Key key{};
    int64_t end = 0;
  };

  void erase(std::list<Item>::iterator item);

  std::list<Item> by_age_;  // oldest first
  std::map<Key, std::list<Item>::iterator> by_address_;
  uint64_t size_classes_ = 0;  // a bit for each that may be present
};

}  // namespace restride::sim
