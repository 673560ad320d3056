#include "backends/sim/check/access_log.h"

#include <bit>
#include <numeric>

namespace restride::sim {
namespace {

uint64_t geometry_of(const Access& access) {
  uint64_t hash = 2 * itemsize(access.dtype) + (access.writes ? 1 : 0);
  for (const Dims* dims : {&access.layout.shape(), &access.layout.strides()}) {
    for (const int64_t value : *dims) {
      hash = (hash * 0x9E3779B97F4A7C15ULL ^ static_cast<uint64_t>(value)) * 0xBF58476D1CE4E5B9ULL;
      hash ^= hash >> 31;
    }
  }
  return hash;
}

int class_of(int64_t size) { return static_cast<int>(std::bit_width(static_cast<uint64_t>(size))); }

int64_t step_bytes(const Access& access, int dim) {
  return access.layout.shape()[dim] > 1
             ? std::abs(access.layout.strides()[dim]) * itemsize(access.dtype)
             : 0;
}

/// Modulo `period`, all of the box lies within this many bytes from its span's beginning.
int64_t run_bytes(const Access& access, int64_t period) {
  int64_t run = itemsize(access.dtype);
  for (int d = 0; d < access.layout.shape().size(); ++d) {
    const int64_t step = step_bytes(access, d);
    if (step % period != 0) run += (access.layout.shape()[d] - 1) * step;
  }
  return run;
}

/// The one of which the box takes the smallest share, or 0 if it leaves no gaps.
int64_t period_of(const Access& access) {
  int64_t best = 0;
  double least_share = 1;
  const int ndim = access.layout.shape().size();
  for (int d = 0; d < ndim; ++d) {
    const int64_t step = step_bytes(access, d);
    int64_t period = step;
    if (step <= itemsize(access.dtype)) continue;
    for (int outer = 0; outer < ndim; ++outer) {
      if (step_bytes(access, outer) > step) period = std::gcd(period, step_bytes(access, outer));
    }
    const double share =
        static_cast<double>(run_bytes(access, period)) / static_cast<double>(period);
    if (share < least_share) std::tie(best, least_share) = std::pair(period, share);
  }
  return best;
}

}  // namespace

void AccessLog::add(Record record) {
  const Interval span = record.access.span();
  const int size_class = class_of(span.size());
  Key key{.group = {record.access.writes, size_class, span.begin >> size_class},
          .begin = span.begin,
          .geometry = geometry_of(record.access)};
  if (const int64_t period = period_of(record.access); period != 0) {
    key.group.period = period;
    key.group.run_class = class_of(run_bytes(record.access, period));
    key.phase = span.begin % period;
  }
  const auto [entry, added] = by_address_.try_emplace(key);
  if (added) {
    entry->second = by_age_.insert(by_age_.end(), {std::move(record), key, span.end});
    size_classes_[key.group.writes ? 1 : 0] |= uint64_t{1} << size_class;
  } else {
    entry->second->record = std::move(record);
    by_age_.splice(by_age_.end(), by_age_, entry->second);
  }
}

void AccessLog::visit(const Access& box, bool reads_too, Visitor visitor) {
  const Interval span = box.span();
  for (const bool writes : {true, false}) {
    for (uint64_t left = size_classes_[writes ? 1 : 0]; left != 0; left &= left - 1) {
      const int size_class = std::countr_zero(left);
      const Group past{writes, size_class, ((span.end - 1) >> size_class) + 1};
      auto entry = by_address_.lower_bound({{writes, size_class, (span.begin >> size_class) - 1}});
      while (entry != by_address_.end() && entry->first.group < past) {
        entry = entry->first.group.period == 0 ? visit_entry(entry, span, visitor)
                                               : visit_group(entry->first.group, box, visitor);
      }
    }
    if (!reads_too) return;
  }
}

AccessLog::Index::iterator AccessLog::visit_entry(Index::iterator entry, Interval span,
                                                  Visitor visitor) {
  const auto item = (entry++)->second;
  if (item->key.begin < span.end && item->end > span.begin && visitor(item->record)) erase(item);
  return entry;
}

AccessLog::Index::iterator AccessLog::visit_group(Group group, const Access& box, Visitor visitor) {
  const Interval span = box.span();
  const auto visit_phases = [&](int64_t begin, int64_t end) {
    auto entry = by_address_.lower_bound({group, begin});
    while (entry != by_address_.end() && entry->first < Key{group, end}) {
      entry = visit_entry(entry, span, visitor);
    }
  };
  const int64_t reach = std::min(int64_t{1} << group.run_class, group.period);
  const int64_t width = std::min(reach + run_bytes(box, group.period), group.period);
  const int64_t first = (span.begin % group.period - reach + group.period) % group.period;
  visit_phases(first, first + width);
  if (first + width > group.period) visit_phases(0, first + width - group.period);
  return by_address_.lower_bound({group, group.period});
}

void AccessLog::drop_through(int64_t tick) {
  while (!by_age_.empty() && by_age_.front().record.tick <= tick) drop_oldest();
}

void AccessLog::erase(std::list<Item>::iterator item) {
  by_address_.erase(item->key);
  by_age_.erase(item);
  if (by_age_.empty()) size_classes_ = {};
}

}  // namespace restride::sim
