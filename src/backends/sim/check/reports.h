#pragma once

// The text of race reports.

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "backends/sim/check/access.h"
#include "backends/sim/check/operation.h"
#include "core/function_ref.h"

namespace restride::sim {

struct StreamName {
  std::string text;
  /// It runs a group's asynchronous calls, and the program can order it only through those.
  bool is_a_groups = false;
};

/// One side of a race.
struct Party {
  const Operation& operation;
  const Access& access;
  /// Null for the host.
  const StreamName* stream = nullptr;
};

/// Puts races into words. One pair of source lines is reported once.
class Reports {
 public:
  /// Told of each new report. Its key is the same in every process that has that race.
  std::function<void(const std::string& key, const std::string& text)> on_report;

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
  /// Unless it has been reported.
  void add(std::string_view kind, const Operation& first, const Operation& second,
           FunctionRef<std::string()> details);

  std::set<std::string> seen_;
  std::vector<std::string> texts_;
};

}  // namespace restride::sim
