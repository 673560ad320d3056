#include "backends/sim/check/check_log.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <map>
#include <set>

#include "core/text.h"
#include "restride/core/error.h"

namespace restride::sim {
namespace {

// A log is a Tally and then, for each finding, its letter, its key and its text, each ended by a 0.
constexpr std::string_view kSuffix = ".log";

/// Held while the simulation lasts. The kernel drops it however the process ends.
struct flock whole_file() {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  return lock;
}

bool is_locked(const std::filesystem::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  struct flock lock = whole_file();
  const bool is_held = fcntl(file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
  close(file);
  return is_held;
}

std::string counted(int64_t count, std::string_view noun, std::string_view plural = "s") {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : plural);
}

struct Merged {
  CheckLog::Finding finding;
  std::string text;
  std::set<int64_t> ranks{};
};

}  // namespace

CheckLog::CheckLog(const std::filesystem::path& folder) {
  std::string path = (folder / fmt::format("XXXXXX{}", kSuffix)).string();
  file_ = mkostemps(path.data(), kSuffix.size(), O_CLOEXEC | O_APPEND);
  const Tally start{.pid = getpid()};
  struct flock lock = whole_file();
  void* mapped = MAP_FAILED;
  if (file_ >= 0 && fcntl(file_, F_SETLK, &lock) == 0 &&
      write(file_, &start, sizeof(start)) == sizeof(start)) {
    mapped = mmap(nullptr, sizeof(Tally), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
  }
  if (mapped == MAP_FAILED) {
    const int code = errno;
    close(file_);
    throw OSError(code, fmt::format("check: cannot write a log in {}: {}", quote(folder.string()),
                                    std::strerror(code)));
  }
  tally_ = static_cast<Tally*>(mapped);
}

CheckLog::~CheckLog() {
  munmap(tally_, sizeof(Tally));
  close(file_);
}

void CheckLog::add(Finding finding, const std::string& key, const std::string& text) {
  const std::string entry = static_cast<char>(finding) + key + '\0' + text + '\0';
  // The tally needs no room on the disk, so a finding that is lost still fails the run.
  if (write(file_, entry.data(), entry.size()) != std::ssize(entry)) ++tally_->lost_findings;
}

Verdict read_verdict(const std::filesystem::path& folder) {
  std::multimap<std::pair<int64_t, int64_t>, std::pair<CheckLog::Tally, std::filesystem::path>>
      logs;
  for (const std::filesystem::path& path : std::filesystem::directory_iterator(folder)) {
    CheckLog::Tally tally{};
    if (path.extension() == kSuffix &&
        std::ifstream(path).read(reinterpret_cast<char*>(&tally), sizeof(tally))) {
      logs.insert({{tally.rank, tally.pid}, {tally, path}});
    }
  }
  Verdict verdict;
  int64_t streams = 0;
  std::set<int64_t> processes;
  std::vector<Merged> findings;
  std::map<std::string, size_t> by_key;
  for (const auto& [order, log] : logs) {
    const auto& [tally, path] = log;
    verdict.operations += tally.operations;
    streams += tally.streams;
    if (tally.operations > 0) processes.insert(tally.pid);
    if (tally.operations > 0 && is_locked(path)) ++verdict.running;
    std::ifstream file(path);
    file.seekg(sizeof(tally));
    for (std::string key, text; std::getline(file, key, '\0') && std::getline(file, text, '\0');) {
      const auto [entry, is_new] = by_key.try_emplace(key, findings.size());
      if (is_new) findings.push_back({static_cast<CheckLog::Finding>(key[0]), text});
      if (tally.group_size > 1) findings[entry->second].ranks.insert(tally.rank);
    }
    if (tally.lost_findings > 0) {
      findings.push_back({CheckLog::Finding::kRace, "a report was lost: the disk is full"});
    }
  }
  int64_t races = 0;
  for (const auto& [finding, text, ranks] : findings) {
    const bool is_race = finding == CheckLog::Finding::kRace;
    races += is_race ? 1 : 0;
    verdict.reports.push_back(is_race && !ranks.empty()
                                  ? fmt::format("rank{} {}: {}", ranks.size() == 1 ? "" : "s",
                                                fmt::join(ranks, ", "), text)
                                  : text);
  }
  if (verdict.operations == 0 && findings.empty()) {
    verdict.summary = "nothing was checked: no operation ran on a simulated device";
    return verdict;
  }
  const int64_t conflicts = std::ssize(findings) - races;
  verdict.summary = fmt::format(
      "{}{} found in {} on {} of {}",
      conflicts > 0 ? counted(conflicts, "conflict") + " between ranks and " : "",
      races > 0 ? counted(races, "race") : "no race", counted(verdict.operations, "operation"),
      counted(streams, "stream"), counted(std::ssize(processes), "process", "es"));
  return verdict;
}

}  // namespace restride::sim
