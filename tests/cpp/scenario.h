#pragma once

#include <algorithm>
#include <cstring>
#include <deque>

#include "guarded_buffer.h"
#include "reference.h"
#include "runtime/device/runtime.h"
#include "support.h"

namespace restride::test {

/// Where scenarios run.
struct Bench {
  std::shared_ptr<Runtime> runtime;
  /// The device cannot use the host's buffers as they are.
  bool needs_copies = false;
  /// Of the buffers that start at any byte, one in this many has misaligned elements.
  int64_t misaligns_one_in = 1;
};

/// Buffers and moves under construction. Outputs are added first.
class Scenario {
 public:
  Scenario(Random& random, const Bench& bench) : random_(random), bench_(bench) {}

  /// `slack_bytes` sets the alignment; by default the buffer often touches a guard page.
  Operand add(const Layout& layout, DType dtype,
              std::optional<int64_t> slack_bytes = std::nullopt) {
    const int64_t size = itemsize(dtype);
    const int64_t below = layout.numel() > 0 ? -layout.min_offset() : 0;
    const int64_t span = layout.numel() > 0 ? below + layout.max_offset() + 1 : 0;
    int64_t slack = slack_bytes.value_or(random_.one_in(2) ? 0 : random_.between(1, 64));
    if (!slack_bytes && !random_.one_in(bench_.misaligns_one_in)) slack -= slack % size;
    const GuardedBuffer& buffer = buffers_.emplace_back(
        span * size, slack, !slack_bytes && random_.one_in(2), random_.bits());
    tensors_.push_back(Tensor::wrap(buffer.data() + below * size, layout.shape(), dtype,
                                    {.strides = layout.strides()}));
    return Operand::of(static_cast<int>(tensors_.size()) - 1, dtype, layout);
  }

  std::byte* address(const Operand& operand) const {
    return static_cast<std::byte*>(tensors_[operand.buffer].data_ptr());
  }

  /// Whole numbers from 1 to 15, whose sums are exact in any order.
  Operand add_small_numbers(const Layout& layout, DType dtype) {
    Operand operand = add(layout, dtype);
    Dims index = Dims::filled(layout.ndim(), 0);
    do {
      std::memcpy(address(operand) + dot(index, operand.strides_bytes),
                  encode_element(dtype, random_.between(1, 15)).data(), itemsize(dtype));
    } while (next_index(index, layout.shape()));
    return operand;
  }

  /// Compares every byte of every buffer, guard bytes and inputs included.
  testing::AssertionResult matches_reference(size_t num_outputs = 1) {
    Runtime& runtime = *bench_.runtime;
    std::vector<std::pair<Tensor, Tensor>> mirrors;
    std::vector<std::vector<std::byte>> expected;
    std::vector<std::byte*> addresses;
    std::deque<Tensor> on_device;
    std::vector<const Tensor*> tensors;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const std::span<std::byte> bytes = buffers_[i].accessible();
      expected.emplace_back(bytes.begin(), bytes.end());
      addresses.push_back(expected[i].data() +
                          (static_cast<std::byte*>(tensors_[i].data_ptr()) - bytes.data()));
      const Tensor& host = tensors_[i];
      auto* data = static_cast<std::byte*>(host.data_ptr());
      if (bench_.needs_copies) {
        const auto& [original, mirror] = mirrors.emplace_back(mirror_of(bytes));
        data = static_cast<std::byte*>(mirror.copy_(original).data_ptr()) + (data - bytes.data());
      }
      tensors.push_back(&on_device.emplace_back(
          Tensor::wrap(data, host.shape(), host.dtype(),
                       {.strides = host.strides(), .device = {runtime.type()}})));
    }
    run_reference(moves, addresses);
    const auto plan = runtime.executor().compile(Plan(moves));
    runtime.executor().run({"test", {tensors, num_outputs}}, plan);
    synchronize(Device{runtime.type()});
    for (const auto& [original, mirror] : mirrors) original.copy_(mirror);
    const bool computes = std::ranges::any_of(
        moves, [](const Move& move) { return !move.sources.empty() && !move.is_plain_copy(); });
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const std::span<std::byte> actual = buffers_[i].accessible();
      if (std::memcmp(actual.data(), expected[i].data(), actual.size()) == 0) continue;
      if (computes && i < num_outputs) accept_other_nans(tensors_[i], addresses[i]);
      const auto wrong = std::ranges::mismatch(actual, expected[i]).in1;
      if (wrong == actual.end()) continue;
      return testing::AssertionFailure()
             << "buffer " << i << " differs at byte "
             << &*wrong - static_cast<std::byte*>(tensors_[i].data_ptr()) << "\n"
             << to_string(plan->plan) << plan->program->describe();
    }
    return testing::AssertionSuccess();
  }

  std::vector<Move> moves;

 private:
  /// An allocation of its own, so that a memory checker sees its ends.
  std::pair<Tensor, Tensor> mirror_of(std::span<std::byte> bytes) const {
    const Dims shape = {std::ssize(bytes)};
    const std::shared_ptr<Storage> memory = bench_.runtime->backend().allocate(0, shape[0]);
    return {Tensor::wrap(bytes.data(), shape, DType::kUInt8),
            Tensor::wrap(memory->data, shape, DType::kUInt8,
                         {.owner = memory, .device = memory->device})};
  }

  static void accept_other_nans(const Tensor& tensor, std::byte* expected) {
    const int64_t size = itemsize(tensor.dtype());
    Dims index = Dims::filled(tensor.ndim(), 0);
    do {
      const int64_t offset = dot(index, tensor.strides()) * size;
      const std::byte* actual = static_cast<std::byte*>(tensor.data_ptr()) + offset;
      if (same_value(tensor.dtype(), actual, expected + offset))
        std::memcpy(expected + offset, actual, size);
    } while (next_index(index, tensor.shape()));
  }

  Random& random_;
  const Bench& bench_;
  std::deque<GuardedBuffer> buffers_;
  std::vector<Tensor> tensors_;
};

}  // namespace restride::test
