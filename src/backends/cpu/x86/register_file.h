#pragma once

// Gives vector registers to the values of a Body, as its operations are written in turn.

#include <functional>

#include "backends/cpu/x86/body.h"

namespace restride::cpu::x86 {

/// When it runs out, it spills the value that is needed last.
class RegisterFile {
 public:
  /// It has registers 0 to `count - 1`. `spill` is to write a store to that slot.
  RegisterFile(const Body& body, int count, std::function<void(int reg, int slot)> spill);

  /// Frees what no later operation needs.
  void begin(int operation);
  /// -1 if the value has none.
  int register_of(int value) const { return registers_[value]; }
  int slot_of(int value) const { return slots_[value]; }
  /// One that no operand of this operation has.
  int take(int value);
  /// For the operation's result: the register of an operand that is not needed again, if any.
  int reuse(std::span<const int> operands);

  int num_slots() const { return num_slots_; }

 private:
  /// After this operation.
  int next_use(int value) const;

  const Body& body_;
  std::function<void(int, int)> spill_;
  std::vector<std::vector<int>> uses_;
  std::vector<int> registers_;
  std::vector<int> slots_;
  std::vector<int> holders_;  // by register
  std::vector<int> free_slots_;
  int num_slots_ = 0;
  int now_ = 0;
};

}  // namespace restride::cpu::x86
