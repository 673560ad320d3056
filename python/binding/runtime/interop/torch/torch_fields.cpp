#include "binding/runtime/interop/torch/torch_fields.h"

#include <structmember.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <memory>

#include "binding/runtime/interop/torch/torch_tensors.h"

namespace restride::python {
namespace {

/// Beyond this many, sizes and strides lie elsewhere.
constexpr int kInlineDims = 5;
/// After a table of functions and the counts of references.
constexpr size_t kFirstMemberWord = 2;

/// Numbers of words. The GIL guards their first use.
struct TensorFields {
  /// In the Python object.
  size_t implementation = 0;
  // In c10::TensorImpl. The rank, sizes, strides, offset, count and dtype follow one another.
  size_t storage = 0;
  size_t autograd = 0;
  size_t version = 0;
  size_t rank = 0;
  size_t dtype = 0;
  size_t dispatch_keys = 0;
  // In c10::StorageImpl.
  size_t data = 0;
  size_t size_bytes = 0;
};

TensorFields word_of;
/// Among the dispatch keys.
uintptr_t lazy_keys = 0;
/// In the dtype's word, whose other bits are flags.
constexpr uintptr_t kDtypeAndDevice = 0xFF'FFFF'FFFF;

[[noreturn]] void refuse_layout() {
  fail<Error>("this PyTorch lays out its tensors in an unknown way");
}

uintptr_t number_in(const nb::object& value) { return nb::cast<uintptr_t>(value); }
const uintptr_t* words_at(uintptr_t address) { return std::bit_cast<const uintptr_t*>(address); }
const uintptr_t* words_of(nb::handle object) {
  return reinterpret_cast<const uintptr_t*>(object.ptr());
}

size_t find_word(const uintptr_t* words, size_t count, uintptr_t value) {
  const size_t found = std::find(words, words + count, value) - words;
  if (found == count) refuse_layout();
  return found;
}

/// Null for an inference tensor.
uint32_t* version_of(const uintptr_t* implementation) {
  const uintptr_t counter = implementation[word_of.version];
  return counter != 0 ? std::bit_cast<uint32_t*>(counter + kFirstMemberWord * sizeof(void*))
                      : nullptr;
}

void find_dispatch_keys(nb::handle probe, size_t word) {
  const auto keys_of = [&](nb::handle tensor) {
    const uintptr_t keys = static_cast<const uintptr_t*>(implementation_of(tensor))[word];
    const nb::object said = loaded_module("torch").attr("_C").attr("_dispatch_keys")(tensor);
    if (keys != number_in(said.attr("raw_repr")())) refuse_layout();
    return keys;
  };
  lazy_keys = keys_of(probe) ^ keys_of(probe.attr("conj")().attr("_neg_view")());
  if (std::popcount(lazy_keys) != 2) refuse_layout();
  word_of.dispatch_keys = word;
}

void find_fields() {
  using nb::literals::operator""_a;
  const nb::handle torch = loaded_module("torch");
  const nb::object mode = torch.attr("inference_mode")(false);
  mode.attr("__enter__")();
  const auto leave = [](const nb::object* entered) {
    entered->attr("__exit__")(nb::none(), nb::none(), nb::none());
  };
  const std::unique_ptr<const nb::object, decltype(leave)> entered(&mode, leave);
  const nb::object whole =
      torch.attr("empty")(1009, "dtype"_a = torch.attr("complex64"), "device"_a = "cpu");
  const nb::object probe =
      whole.attr("as_strided")(nb::make_tuple(13, 7), nb::make_tuple(11, 1), 101);
  const nb::object storage = probe.attr("untyped_storage")();
  const uintptr_t* const own = words_at(std::bit_cast<uintptr_t>(implementation_of(probe)));
  const uintptr_t* const memory = words_at(number_in(storage.attr("_cdata")));
  word_of.storage = find_word(own, 4, std::bit_cast<uintptr_t>(memory));
  word_of.rank = find_word(own, 12, 13) - 1;
  word_of.data = find_word(memory, 4, number_in(storage.attr("data_ptr")()));
  word_of.size_bytes = find_word(memory, 8, 1009 * size_t{8});
  word_of.autograd = word_of.storage + 1;
  word_of.version = word_of.storage + 3;
  const uintptr_t* const shape = own + word_of.rank;
  if (shape[0] != 2 || shape[1 + kInlineDims] != 11 || shape[1 + 2 * kInlineDims] != 101 ||
      shape[2 + 2 * kInlineDims] != 91 || version_of(own) == nullptr) {
    refuse_layout();
  }
  const uint32_t before = *version_of(own);
  probe.attr("zero_")();
  if (*version_of(own) != before + 1) refuse_layout();
  if (TorchFields(whole).has_autograd_state() ||
      !TorchFields(whole.attr("requires_grad_")()).has_autograd_state()) {
    refuse_layout();
  }
  const size_t dtype = word_of.rank + 3 + 2 * kInlineDims;
  find_dispatch_keys(probe, dtype + 1);
  // The dtype takes two bytes; then come the type and the index of a device, and that there is one.
  if ((own[dtype] & kDtypeAndDevice) >> 16 != 0x01FF00) refuse_layout();
  word_of.dtype = dtype;
}

}  // namespace

bool knows_fields() {
  static bool is_unknown = false;
  try {
    if (word_of.dtype == 0 && !is_unknown) find_fields();
  } catch (const Error&) {
    is_unknown = true;
  } catch (const nb::python_error& error) {
    // Inside a transform of torch.func, a new tensor has no memory to look at.
    if (!error.matches(PyExc_Exception)) throw;
  }
  return word_of.dtype != 0;
}

void* implementation_of(nb::handle tensor) {
  constexpr size_t kWords = sizeof(PyObject) / sizeof(void*) + 2;
  if (word_of.implementation == 0) {
    word_of.implementation = find_word(words_of(tensor), kWords, number_in(tensor.attr("_cdata")));
  }
  return std::bit_cast<void*>(words_of(tensor)[word_of.implementation]);
}

bool TorchFields::has_autograd_state() const { return words_[word_of.autograd] != 0; }

bool TorchFields::is_lazy() const { return (words_[word_of.dispatch_keys] & lazy_keys) != 0; }

bool TorchFields::is_like(TorchFields other) const {
  return words_[word_of.dispatch_keys] == other.words_[word_of.dispatch_keys] &&
         ((words_[word_of.dtype] ^ other.words_[word_of.dtype]) & kDtypeAndDevice) == 0 &&
         words_[word_of.rank] <= kInlineDims && words_[word_of.storage] != 0;
}

std::span<const int64_t> TorchFields::shape() const {
  return {reinterpret_cast<const int64_t*>(words_ + word_of.rank + 1), words_[word_of.rank]};
}

std::span<const int64_t> TorchFields::strides() const {
  return {shape().data() + kInlineDims, shape().size()};
}

std::optional<TensorWatch> TensorWatch::of(nb::handle tensor) {
  if (!knows_fields()) return std::nullopt;
  TensorWatch watch;
  nb::handle inner = tensor;
  static const nb::handle kLocal = PyUnicode_InternFromString("_local_tensor");
  // Unlike getattr, it raises nothing for the many types without it.
  if (PyObject* const slot = _PyType_Lookup(Py_TYPE(tensor.ptr()), kLocal.ptr())) {
    if (Py_TYPE(slot) != &PyMemberDescr_Type) return std::nullopt;
    watch.slot_ = reinterpret_cast<PyMemberDescrObject*>(slot)->d_member->offset / sizeof(void*);
    inner = std::bit_cast<PyObject*>(words_of(tensor)[watch.slot_]);
    if (!inner || !is_torch(inner)) return std::nullopt;
  }
  watch.outer_ = words_of(tensor);
  watch.inner_ = words_of(inner);
  watch.types_ = {Py_TYPE(tensor.ptr()), Py_TYPE(inner.ptr())};
  watch.implementation_ = static_cast<Words>(implementation_of(inner));
  watch.storage_ = words_at(watch.implementation_[word_of.storage]);
  if (watch.storage_ == nullptr || watch.implementation_[word_of.rank] > kInlineDims)
    return std::nullopt;
  watch.hash_ = watch.hash();
  return watch;
}

uint64_t TensorWatch::hash() const {
  uint64_t all = storage_[word_of.data];
  const auto mix = [&](uint64_t word) { all = (all ^ word) * 0x9E3779B97F4A7C15ULL + (all >> 32); };
  mix(storage_[word_of.size_bytes]);
  for (size_t word = word_of.rank; word <= word_of.dtype; ++word) mix(implementation_[word]);
  return all;
}

void TensorWatch::prefetch() const {
  for (const Words word :
       {outer_ + 1, outer_ + slot_, inner_ + 1, inner_ + word_of.implementation,
        implementation_ + word_of.storage, implementation_ + word_of.rank + kInlineDims,
        implementation_ + word_of.dtype, storage_ + word_of.data, storage_ + word_of.size_bytes}) {
    __builtin_prefetch(word);
  }
}

bool TensorWatch::has_changed() const {
  const auto type_of = [](Words object) {
    return reinterpret_cast<const PyObject*>(object)->ob_type;
  };
  // Each is known to be alive only once the one before it has been seen to point to it.
  return type_of(outer_) != types_[0] || (slot_ != 0 && words_at(outer_[slot_]) != inner_) ||
         type_of(inner_) != types_[1] ||
         words_at(inner_[word_of.implementation]) != implementation_ ||
         words_at(implementation_[word_of.storage]) != storage_ || hash() != hash_;
}

void TensorWatch::increment_version() const {
  if (uint32_t* const version = version_of(implementation_))
    std::atomic_ref(*version).fetch_add(1, std::memory_order_relaxed);
}

}  // namespace restride::python
