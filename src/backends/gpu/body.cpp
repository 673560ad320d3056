#include "backends/gpu/body.h"

#include <fmt/core.h>

#include <algorithm>

namespace restride::gpu {
namespace {

using Kind = Instruction::Kind;

Body plain_body(int64_t size_bytes, bool is_tiled, Access output, std::optional<Access> input) {
  const DType dtype = plain_dtype(size_bytes);
  Body body{.is_tiled = is_tiled,
            .lanes = output == Access::kStrided ? 1 : static_cast<int>(kVectorBytes / size_bytes),
            .output_dtype = dtype,
            .output_access = output,
            .formula = {{.kind = input ? Kind::kLoad : Kind::kConstant, .dtype = dtype}},
            .results = {0}};
  if (input) body.inputs = {{dtype, *input}};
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
            .is_deep = !is_tiled && assignment.shape.size() - 1 > kShallowDims,
            .lanes = lanes,
            .output_dtype = assignment.outputs[0].dtype,
            .output_access = output_access,
            .inputs = std::move(inputs),
            .formula = assignment.formula,
            .results = assignment.results,
            .reducer = assignment.reducer};
  for (Instruction& instruction : body.formula) instruction.value = {};
  if (body.reducer) {
    // Each kind of access also serves those before it, but for a broadcast.
    const auto [least, most] = std::ranges::minmax(body.inputs, {}, &BodyInput::access);
    const bool is_mixed = most.access == Access::kBroadcast && least.access != most.access;
    body.inputs = {{most.dtype, is_mixed ? Access::kStrided : most.access}};
  } else if (body.is_plain() && !body.inputs.empty()) {
    BodyInput& input = body.inputs[0];
    input.is_invariant = false;
    if (input.access == Access::kBroadcast || output_access == Access::kStrided) {
      input.access = std::max(input.access, Access::kStrided);
    }
  }
  return body;
}

int Body::unroll() const {
  // In 16-byte loads, each of which takes four registers.
  int64_t loads = 0;
  for (const BodyInput& input : inputs) {
    if (input.is_invariant) continue;
    const int64_t whole = ceil_div(lanes * itemsize(input.dtype), kVectorBytes);
    if (input.access == Access::kAligned) loads += whole;
    if (input.access == Access::kShifted) loads += whole + 1;
    if (input.access >= Access::kStrided) loads += std::max<int64_t>(ceil_div(lanes, 4), whole);
  }
  if (getenv("RS_UNROLL")) return atoi(getenv("RS_UNROLL"));  // EXPERIMENT
  if (reducer) return loads > 1 ? 1 : 2;
  if (is_plain()) return loads > 2 ? 2 : 4;
  return loads > 4 ? 1 : (loads > 1 || results.size() > 1 ? 2 : 4);
}

std::vector<bool> Body::invariants() const {
  std::vector<bool> flags;
  for (const Instruction& instruction : formula) {
    flags.push_back(instruction.kind == Kind::kLoad
                        ? inputs[instruction.args[0]].is_invariant
                        : std::ranges::all_of(instruction.operands(), [&](int i) { return flags[i]; }));
  }
  return flags;
}

std::set<Body> plain_family(int64_t size) {
  using enum Access;
  return {plain_body(1, false, kAligned, kAligned),    plain_body(1, false, kAligned, kShifted),
          plain_body(1, false, kShifted, kShifted),    plain_body(size, false, kShifted, kStrided),
          plain_body(size, false, kStrided, kStrided), plain_body(size, false, kShifted, {}),
          plain_body(size, false, kStrided, {}),       plain_body(size, true, kAligned, kAligned),
          plain_body(size, true, kAligned, kShifted),  plain_body(size, true, kAligned, kStrided),
          plain_body(size, true, kAligned, {})};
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
