#pragma once

#include "comm/exchange_program.h"
#include "comm/fabric.h"
#include "comm/peers.h"

namespace restride {

/// Runs exchanges that the ranks have agreed on, in one device's memory, on its current stream.
/// Each is complete on return, which lets a lost peer be an error and not a hang.
class DeviceExchange {
 public:
  /// Waits until the fabric has connected. Throws DeviceError if it cannot.
  DeviceExchange(std::string_view op, Peers& peers, Device device,
                 FunctionRef<std::unique_ptr<Fabric>()> start);

  Device device() const { return device_; }
  const std::string& name() const { return name_; }

  /// Whether the fabric's own collective gives what ours would, but for the order of a reduction.
  /// The answer is the same on all ranks.
  static bool is_native(const Collective& call, int size);

  /// `program` is direct.
  void run(std::string_view op, const ExchangeProgram& program,
           std::span<const Tensor* const> tensors);
  /// `out` is null on a rank that gets nothing.
  void run_native(const Collective& call, const Tensor* out);

 private:
  void on_stream(std::string_view op, std::span<const Tensor* const> tensors,
                 FunctionRef<void(Queue& queue)> enqueue);
  void run_step(std::string_view op, const CompiledPhase& phase, const CompiledStep& step,
                std::span<const Tensor* const> tensors, Queue& queue);
  /// Calls the fabric, and waits until that is on the stream.
  void submit(std::string_view op, FunctionRef<void()> call);
  void wait_until(std::string_view op, FunctionRef<bool()> is_done);

  Peers& peers_;
  Device device_;
  std::shared_ptr<Runtime> runtime_;
  std::unique_ptr<Fabric> fabric_;
  std::string name_;
};

}  // namespace restride
