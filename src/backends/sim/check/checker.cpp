#include "backends/sim/check/checker.h"

#include <algorithm>

namespace restride::sim {
namespace {

int64_t tick_of(const Clock& clock, size_t stream) {
  return stream < clock.size() ? clock[stream] : 0;
}

void merge(Clock& into, const Clock& other) {
  if (into.size() < other.size()) into.resize(other.size());
  for (size_t i = 0; i < other.size(); ++i) into[i] = std::max(into[i], other[i]);
}

}  // namespace

void Checker::add_stream(StreamName name) {
  streams_.push_back({std::move(name), Clock(streams_.size() + 1)});
}

void Checker::launch(int stream, const std::shared_ptr<const Operation>& operation,
                     std::vector<Access> accesses) {
  StreamHistory& own = streams_[stream];
  const int64_t tick = ++own.clock[stream];
  num_records_ -= own.log.size();
  for (Access& access : accesses) {
    report_conflicts(own.clock, {*operation, access, &own.name});
    Record record{std::move(access), tick, operation};
    if (record.access.is_users_pinned) watch_pinned(stream, record);
    own.log.add(std::move(record));
  }
  num_records_ += own.log.size();
  if (num_records_ <= kMaxRecords) return;
  // A batch at a time from the longest logs, so that a busy stream does not push out a quiet one's.
  while (num_records_ > kMaxRecords - kMaxRecords / 64) {
    AccessLog& log = std::ranges::max_element(streams_, {}, [](const StreamHistory& history) {
                       return history.log.size();
                     })->log;
    for (size_t n = std::min<size_t>(log.size(), 64); n > 0; --n, --num_records_) log.drop_oldest();
  }
}

void Checker::host_access(const Operation& operation, std::span<const Access> accesses) {
  for (const Access& access : accesses) {
    report_conflicts(host_, {operation, access});
    if (access.writes) uploads_.cancel_under(access);
  }
}

bool Checker::would_race(int stream, const Access& access) {
  bool is_found = false;
  visit_conflicts(streams_[stream].clock, access, [&](int, const Record&) { is_found = true; });
  return is_found;
}

void Checker::visit_conflicts(const Clock& known, const Access& access,
                              FunctionRef<void(int, const Record&)> visitor) {
  int stream = 0;
  for (StreamHistory& other : streams_) {
    const int64_t ordered_through = tick_of(known, stream);
    if (other.log.latest_tick() > ordered_through) {
      other.log.visit(access, /*reads_too=*/access.writes, [&](const Record& record) {
        if (record.tick > ordered_through && !record.access.is_stale() &&
            overlaps(record.access, access)) {
          visitor(stream, record);
        }
        return false;
      });
    }
    ++stream;
  }
}

void Checker::report_conflicts(const Clock& known, const Party& second) {
  visit_conflicts(known, second.access, [&](int stream, const Record& first) {
    reports_.unordered({*first.operation, first.access, &streams_[stream].name}, second,
                       first.access.lease_stream == stream);
  });
}

void Checker::watch_pinned(int stream, const Record& record) {
  if (record.access.writes) {
    uploads_.cancel_under(record.access);
    return;
  }
  bool is_being_written = false;
  for (StreamHistory& other : streams_) {
    other.log.visit(record.access, /*reads_too=*/false, [&](const Record& earlier) {
      is_being_written |= !earlier.access.is_stale() && overlaps(earlier.access, record.access);
      return false;
    });
  }
  if (!is_being_written) uploads_.begin(stream, record);
}

void Checker::wait(int stream, const Clock& event) { merge(streams_[stream].clock, event); }

void Checker::host_wait(const Clock& event, UploadWatch::Storages& borrowed) {
  merge(host_, event);
  for (size_t stream = 0; stream < event.size(); ++stream) {
    streams_[stream].log.drop_through(event[stream]);
  }
  count_records();
  uploads_.end([&](int stream, const Record& read) { return read.tick <= tick_of(host_, stream); },
               [&](int stream, const Record& read) {
                 reports_.changed_in_flight({*read.operation, read.access, &streams_[stream].name});
               },
               borrowed);
}

bool Checker::host_knows(const Clock& event) const {
  for (size_t stream = 0; stream < event.size(); ++stream) {
    if (event[stream] > tick_of(host_, stream)) return false;
  }
  return true;
}

void Checker::forget(const Access& block, const Clock* event) {
  for (size_t stream = 0; stream < streams_.size(); ++stream) {
    streams_[stream].log.visit(block, /*reads_too=*/true, [&](const Record& record) {
      return event == nullptr || record.tick <= tick_of(*event, stream);
    });
  }
  count_records();
}

void Checker::count_records() {
  num_records_ = 0;
  for (const StreamHistory& history : streams_) num_records_ += history.log.size();
}

}  // namespace restride::sim
