#include "backends/sim/trace.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>

#include "core/text.h"
#include "restride/core/error.h"

namespace restride::sim {
namespace {

namespace fs = std::filesystem;

std::string to_json(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

[[noreturn]] void cannot_write(const fs::path& path, int code) {
  throw OSError(code, fmt::format("simulate: cannot write the trace {}: {}", quote(path.string()),
                                  std::strerror(code)));
}

}  // namespace

Trace::Trace(const fs::path& path)
    : path_(fs::absolute(path)),
      temporary_(fmt::format("{}.{}.partial", path_.string(), getpid())) {
  std::error_code unknown;
  if (const fs::file_status status = fs::status(path_, unknown);
      fs::exists(status) && !fs::is_regular_file(status)) {
    cannot_write(path, fs::is_directory(status) ? EISDIR : EINVAL);
  }
  file_.open(temporary_);
  if (!file_) cannot_write(path, errno);
  file_
      << R"({"displayTimeUnit":"ns","traceEvents":[)"
      << '\n'
      // All processes of a host share this clock, by which `restride check` aligns their traces.
      << fmt::format(
             R"({{"ph":"i","s":"g","pid":0,"tid":0,"ts":0,"name":"start","args":{{"clock":{:.3f}}}}})",
             -microseconds(Time()));
}

Trace::~Trace() {
  std::error_code ignored;
  fs::remove(temporary_, ignored);
}

double Trace::microseconds(Time time) const {
  return std::chrono::duration<double, std::micro>(time - start_).count();
}

// Perfetto gives number 0 a meaning of its own, so processes and threads count from 1.

void Trace::add_timeline(const Timeline& timeline, int device) {
  devices_.push_back(device + 1);
  file_ << fmt::format(
      ",\n"
      R"({{"ph":"M","pid":{0},"name":"process_name","args":{{"name":"sim:{1}"}}}},)"
      "\n"
      R"({{"ph":"M","pid":{0},"tid":{2},"name":"thread_name","args":{{"name":{3}}}}})",
      device + 1, device, timeline.number + 1, to_json(timeline.name));
}

void Trace::add_task(const Timeline& timeline, const Command& command, Time began) {
  if (command.awaited.timeline == nullptr && !command.operation) return;
  file_ << ",\n"
        << fmt::format(R"({{"pid":{},"tid":{},"ts":{:.3f},)", devices_[timeline.number],
                       timeline.number + 1, microseconds(began));
  if (command.operation) {
    file_ << fmt::format(R"("ph":"X","dur":{:.3f},"name":{},"args":{{"source":{}}}}})",
                         microseconds(std::chrono::steady_clock::now()) - microseconds(began),
                         to_json(command.operation->name),
                         to_json(to_string(command.operation->site)));
  } else {
    file_ << fmt::format(R"("ph":"i","s":"t","name":{}}})",
                         to_json("waited for " + command.awaited.timeline->name));
  }
}

void Trace::add_race(const std::string& report) {
  file_
      << ",\n"
      << fmt::format(
             R"({{"ph":"i","s":"g","pid":0,"tid":0,"ts":{:.3f},"name":"race","args":{{"report":{}}}}})",
             microseconds(std::chrono::steady_clock::now()), to_json(report));
}

void Trace::finish() {
  file_ << "\n]}\n";
  errno = 0;
  file_.close();
  if (!file_) cannot_write(path_, errno != 0 ? errno : EIO);
  if (std::rename(temporary_.c_str(), path_.c_str()) != 0) cannot_write(path_, errno);
}

}  // namespace restride::sim
