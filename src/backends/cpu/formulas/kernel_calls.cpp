#include "backends/cpu/formulas/kernel_calls.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>

#include "backends/cpu/formulas/chain_plan.h"
#include "backends/cpu/formulas/evaluator.h"
#include "backends/cpu/tiles/gather.h"
#include "core/small_buffer.h"

namespace restride::cpu {
namespace {

using Array = KernelCalls::Array;
using Call = KernelCalls::Call;
using Kind = plan::Instruction::Kind;

/// Gives every value a register of its own; `reuse_registers` then packs them.
class CallPlanner {
 public:
  CallPlanner(const plan::Formula& formula, const Kernels& kernels, CallOptions options)
      : formula_(formula),
        kernels_(kernels),
        options_(std::move(options)),
        users_(formula.size()),
        is_one_per_row_(formula.size()),
        recipes_(formula.size()),
        arrays_(formula.size()),
        spread_(formula.size()) {
    if (options_.results.empty()) options_.results = {static_cast<int>(formula.size()) - 1};
    for (const int result : options_.results) ++users_[result];
    for (size_t i = 0; i < formula.size(); ++i) {
      for (const int operand : formula[i].operands()) ++users_[operand];
      is_one_per_row_[i] = loads_one_per_row(formula[i]) && formula[i].dtype == DType::kFloat32;
    }
  }

  KernelCalls plan() {
    // From the results back, each value picks what it reads, so that what a kernel absorbs is left
    // out.
    const std::vector<int>& results = options_.results;
    std::vector<bool> is_needed(formula_.size());
    for (const int result : results) is_needed[result] = true;
    for (int i = static_cast<int>(formula_.size()) - 1; i >= 0; --i) {
      if (!is_needed[i]) continue;
      const std::span<const int> operands = formula_[i].operands();
      std::optional<ChainPlan> chain;
      if (options_.uses_chains) chain = plan_chain(formula_, users_, is_one_per_row_, i);
      recipes_[i] = chain ? std::move(*chain) : Recipe{{}, {operands.begin(), operands.end()}};
      for (const int input : recipes_[i].inputs) is_needed[input] = true;
    }
    for (int i = 0; i < std::ssize(formula_); ++i) {
      if (!is_needed[i]) continue;
      arrays_[i] = emit(formula_[i], recipes_[i]);
      for (int r = 0; r < std::ssize(results); ++r) {
        if (results[r] == i) store(i, r);
      }
    }
    out_.kernels = &kernels_;
    return std::move(out_);
  }

 private:
  /// Without links, a single op.
  using Recipe = ChainPlan;

  bool loads_one_per_row(const plan::Instruction& instruction) const {
    return instruction.kind == Kind::kLoad &&
           std::ranges::count(options_.one_per_row, instruction.args[0]) > 0;
  }

  void store(int value, int result) {
    const Array place{Array::Kind::kOperand, result, arrays_[value].element_bytes};
    if (arrays_[value].kind == Array::Kind::kRegister) {
      arrays_[value] = out_.calls.back().arrays[0] = place;
    } else {
      out_.calls.push_back({.arrays = {place, arrays_[value]}});
    }
  }

  /// With whole rows, unless a chain can read the value as it is.
  Array array_for(int value, bool is_in_chain) {
    const Array array = arrays_[value];
    if (array.kind != Array::Kind::kOnePerRow || (is_in_chain && is_one_per_row_[value]))
      return array;
    std::optional<Array>& spread = spread_[value];
    if (!spread) spread = add_call({.arrays = {array}}, formula_[value].dtype);
    return *spread;
  }

  Array add_call(Call call, DType dtype) {
    const Array output{Array::Kind::kRegister, out_.num_registers++, itemsize(dtype)};
    out_.widest_element_bytes = std::max(out_.widest_element_bytes, output.element_bytes);
    call.arrays.insert(call.arrays.begin(), output);
    out_.most_arrays = std::max(out_.most_arrays, call.arrays.size());
    out_.calls.push_back(std::move(call));
    return output;
  }

  Array cast(Array array, DType from, DType to) {
    for (const CastCall call : plan_casts(from, to, kernels_)) {
      array = add_call({.cast = call.run, .arrays = {array}}, call.to);
    }
    return array;
  }

  Array emit(const plan::Instruction& instruction, const Recipe& recipe) {
    const DType dtype = instruction.dtype;
    if (instruction.kind == Kind::kLoad) {
      return {loads_one_per_row(instruction) ? Array::Kind::kOnePerRow : Array::Kind::kOperand,
              static_cast<int>(options_.results.size()) + instruction.args[0], itemsize(dtype)};
    }
    if (instruction.kind == Kind::kConstant) {
      out_.constants.push_back({instruction.value, itemsize(dtype)});
      return {Array::Kind::kConstant, static_cast<int>(out_.constants.size()) - 1, itemsize(dtype)};
    }
    Call call{.chain = recipe.links};
    for (const int input : recipe.inputs) call.arrays.push_back(array_for(input, !call.chain.empty()));
    if (!call.chain.empty()) return add_call(std::move(call), dtype);
    const DType from = formula_[recipe.inputs.back()].dtype;
    if (instruction.kind == Kind::kCast) return cast(call.arrays[0], from, dtype);
    call.map = kernels_.find_map(instruction.op, from);
    return add_call(std::move(call), dtype);
  }

