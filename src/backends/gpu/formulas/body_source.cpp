#include "backends/gpu/formulas/body_source.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/gpu/formulas/source_words.h"
#include "backends/gpu/formulas/team_source.h"
#include "core/numbers/dtype_traits.h"
#include "core/numbers/pointwise_traits.h"

namespace restride::gpu {
namespace {

using Kind = plan::Instruction::Kind;

std::string fetch(const BodyInput& input, std::string_view cursor) {
  return fmt::format("io.template fetch<{}, {}{}>({})", itemsize(input.dtype),
                     enumerator(input.access), input.is_invariant ? ", 1" : "", cursor);
}

/// Runs `statements` and then `setters`, one for each output, and stores the lanes that they set.
std::string produce(const Body& body, std::string_view count, std::string statements,
                    const std::vector<std::string>& setters) {
  std::string before;
  std::string after;
  for (size_t i = 0; i < setters.size(); ++i) {
    before +=
        fmt::format("Batch<{}, {}> r{}{{}};\n", body.lanes * itemsize(body.output_dtype), count, i);
    statements += setters[i];
    after += fmt::format("io.template store<{0}>({1}, r{1});\n", enumerator(body.output_access), i);
  }
  return before + for_lanes(fmt::format("{} * kLanes", count), statements) + after;
}

std::string combined(ReduceOp op, std::string_view a, std::string_view b) {
  using enum ReduceOp;
  if (is_bitwise(op))
    return fmt::format("{} {} {}", a, op == kBand ? '&' : (op == kBor ? '|' : '^'), b);
  return fmt::format("compute<{}>({}, {})", enumerator(pointwise_of(op)), a, b);
}

std::string reduction_code(const Body& body) {
  const BodyInput& input = body.inputs[0];
  const Reducer& reducer = *body.reducer;
  const DType wide = accumulator_of(input.dtype);
  std::string term =
      fmt::format("convert<{}>(lane<{}>(p, i))", type_of(wide), type_of(input.dtype));
  if (reducer.multiplies) term = fmt::format("scale<Pointwise::kMul>({}, v0)", term);
  const auto add = [&](std::string_view cursor, std::string_view value) {
    return fmt::format("{{\nconst auto p = arrived({});\n{}}}\n", fetch(input, cursor),
                       for_lanes("kUnroll * kLanes", fmt::format("total[i] = {};\n", value)));
  };
  const std::string result =
      fmt::format("convert<{}>({})", type_of(body.output_dtype),
                  reducer.divides ? "scale<Pointwise::kDiv>(total[i], v1)" : "total[i]");
  return fmt::format(
      "const Cursor first = io.locate(1);\n"
      "do {{\n"
      "std::array<{}, kUnroll * kLanes> total;\n{}"
      "RESTRIDE_UNROLL_BY_4\n"
      "for (uint32_t s = 2; s < io.num_operands(); ++s) {}{}"
      "}} while (io.advance());\n",
      type_of(wide), add("first", term),
      add(input.like == 0 ? "io.beside(first, s)" : "io.locate(s)",
          combined(accumulating_op(reducer.op, input.dtype), "total[i]", term)),
      produce(body, "kUnroll", "", {set_lane(0, result)}));
}

/// Keeps the elements packed.
std::string plain_code(const Body& body) {
  if (body.inputs.empty())
    return fmt::format("do {{\n{}}} while (io.advance());\n",
                       produce(body, "1", "", {set_lane(0, "v0")}));
  return fmt::format(
      "const Cursor from = io.locate(1);\n"
      "do io.template store<{}>(0, arrived({}));\n"
      "while (io.advance());\n",
      enumerator(body.output_access), fetch(body.inputs[0], "from"));
}

/// A loop over the lanes holds as much of the formula as it can, which compiles much faster than a
/// loop for each op. A stage is one such loop with the loads before it. Arithmetic on invariants is
/// stage 0, before the repeats; further stages arise only where the loads outgrow the registers.
class FormulaWriter {
 public:
  explicit FormulaWriter(const Body& body)
      : body_(body), is_kept_(body.formula.size()), input_stages_(body.inputs.size(), kAnyStage) {
    const std::vector<bool> is_invariant = body.invariants();
    size_t loads = 0;
    for (size_t i = 0; i < body.formula.size(); ++i) {
      const plan::Instruction& instruction = body.formula[i];
      if (instruction.kind == Kind::kLoad && !is_invariant[i]) {
        last_stage_ = 1 + static_cast<int>(loads++ / kMostInputsAtOnce);
      }
      const bool is_free = instruction.kind != Kind::kPointwise &&
                           std::ranges::all_of(instruction.operands(),
                                               [&](int a) { return stages_[a] == kAnyStage; });
      const int stage = is_invariant[i] ? (is_free ? kAnyStage : 0) : last_stage_;
      stages_.push_back(stage);
      if (instruction.kind == Kind::kLoad) input_stages_[instruction.args[0]] = std::max(stage, 0);
      for (const int operand : instruction.operands()) use(operand, stage);
    }
    for (const int result : body.results) use(result, last_stage_);
  }

