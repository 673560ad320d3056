#include "plan/move/vector_width.h"

#include <algorithm>
#include <array>

namespace restride::plan {
namespace {

/// Of the box that is left when each row loses its head and tail.
OperandWidth width_of(Dims shape, const Operand& operand, int64_t address, int64_t head,
                      int64_t tail, int64_t vector_bytes) {
  const InnerAccess access = inner_access(shape, operand);
  if (access == InnerAccess::kBroadcast) return {1, WidthLimit::kBroadcast};
  if (access == InnerAccess::kStrided) return {1, WidthLimit::kInnerStride};
  const int64_t size = itemsize(operand.dtype);
  shape.back() -= head + tail;
  address += operand.offset_bytes + head * size;
  // An operand's run may go on across dimensions that the others keep apart.
  int outer = shape.size() - 1;
  int64_t run = shape[outer--];
  while (outer >= 0 && head + tail == 0 && operand.strides_bytes[outer] == run * size) {
    run *= shape[outer--];
  }
  int64_t width = 1;
  for (; 2 * width * size <= vector_bytes; width *= 2) {
    const int64_t bytes = 2 * width * size;
    if (run % (2 * width) != 0) return {width, WidthLimit::kRunLength};
    if (address % bytes != 0) return {width, WidthLimit::kAddress};
    for (int d = 0; d <= outer; ++d) {
      if (operand.strides_bytes[d] % bytes != 0) return {width, WidthLimit::kOuterStride};
    }
  }
  return {width, WidthLimit::kVectorSize};
}

/// Stores come first, because loads can be shifted into place.
std::pair<int64_t, int64_t> merit(const MoveWidths& widths) {
  int64_t total = 0;
  for (const OperandWidth operand : widths.operands) total += operand.elements;
  return {widths.operands[0].elements, total};
}

}  // namespace

InnerAccess inner_access(const Dims& shape, const Operand& operand) {
  const int64_t stride = operand.strides_bytes.back();
  if (stride == itemsize(operand.dtype) || shape.back() == 1) return InnerAccess::kConsecutive;
  return stride == 0 ? InnerAccess::kBroadcast : InnerAccess::kStrided;
}

std::string_view to_string(WidthLimit limit) {
  constexpr std::array<std::string_view, 6> kNames = {"the vector size",  "a broadcast",
                                                      "its inner stride", "its run length",
                                                      "its address",      "an outer stride"};
  return kNames.at(static_cast<size_t>(limit));
}

MoveWidths analyze_widths(const Move& move, std::span<const int64_t> addresses,
                          int64_t vector_bytes) {
  std::vector<const Operand*> operands = {&move.dst};
  for (const Operand& source : move.sources) operands.push_back(&source);
  const auto peeled = [&](int64_t head, int64_t tail) {
    MoveWidths widths{head, tail, {}};
    for (const Operand* operand : operands) {
      widths.operands.push_back(
          width_of(move.shape, *operand, addresses[operand->buffer], head, tail, vector_bytes));
    }
    return widths;
  };
  int64_t lanes = 1;
  for (const Operand* operand : operands) {
    lanes = std::max(lanes, vector_bytes / itemsize(operand->dtype));
  }
  MoveWidths best = peeled(0, 0);
  const int64_t row = move.shape.back();
  // In a shorter row, most of the elements could end up peeled.
  for (int64_t head = 0; head < lanes && row >= 4 * lanes; ++head) {
    MoveWidths candidate = peeled(head, (row - head) % lanes);
    if (merit(candidate) > merit(best)) best = std::move(candidate);
  }
  return best;
}

}  // namespace restride::plan
