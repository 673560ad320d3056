// Tells quickly whether the tensors of a state are still where they were.

#include <unordered_set>

#include "binding/checkpoint/conversions.h"
#include "binding/distributed/dist_tensor.h"
#include "binding/runtime/interop/torch/torch_tensors.h"

namespace restride::python {
namespace {

/// Goes through dicts, lists, modules and DTensors. A PyTorch tensor counts by its memory, and
/// anything else by its identity.
class Fingerprint {
 public:
  Fingerprint(nb::handle module_type, bool notes_addresses) : module_type_(module_type), notes_addresses_(notes_addresses) {}

  /// False if something cannot be followed.
  bool add(nb::handle value, int depth) {
    constexpr int kMostDepth = 200;
    if (is_torch(value)) return add_tensor(value);
    if (depth == kMostDepth) return false;
    if (PyDict_Check(value.ptr())) {
      mix(PyDict_Size(value.ptr()));
      PyObject* key = nullptr;
      PyObject* entry = nullptr;
      for (Py_ssize_t at = 0; PyDict_Next(value.ptr(), &at, &key, &entry) != 0;) {
        mix(nb::hash(key));
        if (!add(entry, depth + 1)) return false;
      }
      return true;
    }
    if (PyList_Check(value.ptr())) {
      const auto list = nb::borrow<nb::list>(value);
      return std::all_of(list.begin(), list.end(), [&](nb::handle entry) { return add(entry, depth + 1); });
    }
    if (!module_type_.is_none() && nb::isinstance(value, module_type_)) {
      return std::ranges::all_of(members_, [&](nb::handle name) { return add(value.attr(name), depth + 1); });
    }
    mix(reinterpret_cast<intptr_t>(value.ptr()));
    if (nb::isinstance<PyDistTensor>(value)) return !nb::cast<const PyDistTensor&>(value).has_changed();
    if (nb::isinstance<Tensor>(value)) return nb::cast<const Tensor&>(value).storage()->is_intact();
    return !nb::hasattr(value, "keys");
  }

  bool has_seen(nb::handle tensor) const {
    const std::optional<TorchPlace> place = place_of(tensor);
    return place && (place->data == nullptr || addresses_.contains(place->data));
  }
  uint64_t hash() const { return hash_; }

 private:
  bool add_tensor(nb::handle tensor) {
    if (!tensor.type().is(latest_type_)) {
      latest_type_ = tensor.type();
      is_wrapper_ = nb::hasattr(latest_type_, local_);
    }
    const std::optional<TorchPlace> place = is_wrapper_ ? place_of_local(tensor) : place_of(tensor);
    if (!place) return false;
    mix(reinterpret_cast<intptr_t>(place->data));
    for (const int32_t word : place->device_and_dtype) mix(word);
    for (const int64_t size : place->shape) mix(size);
    for (const int64_t stride : place->strides) mix(stride);
    if (notes_addresses_) addresses_.insert(place->data);
    return true;
  }

  std::optional<TorchPlace> place_of_local(nb::handle tensor) const {
    const nb::object local = tensor.attr(local_);
    return is_torch(local) ? place_of(local) : std::nullopt;
  }

  void mix(int64_t word) { hash_ = (hash_ ^ static_cast<uint64_t>(word)) * 0x9E3779B97F4A7C15ULL + (hash_ >> 32); }

  static nb::object interned(const char* name) { return own(PyUnicode_InternFromString(name)); }

  nb::handle module_type_;
  bool notes_addresses_;
  nb::object local_ = interned("_local_tensor");
  std::array<nb::object, 3> members_ = {interned("_parameters"), interned("_buffers"), interned("_modules")};
  nb::handle latest_type_;
  bool is_wrapper_ = false;
  uint64_t hash_ = 0;
  std::unordered_set<const void*> addresses_;
};

}  // namespace

void bind_fingerprint(nb::module_& internal) {
  using nb::literals::operator""_a;
  internal.def(
      "fingerprint",
      [](nb::handle state, nb::handle module_type, const nb::list& used) -> std::optional<uint64_t> {
        Fingerprint print(module_type, used.size() > 0);
        const bool is_known = print.add(state, 0) && std::all_of(used.begin(), used.end(), [&](nb::handle tensor) { return print.has_seen(tensor); });
        return is_known ? std::optional(print.hash()) : std::nullopt;
      },
      "state"_a, "module_type"_a.none(), "used"_a,
      "None unless the state can be followed, and has the memory of all the PyTorch tensors in `used`.");
}

}  // namespace restride::python
