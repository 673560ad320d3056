#pragma once

// A *read* is a box of one of a sender's parts, as it is or in block FP8. Whichever side can reach
// the part turns it into a move.

#include <map>
#include <set>

#include "checkpoint/sync/conversation.h"
#include "core/box.h"
#include "distributed/group_streams.h"
#include "runtime/exec/held_plan.h"

namespace restride::checkpoint::weight_sync {

struct Read {
  /// Codes and scales are of blocks in the last two dimensions. Along each of those, the box is
  /// whole blocks, or one that is short.
  enum class Form : uint8_t { kValues, kCodes, kScales };

  int64_t part = 0;
  /// Of the box's first element in the part.
  Dims start;
  Dims shape;
  /// The part's dimension for each of `shape`, or -1 where that is 1.
  Dims dims;
  Form form = Form::kValues;

  /// The box, of a part that has this layout.
  Layout within(const Layout& layout) const;
  Dims result_shape() const;
};

/// A read, and where its result goes.
struct Task {
  int64_t rank = 0;
  DType part_dtype = DType::kUInt8;
  Read read;
  Tensor to;

  /// The narrower of the two.
  DType dtype_in_transit() const {
    return itemsize(to.dtype()) < itemsize(part_dtype) || read.form != Read::Form::kValues
               ? to.dtype()
               : part_dtype;
  }
  int64_t bytes_in_transit() const { return to.numel() * itemsize(dtype_in_transit()); }
  /// Into tasks of at most so many bytes in transit, or of one block. Scales are cut where their
  /// codes are.
  void split(int64_t most_bytes, FunctionRef<void(const Task&)> visit) const;
};

Json describe_read(const Read& read, DType result_dtype);
/// Refuses one that leaves its part.
std::pair<Read, DType> parse_read(const Message& message, const Json& described,
                                  std::span<const Tensor> parts);

inline Tensor with_layout(const Tensor& tensor, const Layout& layout) {
  return {tensor.storage(), layout, tensor.dtype()};
}
/// A row-major view of some of a byte tensor's memory.
Tensor view_in(const Tensor& bytes, int64_t offset_bytes, const Dims& shape, DType dtype);

using Plans = std::vector<runtime::HeldPlan>;

/// Gathers moves that may run at once, as one plan for each device.
class MoveBatch {
 public:
  /// `values` is the box of the read, on the device of `to`.
  void add(Read::Form form, const Tensor& to, const Tensor& values);
  void add_fill(const Tensor& to, const ElementBytes& value);
  /// `to` has the first dimensions of `values`, and gets the largest magnitude along the others. It
  /// may be in pinned memory.
  void add_largest(const Tensor& to, const Tensor& values);

  Plans compile(std::string_view op, std::optional<plan::Context> context = std::nullopt) &&;

 private:
  struct OnDevice {
    plan::Operand operand(const Tensor& tensor, const Layout& layout);

    std::vector<plan::Move> moves;
    std::vector<Tensor> tensors;
    std::map<const runtime::Storage*, int> buffers;
  };

  OnDevice& on(Device device) { return by_device_[{device.type, device.index}]; }
  const plan::Expr& quantizer(Read::Form form, DType from, DType to);

  std::map<std::pair<DeviceType, int>, OnDevice> by_device_;
  std::map<std::tuple<Read::Form, DType, DType>, plan::Expr> quantizers_;
};

/// Streams of one thread's own, one for each device.
class OwnStreams {
 public:
  void enqueue(std::span<const runtime::HeldPlan> plans);
  /// For all that has been enqueued.
  void wait();
  /// These two wait, and the first also if it throws.
  void run(std::span<const runtime::HeldPlan> plans);
  void copy(const Tensor& to, const Tensor& from);
  Tensor allocate(int64_t size_bytes, Device device);
  runtime::Queue& queue_on(Device device) { return streams_.on(device).state()->queue; }

 private:
  distributed::GroupStreams streams_;
  std::set<runtime::Queue*> busy_;
};

}  // namespace restride::checkpoint::weight_sync
