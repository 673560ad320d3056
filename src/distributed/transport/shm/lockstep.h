#pragma once

// The shared-memory transport's own runner of schedules, which is why a small call takes 2 us.

#include <map>
#include <span>
#include <vector>

#include "distributed/transport/mailbox.h"
#include "distributed/transport/shm/shared_heap.h"
#include "distributed/transport/shm/store_choice.h"
#include "runtime/exec/compiled_plan.h"

namespace restride::runtime {
class Queue;
}  // namespace restride::runtime

namespace restride::distributed {

/// Runs schedules in host memory, one at a time. In each round every rank of a host packs its slot,
/// raises its sequence flag, waits for the others' flags, and unpacks from their slots. Slots
/// alternate, and a flag also says that its rank has read the round before, so one wait a round is
/// enough. Large cells for other hosts go straight to their receivers, and the rest by the Relay.
class Lockstep {
 public:
  Lockstep(Peers& peers, Mailbox& mailbox);

  /// `buffers` are the rank's tensors and the scratch. False, on all ranks and before any tensor is
  /// written, if the digests disagree or one refuses.
  bool run(std::string_view op, const runtime::CompiledSchedule& schedule,
           std::span<std::byte* const> buffers, const std::shared_ptr<runtime::Storage>& scratch,
           Digest digest);
  /// The same with no data.
  bool agree(std::string_view op, Digest digest);

  SharedHeap& heap() { return heap_; }

  /// How many phases went by single copy, and how many were read out of the heap.
  int64_t num_single_copies() const { return num_single_copies_; }
  int64_t num_heap_reads() const { return num_heap_reads_; }

 private:
  class Run;
  /// A buffer, and the plan that stores it past the cache.
  struct Bounce {
    std::shared_ptr<runtime::Storage> memory;
    std::shared_ptr<const runtime::CompiledPlan> store;
  };

  const Bounce& bounce();

  Peers& peers_;
  Mailbox& mailbox_;
  runtime::Queue& queue_;
  uint32_t round_ = 0;
  StoreChoice stores_;
  /// For ranks on other hosts, made on first use. Each is a header and a cell.
  std::vector<std::optional<Tensor>> outboxes_;
  std::vector<std::optional<Tensor>> inboxes_;
  /// Where each of those ranks' cells is in this round, or each rank's message in its heap.
  std::vector<std::byte*> remote_cells_;
  std::map<std::vector<int>, std::unique_ptr<Transport::Summer>> summers_;
  Bounce bounce_;
  SharedHeap heap_;
  int64_t num_single_copies_ = 0;
  int64_t num_heap_reads_ = 0;
};

}  // namespace restride::distributed
