#include "backends/sim/reports.h"

#include <fmt/core.h>

#include "core/text.h"

namespace restride::sim {
namespace {

constexpr size_t kMaxReports = 100;
constexpr size_t kMaxInSummary = 10;

std::string describe(const Party& party) {
  const Access& access = party.access;
  return fmt::format("{} {} {} bytes of {} memory, on {}, at {}", quote(party.operation.name),
                     access.writes ? "writes" : "reads",
                     access.layout.numel() * itemsize(access.dtype), to_string(access.device),
                     party.stream.empty() ? "the host" : party.stream,
                     to_string(party.operation.site));
}

}  // namespace

std::string to_string(runtime::CallSite site) {
  if (site.file == nullptr) return "an unknown line";
  return fmt::format("{}:{}", escape(site.file), site.line);
}

void Reports::unordered(const Party& first, const Party& second, bool first_owns_block) {
  const bool is_reuse = first.access.lease_id != second.access.lease_id &&
                        first.access.lease_id != 0 &&
                        (second.access.lease_id != 0 || second.access.device != Device());
  std::string_view kind = !first.access.writes   ? "write after read"
                          : second.access.writes ? "write after write"
                                                 : "read after write";
  if (second.stream.empty()) kind = "host access with work in flight";
  if (is_reuse) kind = "memory reused while in use";
  if (!is_new(kind, first.operation, second.operation)) return;

  std::string fix =
      second.stream.empty()
          ? fmt::format(
                "between the two, make the host wait for {} (Stream.synchronize or "
                "Event.synchronize)",
                first.stream)
          : fmt::format("between the two, make {} wait for {} (wait_stream or wait_event)",
                        second.stream, first.stream);
  if (is_reuse && !first_owns_block) {
    fix += fmt::format("; or, before the first tensor is freed, call its record_stream with {}",
                       first.stream);
  }
  add(fmt::format("{}\n  first:  {}\n  second: {}\n  fix:    {}", kind, describe(first),
                  describe(second), fix));
}

void Reports::changed_in_flight(const Party& upload) {
  constexpr std::string_view kKind = "host access with work in flight";
  if (!is_new(kKind, upload.operation, {})) return;
  add(fmt::format(
      "{}\n  first:  {}\n  second: the host changed those bytes through a pointer or another "
      "library\n  fix:    between the two, make the host wait for {} (Stream.synchronize or "
      "Event.synchronize)",
      kKind, describe(upload), upload.stream));
}

void Reports::wrong_device(const Party& launch, bool is_reachable) {
  constexpr std::string_view kKind = "launch on the wrong device";
  if (!is_new(kKind, launch.operation, {})) return;
  const std::string device = to_string(launch.access.device);
  add(fmt::format(
      "{}\n  launch: {}\n  cause:  {}\n  fix:    make {} the current device, and launch on its "
      "current stream",
      kKind, describe(launch),
      is_reachable ? "none of its tensors is on the stream's device"
                   : "the stream's device has no peer access to " + device,
      device));
}

bool Reports::is_new(std::string_view kind, const Operation& first, const Operation& second) {
  return texts_.size() < kMaxReports &&
         seen_
             .insert(fmt::format("{} {} {} {} {}", kind, first.name, to_string(first.site),
                                 second.name, to_string(second.site)))
             .second;
}

void Reports::add(std::string text) {
  if (on_report) on_report(text);
  texts_.push_back(std::move(text));
}

std::string Reports::summary() const {
  std::string text = fmt::format("{}{} race{}", texts_.size() == kMaxReports ? "at least " : "",
                                 texts_.size(), texts_.size() == 1 ? "" : "s");
  for (size_t i = 0; i < std::min(texts_.size(), kMaxInSummary); ++i) text += "\n\n" + texts_[i];
  if (texts_.size() > kMaxInSummary) text += "\n\nThe simulation's `races` has the others.";
  return text;
}

}  // namespace restride::sim
