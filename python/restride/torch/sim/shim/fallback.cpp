// Every other op: PyTorch's CPU kernel runs on CPU tensors that alias the device's memory.
// PyTorch's own fallback copies to the host and back, and those waits would hide races.

#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <c10/core/CPUAllocator.h>

#include "shim.h"

namespace restride::shim {
namespace {

/// With the same dtype, shape, strides and lazy bits.
at::Tensor over(c10::Storage storage, const at::Tensor& like) {
  const c10::DispatchKeySet keys(storage.device_type() == kSim ? c10::DispatchKey::PrivateUse1
                                                               : c10::DispatchKey::CPU);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
  if (like.is_conj()) tensor._set_conj(true);
  if (like.is_neg()) tensor._set_neg(true);
  return tensor;
}

/// It owns the memory, in case a kernel holds on to it.
c10::Storage as_cpu_storage(const c10::Storage& storage) {
  c10::DataPtr data(
      storage.mutable_data(), new c10::Storage(storage),
      [](void* owner) { delete static_cast<c10::Storage*>(owner); }, c10::kCPU);
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data),
          c10::GetCPUAllocator(), storage.resizable()};
}

/// For Python that is about to run a CPU kernel on these tensors, which are on one device, as the
/// current stream's next work. Gives CPU tensors over their memory.
std::vector<at::Tensor> take_turn(at::TensorList reads, at::TensorList writes,
                                  std::string_view op) {
  std::vector<at::Tensor> aliases;
  std::vector<View> views;
  for (const at::TensorList tensors : {reads, writes}) {
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK(is_sim(tensor) && (views.empty() || tensor.device().index() == views[0].device),
                  "Expected all tensors to be on the same device, but found one on ",
                  tensor.device(), "! (when checking the arguments of ", op, ")");
      views.push_back(view_of(tensor));
      aliases.push_back(over(as_cpu_storage(tensor.storage()), tensor));
    }
  }
  const std::span<const View> all(views);
  bridge().take_turn(views.at(0).device, {op, all.first(reads.size()), all.subspan(reads.size())});
  return aliases;
}

/// A copy of an argument or result, with each tensor replaced.
template <class Convert>
c10::IValue with_tensors(const c10::IValue& value, const Convert& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, with_tensors(list.get(i), convert));
  return list;
}

/// A GPU takes these from the host too.
bool may_be_on_host(const c10::Argument& argument, const c10::IValue& value) {
  return value.isOptionalTensorList() || argument.name().ends_with("_lengths");
}

/// The schemas of the batch norms do not admit to it.
bool updates_statistics(const c10::FunctionSchema& schema, const c10::Argument& argument,
                        std::span<const c10::IValue> values) {
  if (!argument.name().starts_with("running_") || schema.name().ends_with("backward")) return false;
  const std::optional<int> training = schema.argumentIndexWithName("training");
  return training ? values[*training].toBool() : schema.name().ends_with("update_stats");
}

class CpuCall {
 public:
  explicit CpuCall(const c10::OperatorHandle& op) : op_(op) {}

  void run(torch::jit::Stack& stack) {
    const c10::FunctionSchema& schema = op_.schema();
    const size_t count = schema.arguments().size();
    const std::span<c10::IValue> values(stack.data() + stack.size() - count, count);
    find_device(values);
    for (size_t i = 0; i < count; ++i) {
      const c10::Argument& argument = schema.arguments()[i];
      const bool writes = is_written(argument) || updates_statistics(schema, argument, values);
      values[i] = lower(argument, values[i], writes);
    }
    bridge().take_turn(device_.index(), {short_name(op_), reads_, writes_});
    {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    }
    for (const Alias& alias : aliases_) {
      if (alias.is_written) follow_resizing(alias);
    }
    for (size_t i = stack.size() - schema.returns().size(); i < stack.size(); ++i) {
      stack[i] = with_tensors(stack[i], [&](const at::Tensor& result) { return lift(result); });
    }
    // As on a GPU, the host has waited for a value that it gets.
    if (op_.hasTag(at::Tag::data_dependent_output)) {
      bridge().synchronize_stream(bridge().current_stream(device_.index()));
    }
  }

 private:
  struct Alias {
    at::Tensor on_device;
    at::Tensor on_cpu;
    bool is_written = false;
  };
  struct Twin {
    c10::Storage on_device;
    c10::Storage on_cpu;
  };

