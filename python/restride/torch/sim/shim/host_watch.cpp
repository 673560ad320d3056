// Tells the checker of CPU ops on memory that a device may be using. Those never reach the device's
// dispatch key, so this observes all ops, from the first time that there is such memory.

#include <ATen/record_function.h>

#include <atomic>
#include <mutex>
#include <set>

#include "kernels.h"

namespace restride::shim {
namespace {

/// Pageable memory that a non-blocking copy writes to.
struct Loans {
  std::atomic<int64_t> count{0};
  std::mutex mutex;
  std::multiset<const c10::StorageImpl*> storages;
};

Loans& loans() {
  static auto* const all = new Loans;
  return *all;
}

/// The ops that an announced one calls are the same access.
thread_local bool is_inside_announced_op = false;

bool is_watched(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!impl.is_cpu() || !impl.has_storage() || impl.is_python_dispatch()) return false;
  if (bridge().is_pinned(
          impl.unsafe_storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get()))
    return true;
  if (loans().count == 0) return false;
  const std::scoped_lock lock(loans().mutex);
  return loans().storages.contains(impl.unsafe_storage().unsafeGetStorageImpl());
}

/// A composite op does so only through the ops that it calls.
bool touches_memory(const c10::OperatorHandle& op) {
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !is_written(result);
  };
  if (short_name(op) == "copy_") return true;
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && short_name(op) != "is_set_to" &&
         !op.hasTag(at::Tag::inplace_view) && std::ranges::none_of(op.schema().returns(), is_view);
}

std::unique_ptr<at::ObserverContext> before_op(const at::RecordFunction& call) {
  if (is_inside_announced_op) return nullptr;
  bool has_watched = false;
  bool has_sim = false;
  for (const c10::IValue& value : call.inputs()) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      has_sim |= is_sim(tensor);
      has_watched |= is_watched(tensor);
    });
  }
  if (!has_watched || has_sim || !call.operator_name()) return nullptr;
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findOp(*call.operator_name()).value();
  // This is the only op that numpy() and tolist() are sure to call.
  const bool exports = short_name(op) == "resolve_neg";
  if (!exports && !touches_memory(op)) return nullptr;

  std::vector<View> reads;
  std::vector<View> writes;
  for (size_t i = 0; i < call.inputs().size(); ++i) {
    for_each_tensor(call.inputs()[i], [&](const at::Tensor& tensor) {
      if (!is_watched(tensor)) return;
      (is_written(op.schema().arguments()[i]) ? writes : reads).push_back(view_of(tensor));
    });
  }
  bridge().announce({exports ? "numpy or tolist" : short_name(op), reads, writes});
  is_inside_announced_op = true;
  struct Announced : at::ObserverContext {};
  return std::make_unique<Announced>();
}

void after_op(const at::RecordFunction& /*call*/, at::ObserverContext* context) {
  if (context != nullptr) is_inside_announced_op = false;
}

/// For what reads a tensor through its address.
void read_on_host(const at::Tensor& tensor, std::string_view op) {
  if (!is_watched(tensor)) return;
  const View view = view_of(tensor);
  bridge().announce({op, {&view, 1}, {}});
}

}  // namespace

void register_host_watch(torch::Library& own) {
  own.def("read_on_host(Tensor tensor, str op) -> ()", TORCH_FN(read_on_host));
}

void watch_host() {
  [[maybe_unused]] static const at::CallbackHandle handle =
      at::addGlobalCallback(at::RecordFunctionCallback(before_op, after_op)
                                .needsInputs(true)
                                .scopes({at::RecordScope::FUNCTION}));
}

std::shared_ptr<void> lend_to_device(const at::Tensor& tensor) {
  watch_host();
  c10::StorageImpl* const storage = tensor.storage().unsafeGetStorageImpl();
  std::unique_lock lock(loans().mutex);
  const auto entry = loans().storages.insert(storage);
  ++loans().count;
  lock.unlock();
  return {storage, [entry, held = hold(tensor)](void*) mutable {
            {
              const std::scoped_lock erasing(loans().mutex);
              loans().storages.erase(entry);
              --loans().count;
            }
            held.reset();
          }};
}

}  // namespace restride::shim