  const plan::Formula& formula_;
  const Kernels& kernels_;
  CallOptions options_;
  std::vector<int> users_;
  std::vector<bool> is_one_per_row_;  // and float32
  std::vector<Recipe> recipes_;
  std::vector<Array> arrays_;
  std::vector<std::optional<Array>> spread_;
  KernelCalls out_;
};

/// A call's output never shares a register with its inputs, whose elements may be smaller.
void reuse_registers(KernelCalls& plan) {
  std::vector<int> uses_left(plan.num_registers);
  for (const Call& call : plan.calls) {
    for (const Array& input : std::span(call.arrays).subspan(1)) {
      if (input.kind == Array::Kind::kRegister) ++uses_left[input.index];
    }
  }
  std::vector<int> assigned(plan.num_registers);
  std::vector<int> spare;
  plan.num_registers = 0;
  for (Call& call : plan.calls) {
    if (Array& output = call.arrays[0]; output.kind == Array::Kind::kRegister) {
      if (spare.empty()) spare.push_back(plan.num_registers++);
      output.index = assigned[output.index] = spare.back();
      spare.pop_back();
    }
    for (Array& input : std::span(call.arrays).subspan(1)) {
      if (input.kind != Array::Kind::kRegister) continue;
      if (--uses_left[input.index] == 0) spare.push_back(assigned[input.index]);
      input.index = assigned[input.index];
    }
  }
}

template <int64_t kBytes>
void copy_elements_of(std::byte* to, const std::byte* from, Offsets step, int64_t count) {
  std::array<std::byte, kBytes> value;  // NOLINT(*-member-init)
  if (step.src == 0 && step.dst == kBytes) {
    std::memcpy(value.data(), from, kBytes);
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * kBytes, value.data(), kBytes);
    return;
  }
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * step.dst, from + i * step.src, kBytes);
}

}  // namespace

void copy_elements(std::byte* to, const std::byte* from, Offsets step, int64_t count,
                   int64_t element_bytes) {
  static constexpr std::array kBySize = {copy_elements_of<1>, copy_elements_of<2>,
                                         copy_elements_of<4>, copy_elements_of<8>,
                                         copy_elements_of<16>};
  kBySize[std::countr_zero(static_cast<uint64_t>(element_bytes))](to, from, step, count);
}

KernelCalls plan_calls(const plan::Formula& formula, const Kernels& kernels, CallOptions options) {
  options.uses_chains &= kernels.run_chain != nullptr;
  KernelCalls plan = CallPlanner(formula, kernels, std::move(options)).plan();
  reuse_registers(plan);
  return plan;
}

int64_t KernelCalls::reserve(int64_t elements) {
  for (Constant& constant : constants)
    constant.block = repeat_value(constant.value, constant.element_bytes, elements);
  register_bytes = round_up(elements * widest_element_bytes, kLineBytes);
  return num_registers * register_bytes;
}

void KernelCalls::run(Block block, const Rows* operands, std::byte* registers,
                      PrefetchPipeline& pipeline) const {
  SmallBuffer<Rows, 80> buffer(most_arrays);
  Rows* const arrays = buffer.data();
  for (const Call& call : calls) {
    bool is_dense = true;
    size_t count = 0;
    for (const auto [kind, index, element_bytes] : call.arrays) {
      Rows& rows = arrays[count++];
      const int64_t row_bytes = block.columns * element_bytes;
      if (kind == Array::Kind::kRegister) {
        rows = {registers + index * register_bytes, row_bytes};
      } else if (kind == Array::Kind::kConstant) {
        rows = {const_cast<std::byte*>(constants[index].block.data()), 0};
      } else {
        rows = operands[index];
        is_dense &= kind == Array::Kind::kOperand && rows.pitch_bytes == row_bytes;
      }
    }
    const auto [rows, columns] = is_dense ? Block{1, block.rows * block.columns} : block;
    const int64_t element_bytes = call.arrays[0].element_bytes;
    if (!call.chain.empty()) {
      kernels->run_chain({call.chain, arrays, element_bytes}, rows, columns, pipeline);
      continue;
    }
    pipeline.advance(rows * columns);
    for (int64_t row = 0; row < rows; ++row) {
      std::array<const std::byte*, 3> in{};
      for (size_t i = 1; i < count; ++i) in[i - 1] = arrays[i].data + row * arrays[i].pitch_bytes;
      std::byte* const out = arrays[0].data + row * arrays[0].pitch_bytes;
      if (call.map != nullptr) {
        call.map(out, in.data(), columns);
      } else if (call.cast != nullptr) {
        call.cast(out, in[0], columns);
      } else if (call.arrays[1].kind == Array::Kind::kOnePerRow) {
        copy_elements(out, in[0], {0, element_bytes}, columns, element_bytes);
      } else {
        std::memmove(out, in[0], columns * element_bytes);
      }
    }
  }
}

int64_t KernelCalls::size_bytes() const {
  size_t bytes = 0;
  for (const Call& call : calls)
    bytes += sizeof(call) + call.chain.size() * sizeof(Link) + call.arrays.size() * sizeof(Array);
  for (const Constant& constant : constants) bytes += constant.block.size();
  return static_cast<int64_t>(bytes);
}

}  // namespace restride::cpu
