#include "backends/cpu/worker.h"

#include <cstring>

#include "core/arithmetic.h"

namespace restride::cpu {

Worker::Worker(const Kernels& kernels, int64_t scratch_bytes)
    : kernels_(kernels), pipeline_{.stroke = kernels.stroke} {
  thread_local Memory memory;
  memory_ = &memory;
  if (scratch_bytes == 0) return;
  const int64_t each = round_up(scratch_bytes, kLineBytes) + kLineBytes;
  std::vector<std::byte>& scratch = memory_->scratch;
  if (std::ssize(scratch) < 2 * each + kLineBytes) scratch.resize(2 * each + kLineBytes);
  scratch_[0] =
      scratch.data() + -reinterpret_cast<uintptr_t>(scratch.data()) % kLineBytes + kLineBytes;
  scratch_[1] = scratch_[0] + each;
}

Worker::~Worker() {
  if (!needs_fence_) return;
  pipeline_.fetches = {};
  pipeline_.finish();
  memory_->writer.flush();
  kernels_.fence();
}

void Worker::store_later_nt(std::span<std::byte* const> targets, const Runs& runs,
                            bool keeps_alignment, Slots slots) {
  needs_fence_ = true;
  pipeline_.finish();
  LineWriter& writer = memory_->writer;
  writer.begin_tile();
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
  writer.begin_tile();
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