  std::string code() const {
    std::string text;
    for (int i = 0; i < std::ssize(body_.inputs); ++i) {
      const size_t operand = body_.results.size() + i;
      const int like = body_.inputs[i].like;
      text += like == i
                  ? fmt::format("const Cursor from{} = io.locate({});\n", i, operand)
                  : fmt::format("const Cursor from{} = io.beside(from{}, {});\n", i, like, operand);
    }
    for (int stage = 0; stage < last_stage_; ++stage) {
      const std::string_view count = stage == 0 ? "kLanes" : "(kUnroll * kLanes)";
      std::string arrays;
      std::string kept;
      for (size_t i = 0; i < stages_.size(); ++i) {
        if (stages_[i] != stage || !is_kept_[i]) continue;
        arrays +=
            fmt::format("std::array<{}, {}> h{};\n", type_of(body_.formula[i].dtype), count, i);
        kept += fmt::format("h{0}[i] = v{0};\n", i);
      }
      text +=
          loads(stage) + arrays + (kept.empty() ? "" : for_lanes(count, statements(stage) + kept));
      if (stage == 0) text += "do {\n";
    }
    std::vector<std::string> results;
    results.reserve(body_.results.size());
    for (const int result : body_.results) {
      const plan::Instruction& last = body_.formula[result];
      results.push_back(
          is_paired(body_, result) && stages_[result] == last_stage_
              ? set_paired_lane(results.size(), last, fmt::format("v{}", last.args[0]))
              : set_lane(results.size(), fmt::format("v{}", result)));
    }
    return text + loads(last_stage_) + produce(body_, "kUnroll", statements(last_stage_), results) +
           fmt::format("}} while ({});\n", body_.can_repeat() ? "io.advance()" : "false");
  }

 private:
  /// Of constants, invariant loads and their casts, which are cheaper to repeat than to keep.
  static constexpr int kAnyStage = -1;

  void use(int value, int stage) {
    if (stages_[value] != kAnyStage && stages_[value] < stage) is_kept_[value] = true;
  }

  /// All start before any is waited for.
  std::string loads(int stage) const {
    std::string starts;
    std::string arrivals;
    for (size_t i = 0; i < body_.inputs.size(); ++i) {
      if (input_stages_[i] != stage) continue;
      starts += fmt::format("const auto f{} = {};\n", i,
                            fetch(body_.inputs[i], fmt::format("from{}", i)));
      arrivals += fmt::format("const auto p{0} = arrived(f{0});\n", i);
    }
    return starts + arrivals;
  }

  std::string statements(int stage) const {
    std::string text;
    for (int i = 0; i < std::ssize(stages_); ++i) {
      if (stages_[i] == stage ||
          (stages_[i] == kAnyStage && body_.formula[i].kind != Kind::kConstant)) {
        text += fmt::format("const auto v{} = {};\n", i, value(i));
      } else if (stages_[i] < stage && is_kept_[i]) {
        text +=
            fmt::format("const auto v{0} = h{0}[i{1}];\n", i, stages_[i] == 0 ? " % kLanes" : "");
      }
    }
    return text;
  }

  std::string value(int number) const {
    const plan::Instruction& instruction = body_.formula[number];
    if (instruction.kind == Kind::kLoad)
      return fmt::format("lane<{}>(p{}, i)", type_of(instruction.dtype), instruction.args[0]);
    return expression(instruction, [](int operand) { return fmt::format("v{}", operand); });
  }

  const Body& body_;
  std::vector<int> stages_;
  std::vector<bool> is_kept_;
  std::vector<int> input_stages_;
  int last_stage_ = 1;
};

std::string body_source(const Body& body, size_t number) {
  if (body.team) return team_source(body, *body.team, number);
  std::string code = load_constants(body);
  if (body.reducer) {
    code += reduction_code(body);
  } else {
    code += body.is_plain() ? plain_code(body) : FormulaWriter(body).code();
  }
  return fmt::format(
      "struct Body{} {{\n"
      "static constexpr bool kIsTiled = {}, kHasSources = {};\n"
      "static constexpr int kLanes = {}, kUnroll = {}, kRaggedBytes = {};\n"
      "template <class Io>\n"
      "static void run(Io& io) {{\n{}}}\n}};\n",
      number, body.is_tiled, !body.inputs.empty(), body.lanes, body.unroll(),
      body.output_access == Access::kShifted ? itemsize(body.output_dtype) : 0, code);
}

}  // namespace

std::string kernel_source(std::span<const Body> bodies) {
  std::string text = "#include \"backends/gpu/kernels/kernel.h\"\nnamespace restride::gpu {\n";
  std::string names;
  int blocks = INT32_MAX;
  for (size_t i = 0; i < bodies.size(); ++i) {
    text += body_source(bodies[i], i);
    blocks = std::min(blocks, bodies[i].resident_blocks());
    names += fmt::format("{}Body{}", i == 0 ? "" : ", ", i);
  }
  return text +
         fmt::format("using Generated = Kernel<{}>;\nconstexpr int kResidentBlocks = {};\n}}\n",
                     names, blocks);
}

}  // namespace restride::gpu
