#include "backends/sim/check/reports.h"

#include <fmt/core.h>

#include "core/text.h"

namespace restride::sim {
namespace {

constexpr size_t kMaxReports = 100;
constexpr size_t kMaxInSummary = 10;

constexpr std::string_view kHostAccess = "host access with work in flight";

std::string describe(const Party& party) {
  const Access& access = party.access;
  return fmt::format("{} {} {} bytes of {} memory, on {}, at {}", quote(party.operation.name),
                     access.writes ? "writes" : "reads",
                     access.layout.numel() * itemsize(access.dtype), to_string(access.device),
                     party.stream != nullptr ? party.stream->text : "the host",
                     to_string(party.operation.site));
}

std::string missing_wait(const Party& first, const StreamName* second) {
  if (first.stream->is_a_groups) {
    return fmt::format("between the two, call wait() on the Work of {}{}",
                       quote(first.operation.name),
                       second == nullptr     ? ", and synchronize"
                       : second->is_a_groups ? ""
                                             : fmt::format(", while {} is current", second->text));
  }
  if (second == nullptr) {
    return fmt::format(
        "between the two, make the host wait for {} (Stream.synchronize or Event.synchronize)",
        first.stream->text);
  }
  return fmt::format(
      "between the two, make {} wait for {} (wait_stream or wait_event)",
      second->is_a_groups ? "the stream that is current at the second" : second->text,
      first.stream->text);
}

}  // namespace

void Reports::unordered(const Party& first, const Party& second, bool first_owns_block) {
  const bool is_reuse = first.access.lease_id != second.access.lease_id &&
                        first.access.lease_id != 0 &&
                        (second.access.lease_id != 0 || second.access.device != Device());
  std::string_view kind = !first.access.writes   ? "write after read"
                          : second.access.writes ? "write after write"
                                                 : "read after write";
  if (second.stream == nullptr) kind = kHostAccess;
  if (is_reuse) kind = "memory reused while in use";
  add(kind, first.operation, second.operation, [&] {
    std::string fix = missing_wait(first, second.stream);
    if (is_reuse && !first_owns_block && !first.stream->is_a_groups) {
      fix += fmt::format("; or, before the first tensor is freed, call its record_stream with {}",
                         first.stream->text);
    }
    return fmt::format("  first:  {}\n  second: {}\n  fix:    {}", describe(first),
                       describe(second), fix);
  });
}

void Reports::changed_in_flight(const Party& upload) {
  add(kHostAccess, upload.operation, {}, [&] {
    return fmt::format(
        "  first:  {}\n  second: the host changed those bytes through a pointer or another "
        "library\n  fix:    {}",
        describe(upload), missing_wait(upload, nullptr));
  });
}

void Reports::wrong_device(const Party& launch, bool is_reachable) {
  add("launch on the wrong device", launch.operation, {}, [&] {
    const std::string device = to_string(launch.access.device);
    return fmt::format(
        "  launch: {}\n  cause:  {}\n  fix:    make {} the current device, and launch on its "
        "current stream",
        describe(launch),
        is_reachable ? "none of its tensors is on the stream's device"
                     : "the stream's device has no peer access to " + device,
        device);
  });
}

void Reports::add(std::string_view kind, const Operation& first, const Operation& second,
                  FunctionRef<std::string()> details) {
  if (texts_.size() == kMaxReports) return;
  // A collective that reads and writes one tensor would otherwise come twice, with the same fix.
  const std::string_view fix_of = kind.find(" after ") == std::string_view::npos ? kind : "";
  const auto [key, is_new] =
      seen_.insert(fmt::format("{} {} {} {} {}", fix_of, first.name, to_string(first.site),
                               second.name, to_string(second.site)));
  if (!is_new) return;
  texts_.push_back(fmt::format("{}\n{}", kind, details()));
  if (on_report) on_report(*key, texts_.back());
}

std::string Reports::summary() const {
  std::string text = fmt::format("{}{} race{}", texts_.size() == kMaxReports ? "at least " : "",
                                 texts_.size(), texts_.size() == 1 ? "" : "s");
  for (size_t i = 0; i < std::min(texts_.size(), kMaxInSummary); ++i) text += "\n\n" + texts_[i];
  if (texts_.size() > kMaxInSummary) text += "\n\nThe simulation's `races` has the others.";
  return text;
}

}  // namespace restride::sim
