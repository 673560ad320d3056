#include "backends/gpu/formulas/source_words.h"

#include <fmt/core.h>

#include "core/numbers/dtype_traits.h"

namespace restride::gpu {

std::string type_of(DType dtype) {
  const std::string_view element = traits_of(dtype).element_type;
  if (is_minifloat(dtype)) return fmt::format("Mini<{}>", element);
  if (is_complex(dtype)) return fmt::format("Complex<{}>", element);
  return std::string(dtype == DType::kBool ? "Bool" : element);
}

std::string_view enumerator(Access access) {
  constexpr std::array kNames = {"Access::kAligned", "Access::kShifted", "Access::kBroadcast",
                                 "Access::kStrided", "Access::kUnaligned"};
  return kNames.at(static_cast<size_t>(access));
}

std::string enumerator(Pointwise op) {
  return fmt::format("Pointwise::{}", traits_of(op).enumerator);
}

std::string for_lanes(std::string_view count, std::string_view statements) {
  return fmt::format("RESTRIDE_UNROLL\nfor (int i = 0; i < {}; ++i) {{\n{}}}\n", count, statements);
}

std::string load_constants(const Body& body) {
  std::string text;
  int count = 0;
  for (size_t i = 0; i < body.formula.size(); ++i) {
    if (body.formula[i].kind != plan::Instruction::Kind::kConstant) continue;
    text += fmt::format("const auto v{} = constant<{}>(io.constants(), {});\n", i,
                        type_of(body.formula[i].dtype), count++);
  }
  return text;
}

std::string expression(const plan::Instruction& instruction,
                       FunctionRef<std::string(int)> name_of) {
  std::string operands;
  for (const int operand : instruction.operands())
    operands += (operands.empty() ? "" : ", ") + name_of(operand);
  if (instruction.kind == plan::Instruction::Kind::kCast)
    return fmt::format("convert<{}>({})", type_of(instruction.dtype), operands);
  if (instruction.op == Pointwise::kWhere) return fmt::format("where({})", operands);
  return fmt::format("compute<{}>({})", enumerator(instruction.op), operands);
}

std::string set_lane(size_t output, std::string_view value) {
  return fmt::format("set_lane(r{}, i, {});\n", output, value);
}

bool is_paired(const Body& body, int value) {
  const plan::Instruction& cast = body.formula[value];
  return body.lanes % 2 == 0 && cast.kind == plan::Instruction::Kind::kCast &&
         is_minifloat(cast.dtype) && itemsize(cast.dtype) == 2 &&
         body.formula[cast.args[0]].dtype == DType::kFloat32;
}

std::string set_paired_lane(size_t output, const plan::Instruction& cast,
                            std::string_view operand) {
  return fmt::format("set_paired_lane<{}>(r{}, i, {});\n", type_of(cast.dtype), output, operand);
}

}  // namespace restride::gpu
