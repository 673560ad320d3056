#include "backends/cpu/worker.h"

#include <cstring>
#include <utility>

#include "core/arithmetic.h"

namespace restride::cpu {
namespace {

/// Grows `memory` to have `size_bytes` from the start of a line.
std::byte* whole_lines(std::vector<std::byte>& memory, int64_t size_bytes) {
  if (std::ssize(memory) < size_bytes + kLineBytes) memory.resize(size_bytes + kLineBytes);
  return memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % kLineBytes;
}

/// A transpose may load a line beyond the last.
int64_t readable_bytes(const Packing& packing) { return (packing.lines() + 1) * kLineBytes; }

}  // namespace

Worker::Worker(const Kernels& kernels, int64_t scratch_bytes)
    : kernels_(kernels), pipeline_{.stroke = kernels.stroke} {
  thread_local Memory memory;
  memory_ = &memory;
  if (scratch_bytes == 0) return;
  const int64_t each = round_up(scratch_bytes, kLineBytes) + kLineBytes;
  scratch_[0] = whole_lines(memory_->scratch, 2 * each + kLineBytes) + kLineBytes;
  scratch_[1] = scratch_[0] + each;
}

Worker::~Worker() {
  if (!needs_fence_) return;
  pipeline_.fetches = {};
  pipeline_.finish();
  memory_->writer.flush();
  kernels_.fence();
}

SourceCursor Worker::packed(const Packing& packing, SourceCursor source) {
  current_packed_ ^= 1;
  std::byte* const copy = whole_lines(memory_->packed[current_packed_], readable_bytes(packing));
  if (std::exchange(next_packed_, {}) != Packed{&packing, source.address}) {
    PrefetchPipeline idle;
    kernels_.copy_runs(copy, source.address, packing.runs, idle);
  }
  return {copy, readable_bytes(packing)};
}

void Worker::pack_next(const Packing& packing, SourceCursor source) {
  if (source.readable_bytes < packing.reach_bytes) return;
  next_packed_ = {&packing, source.address};
  add({reinterpret_cast<int64_t>(source.address), packing.offsets.data(), packing.lines(),
       whole_lines(memory_->packed[current_packed_ ^ 1], readable_bytes(packing))});
}

void Worker::store_later_nt(std::span<std::byte* const> targets, const Runs& runs,
                            bool keeps_alignment, Slots slots) {
  needs_fence_ = true;
  pipeline_.finish();
  LineWriter& writer = memory_->writer;
  writer.begin_tile(targets.size() * slots.per_target);
  for (size_t i = 0; i < targets.size(); ++i) {
    if (keeps_alignment && offset_in_line(targets[i]) == 0) {
      writer.queue_whole_lines(targets[i], scratch_[0], runs);
    } else {
      writer.queue(targets[i], scratch_[0], runs, slots.first + i * slots.per_target);
    }
  }
  pipeline_.writes = writer.queued();
  std::swap(scratch_[0], scratch_[1]);
}

void Worker::store_later_nt(std::span<const Run> runs) {
  needs_fence_ = true;
  pipeline_.finish();
  LineWriter& writer = memory_->writer;
  writer.begin_tile(runs.size());
  for (size_t slot = 0; slot < runs.size(); ++slot) {
    const auto [target, from, bytes] = runs[slot];
    if (bytes < 2 * kLineBytes) {
      std::memcpy(target, from, bytes);
      continue;
    }
    memory_->run.bytes = bytes;
    writer.queue(target, from, memory_->run, slot);
  }
  pipeline_.writes = writer.queued();
  std::swap(scratch_[0], scratch_[1]);
}

}  // namespace restride::cpu
