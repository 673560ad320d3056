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
};

plan::Footprint footprint(const Tensor& tensor) {
  return {reinterpret_cast<int64_t>(tensor.data_ptr()), &tensor.layout(), itemsize(tensor.dtype())};
}

Extent extent_of(const Tensor& tensor, size_t buffer) {
  const auto [address, layout, size] = footprint(tensor);
  return {address + (layout->min_offset() - layout->offset()) * size,
          address + (layout->max_offset() - layout->offset() + 1) * size, buffer};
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

/// Whether the plan's only move reads each element of `input` just where it writes the result.
bool is_elementwise_in_place(const plan::Plan& plan, Buffers buffers, size_t input) {
  if (plan.moves().size() != 1) return false;
  const plan::Move& move = plan.moves().front();
  const auto address = [&](const plan::Operand& operand) {
    return footprint(*buffers.tensors[operand.buffer]).address + operand.offset_bytes;
  };
  return std::ranges::all_of(move.sources, [&](const plan::Operand& source) {
    return static_cast<size_t>(source.buffer) != input ||
           (address(source) == address(move.dst) && source.dtype == move.dst.dtype &&
            source.strides_bytes == move.dst.strides_bytes);
  });
}

}  // namespace

bool may_overlap(const Tensor& a, const Tensor& b) {
  return a.numel() > 0 && b.numel() > 0 &&
         plan::overlap(footprint(a), footprint(b)) != plan::Overlap::kNo;
}

Hazards find_hazards(std::string_view op, const plan::Plan& plan, Buffers buffers) {
  SmallBuffer<Extent> storage(buffers.tensors.size());
  size_t count = 0;
  for (size_t i = 0; i < buffers.tensors.size(); ++i) {
    if (i < buffers.num_outputs) check_writable(op, *buffers.tensors[i]);
    if (buffers.tensors[i]->numel() > 0) storage[count++] = extent_of(*buffers.tensors[i], i);
  }
  const std::span<Extent> extents = storage.span().first(count);
  std::ranges::sort(extents, {}, &Extent::begin);

  Hazards hazards;
  for (size_t i = 0; i < count; ++i) {
    for (size_t j = i + 1; j < count && extents[j].begin < extents[i].end; ++j) {
      const auto [output, other] = std::minmax(extents[i].buffer, extents[j].buffer);
      if (output >= buffers.num_outputs ||
          plan::overlap(footprint(*buffers.tensors[output]), footprint(*buffers.tensors[other])) ==
              plan::Overlap::kNo) {
        continue;
      }
      RESTRIDE_CHECK(other >= buffers.num_outputs,
                     "{}: outputs {} and {} share memory; each output needs its own", op, output,
                     other);
      if (is_elementwise_in_place(plan, buffers, other)) {
        const plan::Move& move = plan.moves().front();
        hazards.is_identity |=
            move.is_plain_copy() && static_cast<size_t>(move.sources[0].buffer) == other;
      } else {
        hazards.endangered.resize(buffers.tensors.size());
        hazards.endangered[other] = true;
      }
    }
  }
  return hazards;
}

}  // namespace restride::runtime
