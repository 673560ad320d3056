#include "backends/gpu/formulas/body.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/gpu/formulas/plain_forms.h"

namespace restride::gpu {
namespace {

using Kind = plan::Instruction::Kind;

Body plain_body(int64_t element_bytes, const PlainForm& form) {
  const int64_t size_bytes = form.is_bytewise ? 1 : element_bytes;
  const DType dtype = plain_dtype(size_bytes);
  Body body{.is_tiled = form.is_tiled,
            .lanes = form.is_vector ? static_cast<int>(kVectorBytes / size_bytes) : 1,
            .output_dtype = dtype,
            .output_access = form.output,
            .formula = {{.kind = form.input ? Kind::kLoad : Kind::kConstant, .dtype = dtype}},
            .results = {0}};
  if (form.input) body.inputs = {{dtype, *form.input}};
  return body;
}

std::string_view name_of(Access access) {
  constexpr std::array kNames = {"aligned", "shifted", "broadcast", "strided", "unaligned"};
  return kNames.at(static_cast<size_t>(access));
}

}  // namespace

Body Body::of(const Assignment& assignment, bool is_tiled, int lanes, Access output_access,
              std::vector<BodyInput> inputs) {
  Body body{.is_tiled = is_tiled,
            .lanes = lanes,
            .output_dtype = assignment.outputs[0].dtype,
            .output_access = output_access,
            .inputs = std::move(inputs),
            .formula = assignment.formula,
            .results = assignment.results,
            .reducer = assignment.reducer};
  for (plan::Instruction& instruction : body.formula) instruction.value = {};
  const auto first_like = [&](const plan::Operand& input) {
    return std::ranges::find_if(assignment.inputs,
                                [&](const plan::Operand& other) {
                                  return other.strides_bytes == input.strides_bytes;
                                }) -
           assignment.inputs.begin();
  };
  if (body.reducer) {
    const bool differ = std::ranges::any_of(assignment.inputs, [&](const plan::Operand& input) {
      return input.strides_bytes != assignment.inputs[0].strides_bytes;
    });
    // Each kind of access also serves those before it, but for a broadcast.
    const auto [least, most] = std::ranges::minmax(body.inputs, {}, &BodyInput::access);
    const bool is_mixed = most.access == Access::kBroadcast && least.access != most.access;
    body.inputs = {{most.dtype, is_mixed ? Access::kStrided : most.access, false, differ ? 1 : 0}};
  } else if (!body.is_plain()) {
    for (size_t i = 0; i < body.inputs.size(); ++i) {
      body.inputs[i].is_invariant &= body.can_repeat();
      body.inputs[i].like = static_cast<int>(first_like(assignment.inputs[i]));
    }
  } else if (!body.inputs.empty()) {
    BodyInput& input = body.inputs[0];
    input.is_invariant = false;
    if (input.access == Access::kBroadcast || lanes == 1) {
      input.access = std::max(input.access, Access::kStrided);
    }
  }
  return body;
}

int Body::unroll() const {
  if (team) return team->unroll;
  // In fours of registers.
  int64_t loads = 0;
  for (const BodyInput& input : inputs) {
    if (input.is_invariant) continue;
    const int64_t whole = ceil_div(lanes * itemsize(input.dtype), kVectorBytes);
    if (input.access == Access::kAligned) loads += whole;
    if (input.access == Access::kShifted) loads += whole + 1;
    if (input.access >= Access::kStrided) loads += std::max<int64_t>(ceil_div(lanes, 3), whole);
  }
  if (!can_repeat()) return 1;
  if (reducer) return loads > 1 ? 1 : 2;
  if (is_plain()) return loads > 2 ? 2 : 4;
  if (lanes == 1 && itemsize(output_dtype) < 8) return 1;
  if (loads > 4 || (results.size() > 1 && !has_costly_invariants())) return 1;
  return loads > 1 || results.size() > 1 ? 2 : 4;
}

int Body::resident_blocks() const {
  if (team) return team->resident_blocks;
  // Scattering narrow elements takes long, so more blocks must be loading meanwhile.
  if (is_light()) return is_tiled && itemsize(output_dtype) > 2 ? 4 : 5;
  return inputs.size() <= 2 || (inputs.size() <= 6 && unroll() == 1) ? 4 : 3;
}

bool Body::has_costly_invariants() const {
  const std::vector<bool> is_invariant = invariants();
  for (size_t i = 0; i < formula.size(); ++i) {
    if (is_invariant[i] && formula[i].kind == Kind::kPointwise &&
        traits_of(formula[i].op).needs_floats)
      return true;
  }
  return false;
}

std::vector<bool> Body::invariants() const {
  std::vector<bool> flags;
  for (const plan::Instruction& instruction : formula) {
    flags.push_back(
        instruction.kind == Kind::kLoad
            ? inputs[instruction.args[0]].is_invariant
            : std::ranges::all_of(instruction.operands(), [&](int i) { return flags[i]; }));
  }
  return flags;
}

std::vector<Body> plain_family(int64_t size_bytes) {
  std::vector<Body> family(count_plain_forms(size_bytes));
  for (size_t i = 0; i < family.size(); ++i) family[i] = plain_body(size_bytes, kPlainForms[i]);
  return family;
}

std::string to_string(const Body& body) {
  std::string text = fmt::format("{} B", body.lanes * itemsize(body.output_dtype));
  if (!body.is_tiled) text += fmt::format(" {}", name_of(body.output_access));
  if (body.results.size() > 1) text += fmt::format(" x {}", body.results.size());
  for (const BodyInput& input : body.inputs) {
    text += fmt::format("{}{}{}", &input == body.inputs.data() ? " <- " : ", ",
                        name_of(input.access), input.is_invariant ? " once" : "");
  }
  return text;
}

}  // namespace restride::gpu