  void find_device(std::span<const c10::IValue> values) {
    for (const c10::IValue& value : values) {
      if (value.isDevice() && value.toDevice().type() == kSim) {
        device_ = existing(value.toDevice());
      }
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        if (device_.is_cpu() && is_sim(tensor)) device_ = tensor.device();
      });
    }
    TORCH_CHECK(!device_.is_cpu(), "Expected a 'cpu' device type for generator but found 'sim'");
  }

  c10::IValue lower(const c10::Argument& argument, const c10::IValue& value, bool writes) {
    if (value.isDevice()) return c10::Device(c10::kCPU);
    if (value.isGenerator()) return engine_of(value.toGenerator());
    if (value.isNone() && argument.name() == "generator") {
      return engine_of(default_generator(device_.index()));
    }
    return with_tensors(value, [&](const at::Tensor& tensor) {
      if (tensor.is_cpu() && !writes && (tensor.dim() == 0 || may_be_on_host(argument, value))) {
        return tensor;
      }
      TORCH_CHECK(tensor.device() == device_,
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  device_, " and ", tensor.device(), "! (when checking argument ", argument.name(),
                  " of ", op_.operator_name().name, ")");
      if (tensor._is_zerotensor()) return tensor.to(c10::kCPU);
      (writes ? writes_ : reads_).push_back(view_of(tensor));
      return alias_of(tensor, writes);
    });
  }

  /// What shares a tensor or a storage on the device does so on the CPU, for the overlap checks.
  at::Tensor alias_of(const at::Tensor& tensor, bool writes) {
    for (Alias& alias : aliases_) {
      if (!alias.on_device.is_same(tensor)) continue;
      alias.is_written |= writes;
      return alias.on_cpu;
    }
    aliases_.push_back({tensor, over(twin_of(tensor.storage()), tensor), writes});
    return aliases_.back().on_cpu;
  }

  c10::Storage twin_of(const c10::Storage& storage) {
    for (const Twin& twin : twins_) {
      if (twin.on_device.is_alias_of(storage)) return twin.on_cpu;
    }
    twins_.push_back({storage, as_cpu_storage(storage)});
    return twins_.back().on_cpu;
  }

  /// The device's storage with these bytes, which are copied if the kernel allocated them.
  c10::Storage on_device(const c10::Storage& storage) {
    auto twin =
        std::ranges::find_if(twins_, [&](const Twin& t) { return t.on_cpu.is_alias_of(storage); });
    if (twin == twins_.end()) {
      twins_.push_back({new_storage(device_, storage.nbytes()), storage});
      twin = twins_.end() - 1;
    } else if (twin->on_device.nbytes() == storage.nbytes()) {
      return twin->on_device;
    } else {
      resize_storage(twin->on_device, storage.nbytes());
    }
    const auto size = static_cast<int64_t>(storage.nbytes());
    log_write(view_of_bytes(twin->on_device.data(), device_.index(), size));
    bridge().copy_bytes(twin->on_device.mutable_data(), storage.data(), size);
    return twin->on_device;
  }

  void log_write(const View& view) {
    bridge().extend_turn(device_.index(), {short_name(op_), {}, {&view, 1}});
  }

  void follow_resizing(const Alias& alias) {
    const at::Tensor& result = alias.on_cpu;
    c10::TensorImpl& own = *alias.on_device.unsafeGetTensorImpl();
    if (const c10::Storage storage = on_device(result.storage());
        !storage.is_alias_of(own.storage())) {
      own.set_storage_keep_dtype(storage);
    }
    if (own.is_conj() != result.is_conj()) own._set_conj(result.is_conj());
    if (own.sizes() == result.sizes() && own.strides() == result.strides() &&
        own.storage_offset() == result.storage_offset()) {
      return;
    }
    own.set_sizes_and_strides(result.sizes(), result.strides(), result.storage_offset());
    log_write(view_of(alias.on_device));
  }

  at::Tensor lift(const at::Tensor& result) {
    for (const Alias& alias : aliases_) {
      if (alias.on_cpu.is_same(result)) return alias.on_device;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(
        result.layout() == at::kStrided && !result.is_quantized() && !result.is_nested(),
        op_.operator_name().name, ": sim devices have no sparse, quantized or nested tensors");
    return over(on_device(result.storage()), result);
  }

  const c10::OperatorHandle& op_;
  c10::Device device_ = c10::kCPU;
  c10::SmallVector<Alias, 6> aliases_;
  c10::SmallVector<Twin, 6> twins_;
  c10::SmallVector<View, 4> reads_;
  c10::SmallVector<View, 4> writes_;
};

/// Without it, attention would take PyTorch's slow path for devices that it does not know.
int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                         std::optional<double> scale, bool is_grouped) {
  const auto stand_in = [](const at::Tensor& tensor) {
    const c10::Storage none(c10::Storage::use_byte_size_t(), 0, c10::GetCPUAllocator());
    return over(none, tensor).set_requires_grad(tensor.requires_grad());
  };
  using enum at::SDPBackend;
  const bool has_mask = mask && mask->defined();
  // A program that rules out the plain form has asked for a GPU's kernel.
  if (!at::globalContext().userEnabledMathSDP()) return static_cast<int64_t>(math);
  const int64_t choice =
      at::_fused_sdp_choice(stand_in(query), stand_in(key), stand_in(value),
                            has_mask ? std::optional(stand_in(*mask)) : std::nullopt, dropout,
                            is_causal, scale, is_grouped);
  if (choice == static_cast<int64_t>(math) || !query.unsafeGetTensorImpl()->is_python_dispatch()) {
    return choice;
  }
  // DTensor has rules only for a GPU's ops, which _composed.py serves. One broadcasts a mask, and
  // the other takes grouped heads.
  if (!has_mask) return static_cast<int64_t>(cudnn_attention);
  return static_cast<int64_t>(key.size(1) == query.size(1) ? efficient_attention : math);
}

}  // namespace

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  CpuCall(op).run(*stack);
}

void register_fallback(torch::Library& library, torch::Library& own) {
  own.def("take_turn(Tensor[] reads, Tensor[] writes, str op) -> Tensor[]", TORCH_FN(take_turn));
  sim_library("_").fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  // For other devices these have a slower decomposition, or a kernel that only raises.
  for (const char* op : {"convolution", "_convolution", "convolution_backward", "native_layer_norm",
                         "native_group_norm", "silu_backward", "mish_backward"}) {
    serve<run_on_cpu>(library, op);
  }
  // The out= forms of these would warn that they resize what the functional forms pass them.
  for (const char* op : {"mse_loss", "smooth_l1_loss"}) serve<run_on_cpu>(library, op);
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
}

}  // namespace restride::shim
