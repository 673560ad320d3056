#pragma once

// restride's simulated devices as PyTorch's PrivateUse1 device. restride.torch compiles these files
// on first use. They translate, and hold no policy.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "bridge.h"

namespace restride::shim {

inline constexpr c10::DeviceType kSim = c10::DeviceType::PrivateUse1;

Bridge& bridge();

inline bool is_sim(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == kSim;
}
inline StreamId id_of(const c10::Stream& stream) { return {stream.device_index(), stream.id()}; }

/// Valid while the tensor keeps its shape.
View view_of(const at::Tensor& tensor);
/// The same for a range of bytes; `size` outlives it.
View view_of_bytes(const void* data, int device, const int64_t& size);
/// kOpaque if restride cannot compute with it.
int dtype_code(at::ScalarType type);

/// Of an argument that is a tensor, or a list that may hold some.
template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) {
    if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor());
  }
}
inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}
/// "add" for aten::add.out.
std::string_view short_name(const c10::OperatorHandle& op);

/// Its kernels stay registered for good. The namespace "_" takes a fallback.
torch::Library& sim_library(const char* name_space,
                            c10::DispatchKey key = c10::DispatchKey::PrivateUse1);

using BoxedKernel = c10::KernelFunction::BoxedKernelFunction;
template <BoxedKernel* kKernel>
void serve(torch::Library& library, const char* op) {
  library.impl(op, torch::CppFunction::makeFromBoxedFunction<kKernel>());
}

// memory.cpp
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
c10::Storage new_storage(c10::Device device, size_t size_bytes);
/// Keeps what fits.
void resize_storage(const c10::Storage& storage, size_t size_bytes);

// generator.cpp
const at::Generator& default_generator(c10::DeviceIndex device);
at::Generator new_generator(c10::DeviceIndex device);
/// The CPU's generator that holds a sim generator's state.
const at::Generator& engine_of(const at::Generator& generator);

// fallback.cpp
/// Runs PyTorch's CPU kernel on the device's memory, in the current stream's turn.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// host_watch.cpp
/// From now on the checker hears of CPU ops on memory that a device may be using.
void watch_host();
/// Holds a host tensor's memory, which is such memory until the result is released.
std::shared_ptr<void> lend_to_device(const at::Tensor& tensor);

/// With its index. Throws if there is no such device, which a DeviceGuard alone may not.
c10::Device existing(c10::Device device);

void register_device();
/// `own` defines torch.ops._restride_sim, through which Python reaches the shim.
void register_memory(torch::Library& library, torch::Library& own);
void register_generators(torch::Library& own);
void register_host_watch(torch::Library& own);
void register_copies(torch::Library& library);
void register_arithmetic(torch::Library& library);
void register_fallback(torch::Library& library, torch::Library& own);
void register_autocast();

}  // namespace restride::shim
