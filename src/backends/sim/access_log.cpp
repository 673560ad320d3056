#include "backends/sim/access_log.h"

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

}  // namespace

void AccessLog::add(Record record) {
  const Interval span = record.access.span();
  const Key key{static_cast<int>(std::bit_width(static_cast<uint64_t>(span.size()))), span.begin,
                geometry_of(record.access)};
  const auto [entry, added] = by_address_.try_emplace(key);
  if (added) {
    entry->second = by_age_.insert(by_age_.end(), {std::move(record), key, span.end});
    size_classes_ |= uint64_t{1} << key.size_class;
  } else {
    entry->second->record = std::move(record);
    by_age_.splice(by_age_.end(), by_age_, entry->second);
  }
}

void AccessLog::drop_through(int64_t tick) {
  while (!by_age_.empty() && by_age_.front().record.tick <= tick) drop_oldest();
}

void AccessLog::erase(std::list<Item>::iterator item) {
  by_address_.erase(item->key);
  by_age_.erase(item);
  if (by_age_.empty()) size_classes_ = 0;
}

}  // namespace restride::sim
