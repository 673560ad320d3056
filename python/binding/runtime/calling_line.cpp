#include "binding/runtime/calling_line.h"

#include <algorithm>
#include <set>

#include "binding/runtime/python.h"
#include "core/system/process_wide.h"

namespace restride::python {
namespace {

std::vector<nb::str>& library_prefixes() {
  return process_wide([] { return std::vector<nb::str>(); });
}

PyFrameObject* as_frame(nb::handle frame) { return reinterpret_cast<PyFrameObject*>(frame.ptr()); }

/// The frame keeps it alive.
PyObject* file_of(nb::handle frame) {
  PyCodeObject* const code = PyFrame_GetCode(as_frame(frame));
  Py_DECREF(code);
  return code->co_filename;
}

bool is_in_a_library(nb::handle frame) {
  return std::ranges::any_of(library_prefixes(), [&](const nb::str& prefix) {
    return PyUnicode_Tailmatch(file_of(frame), prefix.ptr(), 0, PY_SSIZE_T_MAX, -1) == 1;
  });
}

/// Reports outlive code objects, so names are kept for good.
const char* lasting_name(PyObject* file) {
  static auto* const names = new std::set<std::string>;
  static PyObject* last_file = nullptr;
  static const char* last_name = nullptr;
  if (file != last_file) {
    const nb::object bytes = own(PyUnicode_AsEncodedString(file, "utf-8", "backslashreplace"));
    last_name = names->emplace(PyBytes_AsString(bytes.ptr())).first->c_str();
    Py_XSETREF(last_file, Py_NewRef(file));
  }
  return last_name;
}

}  // namespace

runtime::CallSite calling_line() {
  static runtime::CallSite latest;
  nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame && is_in_a_library(frame)) {
    frame = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(as_frame(frame))));
  }
  if (frame) latest = {lasting_name(file_of(frame)), PyFrame_GetLineNumber(as_frame(frame))};
  return latest;
}

void look_through_folder(const nb::str& prefix) { library_prefixes().push_back(prefix); }

}  // namespace restride::python
