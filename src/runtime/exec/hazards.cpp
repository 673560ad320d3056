#include "runtime/exec/hazards.h"

#include <algorithm>

#include "core/check.h"
#include "core/small_buffer.h"
#include "plan/move/overlap.h"

namespace restride::runtime {
namespace {

struct Extent {
  int64_t begin;
  int64_t end;
  size_t buffer;
  /// In the sorted list.
  size_t next_output;
};

plan::Footprint footprint(const Tensor& tensor) {
  return {reinterpret_cast<int64_t>(tensor.data_ptr()), &tensor.layout(), itemsize(tensor.dtype())};
}

Extent extent_of(const Tensor& tensor, size_t buffer) {
  const auto [address, layout, size] = footprint(tensor);
  return {address + (layout->min_offset() - layout->offset()) * size,
          address + (layout->max_offset() - layout->offset() + 1) * size, buffer, 0};
}

void check_writable(std::string_view op, const Tensor& output) {
  RESTRIDE_CHECK(!output.read_only(), "{}: the destination is read-only", op);
  const plan::Overlap found = plan::self_overlap(output.layout());
  RESTRIDE_CHECK(
      found == plan::Overlap::kNo,
      "{}: the destination, of shape {} and strides {}, {} itself; each element needs "
      "an address of its own",
      op, to_string(output.shape()), to_string(output.strides()),
      found == plan::Overlap::kYes ? "overlaps" : "is too tangled to tell whether it overlaps");
}

bool reads_in_place(const plan::Move& move, const plan::Operand& source, Buffers buffers) {
  const auto address = [&](const plan::Operand& operand) {
    return footprint(*buffers.tensors[operand.buffer]).address + operand.offset_bytes;
  };
  return address(source) == address(move.dst) && source.dtype == move.dst.dtype &&
         source.strides_bytes == move.dst.strides_bytes;
}

/// For each buffer, whether a move reads it anywhere but just where it writes the result. Among
/// several moves, backends let only formulas do that.
std::vector<bool> read_elsewhere(const plan::Plan& plan, Buffers buffers) {
  std::vector<bool> flags(buffers.tensors.size());
  for (const plan::Move& move : plan.moves()) {
    for (const plan::Operand& source : move.sources) {
      if ((plan.moves().size() > 1 && !move.expr.formula) || !reads_in_place(move, source, buffers))
        flags[source.buffer] = true;
    }
  }
  return flags;
}

}  // namespace

bool may_overlap(const Tensor& a, const Tensor& b) {
  return a.numel() > 0 && b.numel() > 0 &&
         plan::overlap(footprint(a), footprint(b)) != plan::Overlap::kNo;
}

void find_overlaps(Buffers buffers, FunctionRef<void(size_t, size_t)> visit) {
  SmallBuffer<Extent> storage(buffers.tensors.size());
  size_t count = 0;
  for (size_t i = 0; i < buffers.tensors.size(); ++i) {
    if (buffers.tensors[i]->numel() > 0) storage[count++] = extent_of(*buffers.tensors[i], i);
  }
  const std::span<Extent> extents = storage.span().first(count);
  if (buffers.num_outputs == 1) {  // the usual case needs no order
    for (size_t i = 1; i < count && extents[0].buffer == 0; ++i) {
      if (extents[i].begin < extents[0].end && extents[0].begin < extents[i].end &&
          may_overlap(*buffers.tensors[0], *buffers.tensors[extents[i].buffer])) {
        visit(0, extents[i].buffer);
      }
    }
    return;
  }
  std::ranges::sort(extents, {}, &Extent::begin);
  for (size_t i = count, next = count; i-- > 0;) {
    extents[i].next_output = next;
    if (extents[i].buffer < buffers.num_outputs) next = i;
  }
  for (size_t i = 0; i < count; ++i) {
    // Inputs may overlap each other, and there may be many.
    const auto after = [&](size_t j) {
      return extents[i].buffer < buffers.num_outputs ? j + 1 : extents[j].next_output;
    };
    for (size_t j = after(i); j < count && extents[j].begin < extents[i].end; j = after(j)) {
      const auto [output, other] = std::minmax(extents[i].buffer, extents[j].buffer);
      if (may_overlap(*buffers.tensors[output], *buffers.tensors[other])) visit(output, other);
    }
  }
}

Hazards find_hazards(std::string_view op, const plan::Plan& plan, Buffers buffers) {
  for (size_t i = 0; i < buffers.num_outputs; ++i) check_writable(op, *buffers.tensors[i]);
  Hazards hazards;
  std::vector<bool> is_read_elsewhere;
  find_overlaps(buffers, [&](size_t output, size_t other) {
    RESTRIDE_CHECK(other >= buffers.num_outputs,
                   "{}: outputs {} and {} share memory; each output needs its own", op, output,
                   other);
    if (is_read_elsewhere.empty()) is_read_elsewhere = read_elsewhere(plan, buffers);
    if (is_read_elsewhere[other]) {
      hazards.endangered.resize(buffers.tensors.size());
      hazards.endangered[other] = true;
    } else if (plan.moves().size() == 1) {
      const plan::Move& move = plan.moves().front();
      hazards.is_identity |=
          move.is_plain_copy() && static_cast<size_t>(move.sources[0].buffer) == other;
    }
  });
  return hazards;
}

}  // namespace restride::runtime
