#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "binding/runtime/python.h"
#include "restride/runtime/process.h"
#include "runtime/device/interrupt.h"
#include "runtime/device/library_folders.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;

void raise(PyObject* type, const std::exception& error) {
  PyErr_SetObject(type, to_python(error.what()).ptr());
}

/// The reference is kept for the life of the process.
PyObject* add_error(nb::module_& module, const char* name, PyObject* base, const char* doc) {
  PyObject* const type =
      PyErr_NewExceptionWithDoc(fmt::format("restride.{}", name).c_str(), doc, base, nullptr);
  module.attr(name) = nb::handle(type);
  return type;
}

void bind_errors(nb::module_& module) {
  static PyObject* const kError =
      add_error(module, "Error", PyExc_RuntimeError,
                "A failure that is not a bad argument, and the base of restride's own errors.");
  static PyObject* const kDeviceError =
      add_error(module, "DeviceError", kError,
                "A device is absent or cannot do the op, or work on it has failed.");
  static PyObject* const kRaceError =
      add_error(module, "RaceError", kError,
                "Two streams, or a stream and the host, use memory in no fixed order.");
  static PyObject* const kMismatchError = add_error(
      module, "MismatchError", kError, "The ranks of a group have made calls that do not match.");
  static PyObject* const kPeerLostError =
      add_error(module, "PeerLostError", kError, "A rank of the group has ended or left.");
  static PyObject* const kTimeoutError =
      add_error(module, "TimeoutError",
                nb::make_tuple(nb::handle(kError), nb::handle(PyExc_TimeoutError)).ptr(),
                "Another process has not made its call within the timeout.");
  nb::register_exception_translator([](const std::exception_ptr& pointer, void* /*payload*/) {
    try {
      std::rethrow_exception(pointer);
    } catch (const ValueError& error) {
      raise(PyExc_ValueError, error);
    } catch (const IndexError& error) {
      raise(PyExc_IndexError, error);
    } catch (const MemoryError& error) {
      raise(PyExc_MemoryError, error);
    } catch (const OSError& error) {
      PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code(), to_python(error.what())).ptr());
    } catch (const DeviceError& error) {
      raise(kDeviceError, error);
    } catch (const RaceError& error) {
      raise(kRaceError, error);
    } catch (const MismatchError& error) {
      raise(kMismatchError, error);
    } catch (const PeerLostError& error) {
      raise(kPeerLostError, error);
    } catch (const TimeoutError& error) {
      raise(kTimeoutError, error);
    } catch (const Error& error) {
      raise(kError, error);
    }
  });
}

void check_signals() {
  const AcquireGil acquired;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void note_package_folders() {
  for (const nb::handle folder : nb::module_::import_("sys").attr("path")) {
    if (!nb::isinstance<nb::str>(folder)) continue;
    const nb::object bytes = own(PyUnicode_EncodeFSDefault(folder.ptr()));
    // The working directory is no place to load a library from.
    if (PyBytes_AsString(bytes.ptr())[0] == '/')
      runtime::library_folders().emplace_back(PyBytes_AsString(bytes.ptr()));
  }
}

/// A module of the package that has no file of its own.
nb::module_ add_module(const char* name, const char* doc) {
  auto module =
      nb::borrow<nb::module_>(nb::module_::import_("types").attr("ModuleType")(name, doc));
  module.attr("__spec__") =
      nb::module_::import_("importlib.machinery").attr("ModuleSpec")(name, nb::none());
  nb::module_::import_("sys").attr("modules")[name] = module;
  return module;
}

void bind_process(nb::module_& module) {
  module.def("get_num_threads", get_num_threads, "The threads that CPU work may use.");
  module.def("set_num_threads", set_num_threads, "count"_a,
             "Sets how many threads CPU work may use, from 1 to 1024.");
  module.def("config", config, "The build and what it found on this machine.");
}

}  // namespace
}  // namespace restride::python

NB_MODULE(_core, module) {
  namespace python = restride::python;
  // Arrays and frames of other libraries may hold our tensors at exit; that is no leak of ours.
  nanobind::set_leak_warnings(false);
  module.doc() = "The compiled part of restride, whose names the package exports.";
  nanobind::module_ internal =
      python::add_module("restride._internal", "What the package's own Python code needs.");
  nanobind::module_ sparse =
      python::add_module("restride.sparse", "FBGEMM's sparse ops, and sharded embedding tables.");
  internal.def("version", [] { return RESTRIDE_VERSION; });
  nanobind::module_::import_("atexit").attr("register")(
      nanobind::cpp_function(python::finish_releases_at_exit));
  python::note_package_folders();
  python::bind_errors(module);
  python::bind_process(module);
  python::bind_devices(module);
  python::bind_streams(module);
  python::bind_tensor(module);
  python::bind_ops(module);
  python::bind_math(module);
  python::bind_fuse(module, internal);
  python::bind_group(module);
  python::bind_launching(internal);
  python::bind_c10d(internal);
  python::bind_dist(module, internal);
  python::bind_collectives(module);
  python::bind_checkpoints(module, internal);
  python::bind_torch_sim(internal);
  python::bind_sparse_ops(sparse);
  python::bind_sparse_collections(sparse);
  restride::runtime::interrupt_check = python::check_signals;
}
