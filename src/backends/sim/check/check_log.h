#pragma once

// How the processes under `restride check` tell it what they have checked and found.

#include <filesystem>
#include <string>
#include <vector>

namespace restride::sim {

/// One simulation's file in the run's folder. Launchers kill their workers, so everything is in the
/// file as soon as it is known. Not thread-safe.
class CheckLog {
 public:
  struct Tally {
    int64_t pid = 0;
    int64_t operations = 0;
    /// Those that have had an operation.
    int64_t streams = 0;
    /// In the largest group that it has joined, which has `group_size` ranks.
    int64_t rank = 0;
    int64_t group_size = 0;
    int64_t lost_findings = 0;
  };
  enum class Finding : char { kRace = 'r', kConflict = 'c' };

  /// Throws OSError.
  explicit CheckLog(const std::filesystem::path& folder);
  ~CheckLog();
  CheckLog(const CheckLog&) = delete;
  CheckLog& operator=(const CheckLog&) = delete;

  Tally& tally() { return *tally_; }
  /// Processes that give one key have found the same thing.
  void add(Finding finding, const std::string& key, const std::string& text);

 private:
  int file_;
  Tally* tally_;
};

/// What all of a run's logs say.
struct Verdict {
  /// Each once, under the ranks that found it.
  std::vector<std::string> reports;
  /// "no race found in 90 operations on 4 streams of 2 processes".
  std::string summary;
  int64_t operations = 0;
  /// Processes that have checked something, and may check more.
  int64_t running = 0;
};

Verdict read_verdict(const std::filesystem::path& folder);

}  // namespace restride::sim
