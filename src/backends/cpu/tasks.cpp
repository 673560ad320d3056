#include "backends/cpu/tasks.h"

#include <algorithm>
#include <concepts>
#include <cstring>

#include "backends/cpu/solo.h"
#include "core/check.h"
#include "runtime/device/thread_pool.h"
#include "tasks/messages.h"
#include "tasks/task.h"

namespace restride::cpu {
namespace {

/// A run's two ends go through the cache, and in a shorter one they would be most of it.
constexpr int64_t kLeastNonTemporalBytes = 512;

/// The bytes of a run that come before its whole lines, and how many of those it has.
std::pair<int64_t, int64_t> lines_of(const uint8_t* to, int64_t bytes) {
  const auto head = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kLineBytes);
  return {head, (bytes - head) / kLineBytes};
}

void repeat_pattern(uint8_t* to, const tasks::Words<16>& pattern, int64_t bytes) {
  const tasks::Words<16> own = pattern;
  for (; bytes >= 16; bytes -= 16, to += 16) std::memcpy(to, &own, 16);
  std::memcpy(to, &own, bytes);
}

template <class Work>
void run_item(const Solo& team, const Work& work, int64_t item) {
  work.run(team, item);
}

template <class Work>
concept Lookup =
    std::derived_from<Work, tasks::LookupArguments> && !std::same_as<Work, tasks::LookupRaw>;

template <Lookup Work>
void run_item(const Solo& team, const Work& work, int64_t item) {
  team.kernels->lookup != nullptr ? team.kernels->lookup(team, work, item) : work.run(team, item);
}

void run_item(const Solo& team, const tasks::Quantize& work, int64_t item) {
  team.kernels->quantize != nullptr ? team.kernels->quantize(team, work, item)
                                    : work.run(team, item);
}

void run_item(const Solo& team, const tasks::Dequantize& work, int64_t item) {
  team.kernels->dequantize != nullptr ? team.kernels->dequantize(team, work, item)
                                      : work.run(team, item);
}

void run_item(const Solo& team, const tasks::SumChunks& work, int64_t item) {
  if (!work.terms.are_plain()) return work.run(team, item);
  const tasks::Range chunk = work.chunk_of(item);
  work.sums[item] = team.kernels->sum(work.terms.values.address(chunk.begin), chunk.size(),
                                      work.terms.values.is_wide);
}

void run_item(const Solo& team, const tasks::ScanChunks& work, int64_t item) {
  if (!work.terms.are_plain()) return work.run(team, item);
  const auto start = work.begin(team, item);
  team.kernels->scan(work.out.address(start.out), work.terms.values.address(start.in),
                     work.row[item % work.row.count].size(), start.carry, work.out.is_wide,
                     work.kind != tasks::ScanKind::kExclusive);
}

}  // namespace

void OneLane::copy(uint8_t* to, const uint8_t* from, int64_t bytes) const {
  if (is_non_temporal && bytes >= kLeastNonTemporalBytes) {
    const auto [head, lines] = lines_of(to, bytes);
    std::memcpy(to, from, head);
    kernels->store_whole_lines_nt(reinterpret_cast<std::byte*>(to + head),
                                  reinterpret_cast<const std::byte*>(from + head), kLineBytes,
                                  lines);
    const int64_t done = head + lines * kLineBytes;
    std::memcpy(to + done, from + done, bytes - done);
  } else {
    std::memcpy(to, from, bytes);
  }
}

void OneLane::fill(uint8_t* to, const tasks::Words<16>& pattern, int64_t bytes) const {
  if (is_non_temporal && bytes >= kLeastNonTemporalBytes) {
    const auto [head, lines] = lines_of(to, bytes);
    repeat_pattern(to, pattern, head);
    const std::array line = {pattern, pattern, pattern, pattern};
    kernels->store_whole_lines_nt(reinterpret_cast<std::byte*>(to + head),
                                  reinterpret_cast<const std::byte*>(line.data()), 0, lines);
    const int64_t done = head + lines * kLineBytes;
    repeat_pattern(to + done, pattern, bytes - done);
  } else {
    repeat_pattern(to, pattern, bytes);
  }
}

void run_task(const tasks::Task& task, const Options& options) {
  tasks::Findings own;
  const Solo team{{{options.kernels, task.bytes >= 2 * options.non_temporal_bytes},
                   task.findings != nullptr ? task.findings : &own,
                   task.op}};
  const int64_t grain =
      ceil_div(task.items, std::max<int64_t>(task.bytes / options.grain_bytes, 1));
  runtime::parallel_for(task.items, grain, [&](runtime::RangeSource& ranges) {
    std::visit(
        [&](const auto& work) {
          for (Interval items; !(items = ranges.next()).empty();) {
            for (int64_t item = items.begin; item < items.end; ++item) run_item(team, work, item);
          }
        },
        task.work);
    if (team.is_non_temporal) options.kernels->fence();
  });
  if (own.warning.count > 0) tasks::log_warning(own.warning);
  if (own.error.count > 0) fail("{}: {}", task.op, tasks::describe(own.error));
}

}  // namespace restride::cpu
