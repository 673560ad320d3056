#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/check.h"

namespace restride::python {

namespace nb = nanobind;

/// Takes over the result of a C API call, or throws its error.
inline nb::object own(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

/// Keeps a Python object alive. It may be released on any thread, with or without the GIL.
std::shared_ptr<void> hold(nb::handle object);

/// A module that the program has imported already, or an invalid handle.
nb::handle loaded_module(const char* name);

/// From UTF-8 that may be damaged, as a file's name can be.
nb::str to_python(std::string_view text);

/// Raises TypeError: "`op`: `what` is a list; it must be `expected`".
[[noreturn]] void wrong_type(std::string_view op, std::string_view what, nb::handle value,
                             std::string_view expected);

class ReleaseGil {
 public:
  ReleaseGil() : state_(PyEval_SaveThread()) {}
  /// Keeps it if the work is so small that releasing it would take longer.
  explicit ReleaseGil(int64_t elements) : state_(elements > 4096 ? PyEval_SaveThread() : nullptr) {}
  ~ReleaseGil() {
    if (state_ != nullptr) reacquire(state_);
  }
  ReleaseGil(const ReleaseGil&) = delete;
  ReleaseGil& operator=(const ReleaseGil&) = delete;

 private:
  static void reacquire(PyThreadState* state);

  PyThreadState* state_;
};

void bind_tensor(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_dist(nb::module_& module);
void bind_checkpoints(nb::module_& module);

}  // namespace restride::python
