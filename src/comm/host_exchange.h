#pragma once

#include <span>
#include <vector>

#include "comm/exchange_program.h"
#include "comm/peers.h"
#include "comm/store_choice.h"

namespace restride {

/// Runs exchanges in host memory, one at a time. The ranks of a host go in lockstep: each packs its
/// slot, beats, waits for the others' beats, and unpacks from their slots. Slots alternate, and a
/// beat also says that its rank has read the step before, so one wait a step is enough. Cells for
/// other hosts are private buffers, which the transport carries.
class HostExchange {
 public:
  explicit HostExchange(Peers& peers);

  /// False, on all ranks and before anything is written, if the stamps disagree or one refuses.
  bool run(std::string_view op, const ExchangeProgram& program, std::span<std::byte* const> tensors,
           Stamp stamp);

  /// How many phases went by single copy.
  int64_t num_single_copies() const { return num_single_copies_; }

 private:
  class Run;

  Peers& peers_;
  Queue& queue_;
  uint32_t step_ = 0;
  StoreChoice stores_;
  /// By rank, made on first use. Each starts with a stamp.
  std::vector<std::optional<Tensor>> outboxes_;
  std::vector<std::optional<Tensor>> inboxes_;
  int64_t num_single_copies_ = 0;
};

}  // namespace restride
