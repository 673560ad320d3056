#pragma once

// What every part of the binding needs: the GIL, object lifetimes, and the list of parts.

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "binding/runtime/annotated.h"
#include "binding/runtime/calling_line.h"
#include "core/check.h"
#include "runtime/device/runtime.h"

namespace restride::python {

namespace nb = nanobind;

/// Takes over the result of a C API call, or throws its error.
inline nb::object own(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

/// Keeps a Python object alive. It may be released on any thread, with or without the GIL.
std::shared_ptr<void> hold(nb::handle object);

/// For `atexit`. A destructor that gives up the GIL, as those of PyTorch's groups do, aborts the
/// process if Python shuts down meanwhile. So it waits for those, and other threads begin no more.
void finish_releases_at_exit();

/// A module that the program has imported already, or an invalid handle.
nb::handle loaded_module(const char* name);

/// From UTF-8 that may be damaged, as a file's name can be.
nb::str to_python(std::string_view text);

/// Raises TypeError: "`op`: `what` is a list; it must be `expected`".
[[noreturn]] void wrong_type(std::string_view op, std::string_view what, nb::handle value,
                             std::string_view expected);

inline constexpr int64_t kElementsUnderGil = 4096;

/// Around a call into the library. While there are devices, it also passes on the Python line, and
/// never keeps the GIL, because the call may wait for a Python function on a stream.
class ReleaseGil {
 public:
  /// Keeps it if the work is so small that releasing it would take longer.
  explicit ReleaseGil(int64_t elements = INT64_MAX) {
    if (runtime::Runtime::has_devices()) scope_.emplace(calling_line());
    if (scope_ || elements > kElementsUnderGil) state_ = PyEval_SaveThread();
  }
  ~ReleaseGil() {
    if (state_ != nullptr) reacquire(state_);
  }
  ReleaseGil(const ReleaseGil&) = delete;
  ReleaseGil& operator=(const ReleaseGil&) = delete;

 private:
  static void reacquire(PyThreadState* state);

  std::optional<runtime::CallScope> scope_;
  PyThreadState* state_ = nullptr;
};

template <class Work>
auto without_gil(const Work& work) {
  const ReleaseGil released;
  return work();
}

/// On any thread, whether or not it has the GIL already.
class AcquireGil {
 public:
  AcquireGil();
  ~AcquireGil() { PyGILState_Release(state_); }
  AcquireGil(const AcquireGil&) = delete;
  AcquireGil& operator=(const AcquireGil&) = delete;

 private:
  PyGILState_STATE state_;
};

/// With the GIL. Safe also on a thread of ours that is still in the call when Python shuts down.
nb::object call_on_any_thread(nb::handle function, const nb::tuple& arguments);

/// Has the process end with status 1, once Python has shut down.
void fail_at_exit();

void bind_devices(nb::module_& module);
void bind_streams(nb::module_& module);
void bind_collectives(nb::module_& module);
void bind_tensor(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_math(nb::module_& module);
void bind_fuse(nb::module_& module, nb::module_& internal);
void bind_state_guard(nb::module_& module);
void bind_group(nb::module_& module);
void bind_launching(nb::module_& module);
void bind_c10d(nb::module_& module);
void bind_dist(nb::module_& module, nb::module_& internal);
void bind_checkpoints(nb::module_& module, nb::module_& internal);
void bind_torch_sim(nb::module_& module);
void bind_sparse_ops(nb::module_& module);
void bind_sparse_collections(nb::module_& module);

}  // namespace restride::python
