#include "backends/cpu/x86/register_file.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace restride::cpu::x86 {
namespace {

constexpr int kNever = std::numeric_limits<int>::max();

}  // namespace

RegisterFile::RegisterFile(const Body& body, int count, std::function<void(int, int)> spill)
    : body_(body),
      spill_(std::move(spill)),
      uses_(body.size()),
      registers_(body.size(), -1),
      slots_(body.size(), -1),
      holders_(count, -1) {
  for (int i = 0; i < std::ssize(body); ++i) {
    for (const int arg : body[i].step.args) {
      if (arg >= 0) uses_[arg].push_back(i);
    }
  }
}

int RegisterFile::next_use(int value) const {
  const auto found = std::ranges::upper_bound(uses_[value], now_);
  return found == uses_[value].end() ? kNever : *found;
}

void RegisterFile::begin(int operation) {
  for (int& holder : holders_) {
    if (holder >= 0 && next_use(holder) == kNever) registers_[std::exchange(holder, -1)] = -1;
  }
  for (const int arg : body_[now_].step.args) {
    if (arg >= 0 && slots_[arg] >= 0 && next_use(arg) == kNever)
      free_slots_.push_back(std::exchange(slots_[arg], -1));
  }
  now_ = operation;
}

int RegisterFile::take(int value) {
  const auto holder = std::ranges::max_element(holders_, {}, [&](int own) {
    if (own < 0) return kNever;
    return own == now_ || std::ranges::count(body_[now_].step.args, own) > 0 ? -1 : next_use(own);
  });
  const auto reg = static_cast<int>(holder - holders_.begin());
  if (const int evicted = std::exchange(*holder, value); evicted >= 0) {
    registers_[evicted] = -1;
    if (slots_[evicted] < 0 && !body_[evicted].is_invariant()) {
      if (free_slots_.empty()) free_slots_.push_back(num_slots_++);
      slots_[evicted] = free_slots_.back();
      free_slots_.pop_back();
      spill_(reg, slots_[evicted]);
    }
  }
  return registers_[value] = reg;
}

int RegisterFile::reuse(std::span<const int> operands) {
  for (const int operand : operands) {
    if (operand < 0 || registers_[operand] < 0 || next_use(operand) != kNever) continue;
    holders_[registers_[operand]] = now_;
    return registers_[now_] = registers_[operand];
  }
  return take(now_);
}

}  // namespace restride::cpu::x86
