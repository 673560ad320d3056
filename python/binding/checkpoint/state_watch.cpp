// Tells quickly whether the tensors of a state are still where they were.

#include <deque>
#include <unordered_set>

#include "binding/checkpoint/conversions.h"
#include "binding/distributed/dist_tensor.h"
#include "binding/runtime/interop/torch/torch_fields.h"
#include "binding/runtime/interop/torch/torch_tensors.h"
#include "runtime/device/thread_pool.h"

namespace restride::python {
namespace {

/// Follows dicts, lists, modules and DTensors. A PyTorch tensor counts by its memory, and anything
/// else by its identity.
class StateWatch {
 public:
  /// `used` are the PyTorch tensors that were collected. One that the state does not hold was made
  /// for that call, and so is new each time.
  StateWatch(nb::handle state, nb::handle module_type, const nb::list& used) {
    add(state, module_type, 0);
    std::unordered_set<const void*> storages;
    for (const TensorWatch& tensor : tensors_) storages.insert(tensor.storage());
    for (const nb::handle tensor : used) {
      const std::optional<TensorWatch> own = TensorWatch::of(tensor);
      is_complete_ = is_complete_ && own && storages.contains(own->storage());
    }
  }

  bool is_complete() const { return is_complete_; }

  /// `will_write` tells autograd about the tensors that have not, in the same pass.
  bool has_changed(bool will_write) const {
    const auto is_rebound = [](const Member& own) {
      return !own.module.attr(own.name).is(own.value);
    };
    if (std::ranges::any_of(members_, is_rebound) ||
        std::ranges::any_of(containers_, &Container::has_changed) ||
        std::ranges::any_of(others_, has_lost_memory)) {
      return true;
    }
    std::atomic<bool> has_moved = false;
    for_each_tensor([&](const TensorWatch& tensor) {
      if (tensor.has_changed()) {
        has_moved = true;
      } else if (will_write) {
        tensor.increment_version();
      }
    });
    return has_moved || !is_complete_;
  }

 private:
  struct Container {
    bool has_changed() const {
      size_t count = 0;
      const bool is_same = for_each_entry(object, [&](PyObject* key, PyObject* value) {
        const size_t i = count++;
        return i < entries.size() && entries[i].first.ptr() == key && entries[i].second == value;
      });
      return !is_same || count != entries.size();
    }

    nb::object object;
    /// It holds no value, so that a tensor's memory can go when the user drops it.
    std::vector<std::pair<nb::object, PyObject*>> entries{};
  };
  struct Member {
    nb::object module;
    nb::object name;
    nb::object value;
  };

  /// Until `visit` gives false. A list's keys are null.
  template <class Visit>
  static bool for_each_entry(nb::handle container, const Visit& visit) {
    if (PyList_Check(container.ptr())) {
      const auto list = nb::borrow<nb::list>(container);
      return std::all_of(list.begin(), list.end(),
                         [&](nb::handle value) { return visit(nullptr, value.ptr()); });
    }
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(container.ptr(), &at, &key, &value) != 0;) {
      if (!visit(key, value)) return false;
    }
    return true;
  }

  static bool has_lost_memory(const nb::object& value) {
    if (nb::isinstance<PyDistTensor>(value))
      return nb::cast<const PyDistTensor&>(value).has_changed();
    return nb::isinstance<Tensor>(value) && !nb::cast<const Tensor&>(value).storage()->is_intact();
  }

  /// Their fields are scattered, so waiting for memory is all that this costs.
  template <class Visit>
  void for_each_tensor(const Visit& visit) const {
    constexpr int64_t kAhead = 8;
    runtime::parallel_for(std::ssize(tensors_), 2048, [&](runtime::RangeSource& ranges) {
      for (Interval range = ranges.next(); !range.empty(); range = ranges.next()) {
        for (int64_t i = range.begin; i < range.end; ++i) {
          if (i + kAhead < range.end) tensors_[i + kAhead].prefetch();
          visit(tensors_[i]);
        }
      }
    });
  }

  void add(nb::handle value, nb::handle module_type, int depth) {
    constexpr int kMostDepth = 200;
    if (is_torch(value)) {
      const std::optional<TensorWatch> watch = TensorWatch::of(value);
      if (watch) tensors_.push_back(*watch);
      is_complete_ = is_complete_ && watch;
    } else if (depth == kMostDepth) {
      is_complete_ = false;
    } else if (PyDict_Check(value.ptr()) || PyList_Check(value.ptr())) {
      Container& own = containers_.emplace_back(Container{nb::borrow(value)});
      for_each_entry(value, [&](PyObject* key, PyObject* entry) {
        own.entries.emplace_back(nb::borrow(key), entry);
        add(entry, module_type, depth + 1);
        return true;
      });
    } else if (!module_type.is_none() && nb::isinstance(value, module_type)) {
      for (const char* name : {"_parameters", "_buffers", "_modules"}) {
        members_.push_back(
            {nb::borrow(value), own(PyUnicode_InternFromString(name)), value.attr(name)});
        add(value.attr(name), module_type, depth + 1);
      }
    } else {
      others_.push_back(nb::borrow(value));
      // Another kind of mapping, or an object that makes its state dict, may change unseen.
      is_complete_ =
          is_complete_ && !nb::hasattr(value, "keys") && !nb::hasattr(value, "state_dict");
    }
  }

  bool is_complete_ = true;
  std::deque<Container> containers_;
  std::vector<Member> members_;
  std::vector<nb::object> others_;
  std::vector<TensorWatch> tensors_;
};

}  // namespace

void bind_state_watch(nb::module_& internal) {
  using nb::literals::operator""_a;
  nb::class_<StateWatch>(internal, "StateWatch")
      .def(nb::init<nb::handle, nb::handle, const nb::list&>(), "state"_a, "module_type"_a.none(),
           "used"_a)
      .def_prop_ro("is_complete", &StateWatch::is_complete)
      .def("has_changed", &StateWatch::has_changed, "will_write"_a);
}

}  // namespace restride::python
