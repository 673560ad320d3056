#include "binding/runtime/interop/torch/torch_storage.h"

#include <algorithm>
#include <unordered_map>

#include "core/system/fork_safe_mutex.h"
#include "core/system/process_wide.h"

namespace restride::python {
namespace {

/// The first members of c10::StorageImpl, after those of its base class.
struct StorageFields {
  void* data;
  void (*deleter)(void* context);
  void* context;
  int8_t device_type;
  int8_t device_index;
  int64_t size_bytes;
  bool size_is_symbolic;
  bool is_resizable;
};

void* address_in(const nb::object& number) { return PyLong_AsVoidPtr(number.ptr()); }

/// A new storage shows where the fields are, and that they are as declared.
size_t find_first_word() {
  constexpr int64_t kBytes = 40;
  constexpr size_t kMostBaseWords = 4;
  const nb::object probe = loaded_module("torch").attr("UntypedStorage")(kBytes);
  auto* const words = static_cast<void**>(address_in(probe.attr("_cdata")));
  void* const data = address_in(probe.attr("data_ptr")());
  const size_t first = std::find(words, words + kMostBaseWords, data) - words;
  auto& fields = *reinterpret_cast<StorageFields*>(words + first);
  if (first < kMostBaseWords && fields.context == data && fields.size_bytes == kBytes) {
    const bool before = std::exchange(fields.is_resizable, false);
    const bool has_followed = !nb::cast<bool>(probe.attr("resizable")());
    fields.is_resizable = before;
    if (before && has_followed) return first;
  }
  fail<Error>("this PyTorch lays out its storages in an unknown way");
}

StorageFields& fields_of(nb::handle storage) {
  static size_t first_word = 0;  // the GIL guards it
  if (first_word == 0) first_word = find_first_word();
  return *reinterpret_cast<StorageFields*>(static_cast<void**>(address_in(storage.attr("_cdata"))) +
                                           first_word);
}

/// For each storage whose deleter is `drop_share`, its share of the memory, by the context.
struct Shares {
  ForkSafeMutex mutex;
  std::unordered_multimap<void*, std::shared_ptr<void>> by_context;
};

Shares& shares() {
  return process_wide([] { return Shares(); });
}

void drop_share(void* context) {
  decltype(Shares::by_context)::node_type dropped;  // after the lock
  const std::scoped_lock lock(shares().mutex);
  dropped = shares().by_context.extract(context);
}

/// Makes a storage resizable again when the last guard goes.
class ResizeBan {
 public:
  ResizeBan(nb::handle storage, StorageFields& fields) : storage_(hold(storage)), fields_(fields) {
    if (counts()[&fields_]++ == 0) fields_.is_resizable = false;
  }
  ~ResizeBan() {
    if (Py_IsInitialized() == 0) return;
    const AcquireGil acquired;
    if (--counts()[&fields_] > 0) return;
    counts().erase(&fields_);
    fields_.is_resizable = true;
  }
  ResizeBan(const ResizeBan&) = delete;
  ResizeBan& operator=(const ResizeBan&) = delete;

  /// The GIL guards it.
  static std::unordered_map<StorageFields*, int64_t>& counts() {
    return process_wide([] { return std::unordered_map<StorageFields*, int64_t>(); });
  }

 private:
  std::shared_ptr<void> storage_;
  StorageFields& fields_;
};

/// Null for shared memory.
std::shared_ptr<void> co_own_memory(nb::handle storage) {
  StorageFields& fields = fields_of(storage);
  if (fields.deleter != drop_share) {
    if (nb::cast<bool>(storage.attr("is_shared")())) return nullptr;
    // This also ends copy-on-write, which PyTorch knows by its deleter too.
    storage.attr("data_ptr")();
  }
  if (fields.context == nullptr) return hold(storage);  // it does not own its memory
  const std::scoped_lock lock(shares().mutex);
  // The deleter stays ours for good: putting the first back would race with a resize.
  if (fields.deleter != drop_share) {
    const auto entry = shares().by_context.emplace(fields.context, nullptr);
    entry->second.reset(fields.context, [deleter = fields.deleter](void* context) {
      // That of a tensor from NumPy needs Python.
      if (Py_IsInitialized() != 0) deleter(context);
    });
    fields.deleter = drop_share;
  }
  const auto entry = shares().by_context.find(fields.context);
  return entry != shares().by_context.end() ? entry->second : nullptr;
}

}  // namespace

std::shared_ptr<void> keep_host_memory(nb::handle storage) {
  if (std::shared_ptr<void> share = co_own_memory(storage)) return share;
  if (std::shared_ptr<void> ban = forbid_resize(storage)) return ban;
  return hold(storage);
}

std::shared_ptr<void> forbid_resize(nb::handle storage) {
  StorageFields& fields = fields_of(storage);
  if (!fields.is_resizable && !ResizeBan::counts().contains(&fields)) return nullptr;
  return std::make_shared<ResizeBan>(storage, fields);
}

}  // namespace restride::python
