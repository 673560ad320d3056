#include "backends/gpu/body_source.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "core/dtype_traits.h"

namespace restride::gpu {
namespace {

using Kind = Instruction::Kind;

/// Loads start this many at a time: enough to hide their latency, and few enough for the registers.
constexpr size_t kLoadsAhead = 12;

std::string_view type_of(DType dtype) {
  constexpr std::array<std::string_view, kNumDTypes> kTypes = {
      "Bool",     "int8_t",   "int16_t",  "int32_t",  "int64_t",
      "uint8_t",  "uint16_t", "uint32_t", "uint64_t", "Mini<Float8E4M3FN>",
      "Mini<Float8E4M3FNUZ>", "Mini<Float8E5M2>", "Mini<Float8E5M2FNUZ>", "Mini<Float8E8M0>",
      "Mini<Float16>", "Mini<BFloat16>", "float", "double", "Complex<float>", "Complex<double>"};
  return kTypes.at(static_cast<size_t>(dtype));
}

std::string_view enumerator(Access access) {
  constexpr std::array kNames = {"Access::kAligned", "Access::kShifted", "Access::kBroadcast",
                                 "Access::kStrided", "Access::kUnaligned"};
  return kNames.at(static_cast<size_t>(access));
}

std::string enumerator(Pointwise op) {
  const std::string_view name = to_string(op);
  return fmt::format("Pointwise::k{}{}", static_cast<char>(std::toupper(name[0])), name.substr(1));
}

std::string fetch(const BodyInput& input, std::string_view cursor) {
  return fmt::format("io.template fetch<{}, {}{}>({})", itemsize(input.dtype),
                     enumerator(input.access), input.is_invariant ? ", 1" : "", cursor);
}

std::string store(const Body& body, size_t output, std::string_view batch) {
  return fmt::format("io.template store<{}>(to{}, {});\n", enumerator(body.output_access), output,
                     batch);
}

/// The function that combines two terms. Bools have become 0 or 1.
std::string combiner(ReduceOp op, bool of_bools) {
  using enum ReduceOp;
  if (op == kBxor) return "bitwise<'^'>";
  if (op == kBor || (of_bools && (op == kSum || op == kMax))) return "bitwise<'|'>";
  if (op == kBand || of_bools) return "bitwise<'&'>";
  if (op == kMin || op == kMax) {
    return op == kMin ? "each<Pointwise::kMinimum>" : "each<Pointwise::kMaximum>";
  }
  return op == kSum ? "each<Pointwise::kAdd>" : "each<Pointwise::kMul>";
}

std::string reduction_code(const Body& body) {
  const DType dtype = body.inputs[0].dtype;
  const DType wide = dtype == DType::kBool ? DType::kUInt8 : computed_in(dtype);
  const auto scaled = [&](bool wanted, Pointwise op, int index, const std::string& value) {
    return wanted ? fmt::format("scale<{}>({}, constant<{}>(io, {}))", enumerator(op), value,
                                type_of(real_dtype(wide)), index)
                  : value;
  };
  const std::string term =
      scaled(body.reducer->multiplies, Pointwise::kMul, 0,
             fmt::format("cast<{}>(unpack<{}>(arrived({})))", type_of(wide), type_of(dtype),
                         fetch(body.inputs[0], "io.locate(i)")));
  const std::string result = fmt::format("pack<kLanes>(cast<{}>({}))", type_of(body.output_dtype),
                                         scaled(body.reducer->divides, Pointwise::kDiv, 1, "total"));
  return fmt::format(
      "const auto term = [&](uint32_t i) {{ return {}; }};\n"
      "do {{\n"
      "auto total = term(1);\n"
      "RESTRIDE_UNROLL_BY_4\n"
      "for (uint32_t i = 2; i < io.num_operands(); ++i) total = {}(total, term(i));\n"
      "{}}} while (io.advance());\n",
      term, combiner(body.reducer->op, dtype == DType::kBool), store(body, 0, result));
}

/// The statements for instructions of one kind: those before the loop, or those inside it.
class FormulaWriter {
 public:
  explicit FormulaWriter(const Body& body) : body_(body), is_invariant_(body.invariants()) {}

