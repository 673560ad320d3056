#pragma once

// The text of race reports.

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "backends/sim/access.h"
#include "backends/sim/operation.h"

namespace restride::sim {

/// One side of a race.
struct Party {
  const Operation& operation;
  const Access& access;
  /// Empty for the host.
  std::string_view stream;
};

/// Puts races into words. One pair of source lines is reported once.
class Reports {
 public:
  /// Told of each new report.
  std::function<void(const std::string&)> on_report;

  /// `first` was issued first, by a stream, and `second` does not wait for it.
  void unordered(const Party& first, const Party& second, bool first_owns_block);
  /// The host has changed what `upload` reads, by means that restride does not see.
  void changed_in_flight(const Party& upload);
  /// `is_reachable` says whether the stream's device has peer access to the box.
  void wrong_device(const Party& launch, bool is_reachable);

  const std::vector<std::string>& all() const { return texts_; }
  /// The message of a RaceError.
  std::string summary() const;

 private:
  bool is_new(std::string_view kind, const Operation& first, const Operation& second);
  void add(std::string text);

  std::set<std::string> seen_;
  std::vector<std::string> texts_;
};

}  // namespace restride::sim
