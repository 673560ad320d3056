#include "backends/cpu/tiles/line_writer.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace restride::cpu {

void LineWriter::store_end(std::byte* end, const std::byte* carry) {
  const int64_t held = offset_in_line(end);
  std::memcpy(end - held, carry, held);
}

void LineWriter::begin_tile(size_t num_slots) {
  num_runs_ = queued_lines_ = 0;
  slots_in_use_ = std::max(slots_in_use_, num_slots);
  if (ends_.size() < slots_in_use_) {
    carries_.resize(slots_in_use_);
    ends_.resize(slots_in_use_);
  }
}

LineRun* LineWriter::add_runs(size_t count) {
  num_runs_ += count;
  if (runs_.size() < num_runs_) runs_.resize(num_runs_);
  return &runs_[num_runs_ - count];
}

void LineWriter::queue_whole_lines(std::byte* target, const std::byte* scratch, const Runs& runs) {
  const size_t count = runs.origins.size() * runs.count;
  const int64_t lines = runs.bytes / kLineBytes;
  const int64_t per_origin = runs.count;
  const Offsets step = runs.step;
  LineRun* queued = add_runs(count);
  for (const Offsets origin : runs.origins) {
    for (int64_t i = 0; i < per_origin; ++i) {
      *queued++ = {target + origin.dst + i * step.dst, scratch + origin.src + i * step.src, lines};
    }
  }
  queued_lines_ += static_cast<int64_t>(count) * lines;
}

void LineWriter::queue(std::byte* target, const std::byte* scratch, const Runs& runs,
                       size_t first_slot) {
  const size_t count = runs.origins.size() * runs.count;
  // Locals, because a store of bytes could change anything that the compiler sees by reference.
  const int64_t bytes = runs.bytes;
  const int64_t per_origin = runs.count;
  const Offsets step = runs.step;
  LineRun* queued = add_runs(count);
  std::byte** const ends = ends_.data();
  Line* const carries = carries_.data();
  int64_t lines = 0;
  size_t next_slot = first_slot;
  size_t slot = first_slot;
  const std::byte* previous_end = nullptr;
  for (const Offsets origin : runs.origins) {
    for (int64_t i = 0; i < per_origin; ++i) {
      std::byte* const to = target + origin.dst + i * step.dst;
      const std::byte* const from = scratch + origin.src + i * step.src;
      if (to != previous_end) slot = next_slot++;
      std::byte* const end = to + bytes;
      previous_end = end;

      std::byte* const carry = carries[slot].bytes.data();
      std::byte* const held = std::exchange(ends[slot], end);
      int64_t shift = -offset_in_line(to);
      if (held != to) {
        if (held != nullptr) store_end(held, carry);
        shift &= kLineBytes - 1;
        if (shift > 0) __builtin_prefetch(to);
      }
      const int64_t whole_lines = (bytes - shift) / kLineBytes;
      *queued++ = {to + shift, from + shift, whole_lines, carry, -shift};
      lines += whole_lines;
    }
  }
  queued_lines_ += lines;
}

void LineWriter::flush() {
  for (size_t slot = 0; slot < slots_in_use_; ++slot) {
    if (ends_[slot] != nullptr)
      store_end(std::exchange(ends_[slot], nullptr), carries_[slot].bytes.data());
  }
  slots_in_use_ = 0;
}

}  // namespace restride::cpu
