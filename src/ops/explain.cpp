#include <fmt/core.h>

#include <algorithm>

#include "ops/trace.h"
#include "plan/move/vector_width.h"
#include "plan/schedule/staging.h"
#include "runtime/exec/hazards.h"

namespace restride::ops {
namespace {

constexpr int64_t kMostMovesShown = 32;

int64_t bytes_moved(const plan::Plan& plan, std::span<const Tensor* const> buffers) {
  std::vector<int64_t> read(buffers.size());
  for (const plan::Move& move : plan.moves()) {
    for (const plan::Operand& source : move.sources) {
      read[source.buffer] += plan::distinct_bytes(move.shape, source);
    }
  }
  int64_t bytes = plan.bytes_written();
  for (size_t i = 0; i < buffers.size(); ++i) {
    bytes += std::min(read[i], plan::distinct_bytes(buffers[i]->shape(),
                                                    plan::Operand::of(0, buffers[i]->dtype(),
                                                                      buffers[i]->layout())));
  }
  return bytes;
}

/// With the dimension last that kernels take their vectors along.
plan::Move as_vectorized(plan::Move move) {
  if (move.expr.reduced_dims == 0 || !plan::reduces_columns(move)) return move;
  const auto rotate = [&](Dims& values) {
    std::rotate(values.begin(), values.end() - move.expr.reduced_dims, values.end());
  };
  rotate(move.shape);
  rotate(move.dst.strides_bytes);
  for (plan::Operand& source : move.sources) rotate(source.strides_bytes);
  return move;
}

std::vector<std::string> names_of(const Trace& trace, const TraceCall& call) {
  std::vector<std::string> names;
  const auto add = [&](std::string_view kind, size_t count) {
    for (size_t i = 0; i < count; ++i) names.push_back(fmt::format("{} {}", kind, i));
  };
  add("input", call.inputs.size());
  add("captured", trace.captured.size());
  for (const int input : trace.written) names.push_back(fmt::format("input {}", input));
  add("viewed value", trace.shared.size());
  add("result", trace.results.size());
  add("temporary", trace.temporaries.size());
  return names;
}

std::string describe(const plan::Move& move, const plan::MoveWidths& widths,
                     FunctionRef<std::string(int buffer)> name_of) {
  std::string text = fmt::format("  {} over {}", plan::action_of(move), to_string(move.shape));
  if (const int reduced = move.expr.reduced_dims; reduced > 0) {
    text += fmt::format(", reducing the last {}",
                        reduced == 1 ? "dimension" : fmt::format("{} dimensions", reduced));
  } else if (widths.head + widths.tail > 0) {
    text += fmt::format(", peeling a head of {} and a tail of {}", widths.head, widths.tail);
  }
  for (size_t i = 0; i < widths.operands.size(); ++i) {
    const plan::OperandWidth width = widths.operands[i];
    const plan::Operand& operand = i == 0 ? move.dst : move.sources[i - 1];
    text +=
        fmt::format("\n    {} {}{}: width {}, limited by {}{}", i == 0 ? "store" : "load ",
                    name_of(operand.buffer),
                    operand.offset_bytes == 0
                        ? ""
                        : fmt::format(" at {:+}", operand.offset_bytes / itemsize(operand.dtype)),
                    width.elements, to_string(width.limit),
                    i > 0 && width.can_shift() ? "; can be shifted" : "");
  }
  return text + "\n";
}

}  // namespace

Explanation explain_trace(const Trace& trace, const TraceCall& call) {
  // New tensors get aligned addresses that no memory has.
  uintptr_t next_address = uintptr_t{1} << 60;
  const std::vector<Tensor> tensors =
      tensors_of(trace, call, [&](const Layout& layout, DType dtype) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        Tensor tensor = Tensor::wrap(reinterpret_cast<void*>(next_address), layout.shape(), dtype,
                                     {.strides = layout.strides()});
        if (tensor.numel() > 0)
          next_address += round_up((layout.max_offset() + 1) * itemsize(dtype), 64);
        return tensor;
      });
  const std::vector<std::string> names = names_of(trace, call);

  Explanation explanation;
  explanation.inner_extent = trace.inner_extent;
  std::string text;
  for (size_t i = 0; i < trace.temporaries.size(); ++i) {
    const plan::Temporary& temporary = trace.temporaries[i];
    text += fmt::format("temporary {}, {} {}, is materialized: {}\n", i, to_string(temporary.dtype),
                        to_string(temporary.shape), temporary.reason);
  }
  for (const Trace::Pass& pass : trace.passes) {
    std::vector<const Tensor*> buffers;
    std::vector<int64_t> addresses;
    addresses.reserve(pass.tensors.size());
    for (const int number : pass.tensors) {
      addresses.push_back(
          reinterpret_cast<int64_t>(buffers.emplace_back(&tensors[number])->data_ptr()));
    }
    const runtime::Hazards hazards =
        runtime::find_hazards(call.op, pass.plan, {buffers, pass.num_outputs});
    if (hazards.is_identity) continue;
    text += fmt::format("pass {}:\n", ++explanation.passes);
    for (const plan::Move& move : pass.plan.moves()) {
      const plan::MoveWidths widths = plan::analyze_widths(as_vectorized(move), addresses);
      std::vector<int64_t>& elements = explanation.widths.emplace_back();
      for (const plan::OperandWidth width : widths.operands) elements.push_back(width.elements);
      if (++explanation.moves <= kMostMovesShown) {
        text += describe(move, widths, [&](int buffer) { return names[pass.tensors[buffer]]; });
      }
    }
    explanation.bytes += bytes_moved(pass.plan, buffers);
    if (!hazards.endangered.empty()) {
      const std::vector<plan::Place> places(buffers.size());
      explanation.bytes +=
          2 * plan::stage(pass.plan, hazards.endangered, places).to_scratch.bytes_written();
      text += fmt::format(
          "pass {}: copies those results into place; they are materialized first because they "
          "overlap an input\n",
          ++explanation.passes);
    }
  }
  if (explanation.moves > kMostMovesShown) {
    text += fmt::format("and {} more moves\n", explanation.moves - kMostMovesShown);
  }
  explanation.launches = explanation.passes;
  explanation.text =
      fmt::format("passes {}, moves {}, launches {}, bytes {}, contiguous inner extent {}\n{}",
                  explanation.passes, explanation.moves, explanation.launches, explanation.bytes,
                  explanation.inner_extent, text);
  explanation.text.pop_back();
  return explanation;
}

}  // namespace restride::ops