  std::string code() const {
    std::string text;
    for (size_t i = 0; i < body_.inputs.size() && locates_early(); ++i) {
      text += fmt::format("const Cursor from{} = io.locate({});\n", i, body_.results.size() + i);
    }
    text += section(true) + "do {\n" + section(false);
    for (size_t output = 0; output < body_.results.size(); ++output) {
      const int result = body_.results[output];
      text += store(body_, output,
                    body_.formula[result].kind == Kind::kLoad
                        ? fmt::format("arrived(f{})", result)
                        : fmt::format("pack<kLanes>(v{})", result));
    }
    return text + "} while (io.advance());\n";
  }

 private:
  bool locates_early() const { return body_.inputs.size() <= kLoadsAhead; }

  std::string section(bool invariant) const {
    std::vector<int> loads;
    for (int i = 0; i < std::ssize(body_.formula); ++i) {
      if (is_invariant_[i] == invariant && body_.formula[i].kind == Kind::kLoad) loads.push_back(i);
    }
    std::string text;
    size_t started = 0;
    int constants = 0;
    for (int i = 0; i < std::ssize(body_.formula); ++i) {
      const int constant = body_.formula[i].kind == Kind::kConstant ? constants++ : 0;
      if (is_invariant_[i] != invariant) continue;
      if (started < loads.size() && loads[started] == i) {
        for (const size_t end = std::min(started + kLoadsAhead, loads.size()); started < end;) {
          text += start_load(loads[started++]);
        }
      }
      if (body_.is_plain() && !loads.empty()) continue;
      text += fmt::format("const auto v{} = {};\n", i, value(i, constant));
    }
    return text;
  }

  std::string start_load(int number) const {
    const int input = body_.formula[number].args[0];
    const std::string cursor = locates_early()
                                   ? fmt::format("from{}", input)
                                   : fmt::format("io.locate({})", body_.results.size() + input);
    return fmt::format("const auto f{} = {};\n", number, fetch(body_.inputs[input], cursor));
  }

  std::string value(int number, int constant) const {
    const Instruction& instruction = body_.formula[number];
    const std::string_view type = type_of(instruction.dtype);
    std::string operands;
    for (const int operand : instruction.operands()) {
      operands += fmt::format("{}v{}", operands.empty() ? "" : ", ", operand);
    }
    switch (instruction.kind) {
      case Kind::kLoad:
        return fmt::format("unpack<{}>(arrived(f{}))", type, number);
      case Kind::kConstant:
        return fmt::format("constant<{}>(io, {})", type, constant);
      case Kind::kCast:
        return fmt::format("cast<{}>({})", type, operands);
      default:
        return instruction.op == Pointwise::kWhere
                   ? fmt::format("where({})", operands)
                   : fmt::format("each<{}>({})", enumerator(instruction.op), operands);
    }
  }

  const Body& body_;
  std::vector<bool> is_invariant_;
};

std::string body_source(const Body& body, size_t number) {
  std::string outputs;
  for (size_t i = 0; i < body.results.size(); ++i) {
    outputs += fmt::format("const Cursor to{0} = io.locate({0});\n", i);
  }
  return fmt::format(
      "struct Body{} {{\n"
      "static constexpr bool kIsTiled = {}, kHasSources = {};\n"
      "static constexpr int kLanes = {}, kUnroll = {}, kMostDims = {}, kRaggedBytes = {};\n"
      "template <class Io>\n"
      "static void run(Io& io) {{\n{}{}}}\n}};\n",
      number, body.is_tiled, !body.inputs.empty(), body.lanes, body.unroll(),
      body.is_deep ? kMaxDims : kShallowDims,
      body.output_access == Access::kShifted ? itemsize(body.output_dtype) : 0, outputs,
      body.reducer ? reduction_code(body) : FormulaWriter(body).code());
}

}  // namespace

std::string kernel_source(std::span<const Body> bodies) {
  std::string text = "#include \"backends/gpu/kernels/kernel.h\"\nnamespace restride::gpu {\n";
  std::string names;
  for (size_t i = 0; i < bodies.size(); ++i) {
    text += body_source(bodies[i], i);
    names += fmt::format("{}Body{}", i == 0 ? "" : ", ", i);
  }
  const bool is_light =
      std::ranges::all_of(bodies, [](const Body& body) { return body.inputs.size() <= 2; });
  return text + fmt::format("using Generated = Kernel<{}>;\nconstexpr int kResidentBlocks = {};\n}}\n",
                            names, getenv("RS_BLOCKS") ? atoi(getenv("RS_BLOCKS")) : is_light ? 4 : 3);
}

}  // namespace restride::gpu
