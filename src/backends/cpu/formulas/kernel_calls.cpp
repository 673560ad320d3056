#include "backends/cpu/formulas/kernel_calls.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <optional>

#include "backends/cpu/formulas/evaluator.h"
#include "backends/cpu/tiles/gather.h"
#include "core/small_buffer.h"

namespace restride::cpu {
namespace {

using Array = KernelCalls::Array;
using Call = KernelCalls::Call;
using Kind = plan::Instruction::Kind;

bool is_half(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

/// Puts float32 math into generated loops, and the other ops into calls between those. Each value
/// that leaves a call gets a register of its own; `reuse_registers` then packs them.
class CallPlanner {
 public:
  CallPlanner(const plan::Formula& formula, const Kernels& kernels, CallOptions options)
      : formula_(formula),
        kernels_(kernels),
        options_(std::move(options)),
        values_(formula.size()) {
    if (options_.results.empty()) options_.results = {{static_cast<int>(formula.size()) - 1}};
    const bool generates = generates_loops(kernels);
    for (size_t i = 0; i < formula.size(); ++i) {
      Value& value = values_[i];
      value.is_generated = generates && suits_a_loop(formula[i]);
      value.inputs.assign(formula[i].operands().begin(), formula[i].operands().end());
      if (value.is_generated && compares_floats(formula[i])) {
        const auto [a, b, unused] = formula[value.inputs[0]].args;
        value.inputs = {a, b, value.inputs[1], value.inputs[2]};
      }
      for (const int input : value.inputs) {
        const bool waits = values_[input].is_generated && !value.is_generated;
        value.round = std::max(value.round, values_[input].round + (waits ? 1 : 0));
      }
    }
  }

  KernelCalls plan() {
    for (int r = 0; r < std::ssize(options_.results); ++r)
      values_[options_.results[r].value].results.push_back(r);
    // By round: its calls, and then its loop.
    std::map<std::pair<int, bool>, std::vector<int>> groups;
    for (int i = static_cast<int>(formula_.size()) - 1; i >= 0; --i) {
      const Value& value = values_[i];
      if (!value.is_needed && value.results.empty()) continue;
      groups[{value.round, value.is_generated}].push_back(i);
      for (const int input : value.inputs) {
        values_[input].is_needed = true;
        values_[input].is_needed_later |= !value.is_generated || value.round > values_[input].round;
      }
    }
    for (auto& [group, members] : groups) {
      std::ranges::reverse(members);
      group.second ? add_loop(members) : add_calls(members);
    }
    return std::move(out_);
  }

 private:
  using Role = VectorCode::Array::Role;
  struct Value {
    bool is_generated = false;
    bool is_needed = false;
    bool is_needed_later = false;
    int round = 0;
    std::vector<int> inputs;
    std::vector<int> results;
    Array array;
    std::optional<Array> spread;
  };

  bool suits_a_loop(const plan::Instruction& instruction) const {
    if (instruction.operands().empty()) return false;
    const DType from = formula_[instruction.operands().back()].dtype;
    const DType to = instruction.dtype;
    if (instruction.kind == Kind::kCast)
      return from == DType::kFloat32 ? is_half(to) : is_half(from) && to == DType::kFloat32;
    return from == DType::kFloat32 && to == from && VectorCodeBuilder::takes(instruction.op);
  }

  /// A `where` that can take its condition's place too.
  bool compares_floats(const plan::Instruction& instruction) const {
    if (instruction.kind != Kind::kPointwise || instruction.op != Pointwise::kWhere) return false;
    const plan::Instruction& condition = formula_[instruction.args[0]];
    return condition.kind == Kind::kPointwise && traits_of(condition.op).compares &&
           formula_[condition.args[0]].dtype == DType::kFloat32;
  }

  Array place_of(int result) const {
    const CallOptions::Result& own = options_.results[result];
    return {own.has_one_per_row ? Array::Kind::kOnePerRow : Array::Kind::kOperand, result,
            itemsize(formula_[own.value].dtype)};
  }

  Array new_register(DType dtype) {
    out_.widest_element_bytes = std::max(out_.widest_element_bytes, itemsize(dtype));
    return {Array::Kind::kRegister, out_.num_registers++, itemsize(dtype)};
  }

  Array add_call(Call call, Array output) {
    call.arrays.insert(call.arrays.begin(), output)->is_written = true;
    out_.most_arrays = std::max(out_.most_arrays, call.arrays.size());
    out_.calls.push_back(std::move(call));
    return output;
  }

  /// With whole rows.
  Array array_for(int number) {
    Value& value = values_[number];
    if (value.array.kind == Array::Kind::kConstant)
      out_.constants[value.array.index].is_repeated = true;
    if (value.array.kind != Array::Kind::kOnePerRow) return value.array;
    if (!value.spread)
      value.spread = add_call({.arrays = {value.array}}, new_register(formula_[number].dtype));
    return *value.spread;
  }

  /// From the value's array.
  void store(int number, int result) {
    const CallOptions::Result& own = options_.results[result];
    Call call{.arrays = {array_for(number)}};
    if (own.op)
      call.reduce = kernels_.find_reduce_rows(*own.op, formula_[number].dtype, own.has_one_per_row);
    add_call(std::move(call), place_of(result));
  }

  void add_calls(std::span<const int> members) {
    for (const int number : members) {
      Value& value = values_[number];
      value.array = emit(formula_[number]);
      for (const int result : value.results) {
        const bool is_fresh =
            result == value.results[0] && value.array.kind == Array::Kind::kRegister;
        if (options_.results[result].op || !is_fresh) {
          store(number, result);
        } else {
          value.array = out_.calls.back().arrays[0] = place_of(result);
        }
      }
    }
  }

  Array emit(const plan::Instruction& instruction) {
    const DType dtype = instruction.dtype;
    if (instruction.kind == Kind::kLoad) {
      const bool is_one_per_row = std::ranges::count(options_.one_per_row, instruction.args[0]) > 0;
      return {is_one_per_row ? Array::Kind::kOnePerRow : Array::Kind::kOperand,
              static_cast<int>(options_.results.size()) + instruction.args[0], itemsize(dtype)};
    }
    if (instruction.kind == Kind::kConstant) {
      out_.constants.push_back({instruction.value, itemsize(dtype)});
      return {Array::Kind::kConstant, static_cast<int>(out_.constants.size()) - 1, itemsize(dtype)};
    }
    Call call;
    for (const int input : instruction.operands()) call.arrays.push_back(array_for(input));
    const DType from = formula_[instruction.operands().back()].dtype;
    if (instruction.kind == Kind::kPointwise) {
      call.map = kernels_.find_map(instruction.op, from);
      return add_call(std::move(call), new_register(dtype));
    }
    Array array = call.arrays[0];
    for (const CastCall cast : plan_casts(from, dtype, kernels_))
      array = add_call({.cast = cast.run, .arrays = {array}}, new_register(cast.to));
    return array;
  }

  /// A loop under construction.
  struct Loop {
    int add(Array array, DType dtype) {
      call.arrays.push_back(array);
      const Role role = array.kind == Array::Kind::kConstant ? Role::kOneForAll : Role::kOnePerRow;
      const bool has_rows =
          array.kind == Array::Kind::kOperand || array.kind == Array::Kind::kRegister;
      return builder.add_array({dtype, has_rows ? Role::kElements : role});
    }

    VectorCodeBuilder builder;
    Call call{};
    /// By value. A half float that the loop computes is not rounded yet.
    std::map<int, int> steps{};
    int num_row_totals = 0;
  };

  int step_for(int number, Loop& loop) const {
    if (const auto found = loop.steps.find(number); found != loop.steps.end()) return found->second;
    const plan::Instruction& instruction = formula_[number];
    const auto bits = std::bit_cast<std::array<uint32_t, 4>>(instruction.value)[0];
    // Other numbers are arguments, so that a new one needs no new code.
    const bool is_power_of_two = instruction.kind == Kind::kConstant &&
                                 instruction.dtype == DType::kFloat32 && (bits & 0x7FFFFF) == 0;
    return loop.steps[number] =
               is_power_of_two
                   ? loop.builder.number(std::bit_cast<float>(bits))
                   : loop.builder.load(loop.add(values_[number].array, instruction.dtype));
  }

  int generate(int number, Loop& loop) const {
    const plan::Instruction& instruction = formula_[number];
    const Value& value = values_[number];
    VectorCodeBuilder& builder = loop.builder;
    std::vector<int> in;
    in.reserve(value.inputs.size());
    for (const int input : value.inputs) in.push_back(step_for(input, loop));
    if (instruction.kind == Kind::kCast) {
      const DType from = formula_[value.inputs[0]].dtype;
      const bool is_loaded = builder.code.steps[in[0]].op == VectorCode::Op::kLoad &&
                             builder.code.arrays[builder.code.steps[in[0]].immediate].dtype == from;
      return is_half(from) && !is_loaded ? builder.round(in[0], from) : in[0];
    }
    if (instruction.op != Pointwise::kWhere) return builder.apply(instruction.op, in[0], in.back());
    if (in.size() == 4)
      return builder.where(formula_[instruction.args[0]].op, in[0], in[1], in[2], in[3]);
    return builder.where(Pointwise::kNe, in[0], builder.number(0), in[1], in[2]);
  }

  /// False if the loop has no room for it.
  bool generate_store(int number, int result, Loop& loop) const {
    const CallOptions::Result& own = options_.results[result];
    if (own.has_one_per_row && ++loop.num_row_totals > VectorCode::kMostRowTotals) return false;
    const int array = loop.add(place_of(result), formula_[number].dtype);
    int step = loop.steps.at(number);
    if (own.op && !own.has_one_per_row)
      step = loop.builder.apply(*own.op, loop.builder.load(array), step);
    loop.builder.code.stores.push_back({step, array, own.op.value_or(Pointwise::kAdd)});
    return true;
  }

  void add_loop(std::span<const int> members) {
    Loop loop{VectorCodeBuilder(kernels_.vector_bytes)};
    std::vector<std::pair<int, int>> left;
    for (const int number : members) {
      const int step = generate(number, loop);
      loop.steps[number] = step;
      Value& value = values_[number];
      for (const int result : value.results) {
        if (generate_store(number, result, loop)) continue;
        left.emplace_back(number, result);
        value.is_needed_later = true;
      }
      if (!value.is_needed_later) continue;
      value.array = new_register(formula_[number].dtype);
      loop.builder.code.stores.push_back({step, loop.add(value.array, formula_[number].dtype)});
      loop.call.arrays.back().is_written = true;
    }
    loop.call.loop = out_.loops.emplace_back(generate_loop(loop.builder.code)).run;
    out_.most_arrays = std::max(out_.most_arrays, loop.call.arrays.size());
    out_.calls.push_back(std::move(loop.call));
    for (const auto& [number, result] : left) store(number, result);
  }

  const plan::Formula& formula_;
  const Kernels& kernels_;
  CallOptions options_;
  std::vector<Value> values_;
  KernelCalls out_;
};

/// A call's output never shares a register with its inputs, whose elements may be smaller.
void reuse_registers(KernelCalls& plan) {
  const auto is_read = [](const Array& array) {
    return array.kind == Array::Kind::kRegister && !array.is_written;
  };
  std::vector<int> uses_left(plan.num_registers);
  for (const Call& call : plan.calls) {
    for (const Array& array : call.arrays) {
      if (is_read(array)) ++uses_left[array.index];
    }
  }
  std::vector<int> assigned(plan.num_registers);
  std::vector<int> spare;
  plan.num_registers = 0;
  for (Call& call : plan.calls) {
    for (Array& output : call.arrays) {
      if (output.kind != Array::Kind::kRegister || !output.is_written) continue;
      if (spare.empty()) spare.push_back(plan.num_registers++);
      output.index = assigned[output.index] = spare.back();
      spare.pop_back();
    }
    for (Array& input : call.arrays) {
      if (!is_read(input)) continue;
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
  KernelCalls plan = CallPlanner(formula, kernels, std::move(options)).plan();
  reuse_registers(plan);
  return plan;
}

int64_t KernelCalls::reserve(int64_t elements) {
  for (Constant& constant : constants)
    constant.block =
        repeat_value(constant.value, constant.element_bytes, constant.is_repeated ? elements : 1);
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
    for (const auto [kind, index, element_bytes, is_written] : call.arrays) {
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
    if (call.loop != nullptr) {
      call.loop(arrays, rows, columns, pipeline);
      continue;
    }
    pipeline.advance(rows * columns);
    if (call.reduce != nullptr) {
      call.reduce(arrays[0], arrays[1], rows, columns);
      continue;
    }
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
  size_t bytes = loops.size() * kKiB;  // most are shared
  for (const Call& call : calls) bytes += sizeof(call) + call.arrays.size() * sizeof(Array);
  for (const Constant& constant : constants) bytes += constant.block.size();
  return static_cast<int64_t>(bytes);
}

}  // namespace restride::cpu
