#pragma once

// Finds races by happens-before, as work is issued, so its verdict does not depend on when the work
// runs. Each stream has a vector clock. All host threads share one, because their own locks and
// queues cannot be seen from here. What the host has waited for comes before everything that is
// still to be issued, so it is forgotten.

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backends/sim/check/access_log.h"
#include "backends/sim/check/reports.h"
#include "backends/sim/check/upload_watch.h"

namespace restride::sim {

/// For each stream, how many of its operations come before. Missing entries are 0.
using Clock = std::vector<int64_t>;

class Checker {
 public:
  /// With more boxes than this that the host has not waited for, the oldest are forgotten.
  static constexpr size_t kMaxRecords = 32768;

  /// Streams are numbered in this order.
  void add_stream(StreamName name);

  void launch(int stream, const std::shared_ptr<const Operation>& operation,
              std::vector<Access> accesses);
  void host_access(const Operation& operation, std::span<const Access> accesses);

  /// Whether a launch would be reported.
  bool would_race(int stream, const Access& access);

  const Clock& clock_of(int stream) const { return streams_[stream].clock; }
  void wait(int stream, const Clock& event);
  void host_wait(const Clock& event, UploadWatch::Storages& borrowed);
  bool host_knows(const Clock& event) const;

  /// Drops the accesses within `block` that come before `event`, or all if it is null.
  void forget(const Access& block, const Clock* event);

  const StreamName& name_of(int stream) const { return streams_[stream].name; }
  Reports& reports() { return reports_; }
  size_t num_records() const { return num_records_; }

 private:
  struct StreamHistory {
    StreamName name;
    Clock clock{};
    AccessLog log{};
  };

  /// Visits the records that race with `access`, by someone who has waited for `known`.
  void visit_conflicts(const Clock& known, const Access& access,
                       FunctionRef<void(int stream, const Record&)> visitor);
  void report_conflicts(const Clock& known, const Party& second);
  void watch_pinned(int stream, const Record& record);
  void count_records();

  std::deque<StreamHistory> streams_;
  Clock host_;
  size_t num_records_ = 0;
  UploadWatch uploads_;
  Reports reports_;
};

}  // namespace restride::sim
