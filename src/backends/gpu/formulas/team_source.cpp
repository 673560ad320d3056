#include "backends/gpu/formulas/team_source.h"

#include <fmt/core.h>

#include "backends/gpu/formulas/source_words.h"

namespace restride::gpu {
namespace {

/// A value that varies along the row is a `v` within a stage's loop. The others are arrays `h`,
/// with a lane for each result of the thread.
class TeamWriter {
 public:
  TeamWriter(const Body& body, const TeamWork& team)
      : body_(body),
        team_(team),
        stages_(
            body.formula, body.results, [&](int i) { return !body.inputs[i].is_invariant; },
            [&](int i) { return !team.outputs[i].is_invariant; }),
        is_loaded_(body.inputs.size()) {}

  std::string code() {
    std::string text = load_constants(body_) + cursors();
    for (size_t i = 0; i < body_.inputs.size(); ++i) {
      const BodyInput& input = body_.inputs[i];
      if (team_.is_common[i]) continue;
      text += input.is_invariant
                  ? fmt::format(
                        "const auto p{0} = arrived(io.template fetch_once<{1}, {2}>(from{0}));\n",
                        i, itemsize(input.dtype), enumerator(input.access))
                  : fmt::format("Batch<{}, kUnroll> p{}{{}};\n",
                                body_.lanes * itemsize(input.dtype), i);
    }
    for (int stage = 0; stage < stages_.count(); ++stage) {
      text += invariants(stage);
      text += loop(stage);
    }
    text += invariants(stages_.count());
    for (const int output : stages_.reduced_outputs) {
      const BodyInput& place = team_.outputs[output];
      text += fmt::format(
          "Batch<{1} * kResultLanes, 1> r{0}{{}};\n{2}io.template store_once<{3}>(to{0}, r{0});\n",
          output, itemsize(place.dtype), for_lanes("kResultLanes", setter(output)),
          enumerator(place.access));
    }
    return text;
  }

 private:
  using Kind = plan::Instruction::Kind;

  std::string cursors() const {
    std::string text;
    std::string moved;
    for (size_t i = 0; i < team_.outputs.size(); ++i) {
      text += fmt::format("Cursor to{0} = io.origin({0});\n", i);
      moved += fmt::format("{}to{}", i == 0 ? "" : ", ", i);
    }
    for (size_t i = 0; i < body_.inputs.size(); ++i) {
      text += fmt::format("Cursor from{} = io.origin({});\n", i, team_.outputs.size() + i);
      if (!team_.is_common[i]) moved += fmt::format(", from{}", i);
    }
    return fmt::format("{}io.move_to_team({});\n", text, moved);
  }

  std::string name_of(int value) const {
    const bool is_array = !stages_.varies[value] && body_.formula[value].kind != Kind::kConstant;
    return is_array ? fmt::format("h{}[i % kResultLanes]", value) : fmt::format("v{}", value);
  }

  std::string value_of(int value) const {
    const plan::Instruction& instruction = body_.formula[value];
    if (instruction.kind != Kind::kLoad)
      return expression(instruction, [&](int operand) { return name_of(operand); });
    return fmt::format("lane<{}>(p{}, {}i)", type_of(instruction.dtype), instruction.args[0],
                       stages_.varies[value] ? "u * kLanes + " : "");
  }

  std::string array(int value, std::string_view each) const {
    return fmt::format("std::array<{}, kResultLanes> h{};\n{}", type_of(body_.formula[value].dtype),
                       value,
                       for_lanes("kResultLanes", fmt::format("h{}[i] = {};\n", value, each)));
  }

  std::string setter(int output) const {
    const int value = body_.results[output];
    const plan::Instruction& last = body_.formula[value];
    return is_paired(body_, value) && stages_.varies[value]
               ? set_paired_lane(output, last, name_of(last.args[0]))
               : set_lane(output, name_of(value));
  }

  std::string invariants(int stage) const {
    std::string text;
    for (int i = 0; i < std::ssize(body_.formula); ++i) {
      const Kind kind = body_.formula[i].kind;
      if (!stages_.varies[i] && stages_.first_stage[i] == stage && kind != Kind::kConstant &&
          kind != Kind::kReduce) {
        text += array(i, value_of(i));
      }
    }
    return text;
  }

  std::string loop(int stage) {
    const std::vector<bool> needed = stages_.needed_in(stage);
    std::string before;
    std::string first_loads;
    std::string later_loads;
    std::string vectors;
    std::string statements;
    for (int i = 0; i < std::ssize(needed); ++i) {
      if (!needed[i]) continue;
      statements += fmt::format("const auto v{} = {};\n", i, value_of(i));
      if (body_.formula[i].kind != Kind::kLoad) continue;
      const int number = body_.formula[i].args[0];
      const BodyInput& input = body_.inputs[number];
      if (team_.is_common[number]) {
        vectors += fmt::format(
            "const auto p{0} = arrived(io.template fetch<{1}, {2}>(from{0}, round, u));\n", number,
            itemsize(input.dtype), enumerator(input.access));
        continue;
      }
      (is_loaded_[number] ? later_loads : first_loads) +=
          fmt::format("p{0} = arrived(io.template fetch<{1}, {2}>(from{0}, round));\n", number,
                      itemsize(input.dtype), enumerator(input.access));
      is_loaded_[number] = true;
    }
    std::string after;
    for (const int value : stages_.reductions[stage]) {
      const plan::Instruction& reduction = body_.formula[value];
      before += array(value, name_of(reduction.args[1]));
      statements += fmt::format("{0} = compute<{1}>({0}, {2});\n", name_of(value),
                                enumerator(reduction.op), name_of(reduction.args[0]));
      after += fmt::format("io.template combine<{}, {}>(h{});\n", enumerator(reduction.op),
                           stage + 1 < stages_.count(), value);
    }
    std::string stores;
    for (const int output : stages_.varying_outputs) {
      if (stage + 1 < stages_.count()) break;
      const BodyInput& place = team_.outputs[output];
      vectors +=
          fmt::format("Batch<{}, 1> r{}{{}};\n", body_.lanes * itemsize(place.dtype), output);
      statements += setter(output);
      stores += fmt::format("io.template store<{1}>(to{0}, round, u, r{0});\n", output,
                            enumerator(place.access));
    }
    return fmt::format(
        "{}RESTRIDE_NO_UNROLL\n"
        "for (uint32_t round = io.first_round(); io.has(round); round = io.after(round)) {{\n"
        "{}if (!io.has_one_round()) {{\n{}}}\n"
        "RESTRIDE_UNROLL\nfor (int u = 0; u < kUnroll; ++u) {{\n"
        "if (!io.has(round, u)) break;\n{}{}{}}}\n}}\n{}",
        before, first_loads, later_loads, vectors, for_lanes("kLanes", statements), stores, after);
  }

  const Body& body_;
  const TeamWork& team_;
  plan::Stages stages_;
  std::vector<bool> is_loaded_;
};

}  // namespace

std::string team_source(const Body& body, const TeamWork& team, size_t number) {
  return fmt::format(
      "struct Body{} {{\n"
      "static constexpr bool kIsTiled = false, kIsColumnar = {}, kIsFlat = {};\n"
      "static constexpr int kLanes = {}, kUnroll = {}, kResultLanes = kIsColumnar ? kLanes : 1;\n"
      "template <class Io>\n"
      "static void run(const Io& io) {{\n{}}}\n}};\n",
      number, team.is_columnar, team.is_flat, body.lanes, team.unroll,
      TeamWriter(body, team).code());
}

}  // namespace restride::gpu
