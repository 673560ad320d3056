#include "binding/runtime/calling_line.h"

#include <algorithm>
#include <array>
#include <set>
#include <unordered_map>

#include "binding/runtime/python.h"
#include "core/system/process_wide.h"

namespace restride::python {
namespace {

struct SourceFile {
  enum class Owner : uint8_t { kProgram, kLibrary, kWrapper };

  /// Keeps its address from being used again.
  nb::object path;
  const char* name = nullptr;
  Owner owner = Owner::kProgram;
};

struct SourceFiles {
  std::vector<std::string> libraries;
  std::vector<std::string> wrappers;
  /// Reports outlive code objects, so names are kept for good.
  std::set<std::string> names;
  std::unordered_map<PyObject*, SourceFile> by_path;
};

SourceFiles& source_files() {
  return process_wide([] { return SourceFiles(); });
}

PyFrameObject* as_frame(nb::handle frame) { return reinterpret_cast<PyFrameObject*>(frame.ptr()); }

const SourceFile& file_of(nb::handle frame) {
  // Each `exec` brings a new path.
  constexpr size_t kMostPaths = 10000;
  const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(as_frame(frame))));
  PyObject* const path = reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename;
  SourceFiles& files = source_files();
  if (const auto found = files.by_path.find(path); found != files.by_path.end()) {
    return found->second;
  }
  if (files.by_path.size() == kMostPaths) files.by_path.clear();
  const nb::object bytes = own(PyUnicode_AsEncodedString(path, "utf-8", "backslashreplace"));
  const std::string& name = *files.names.emplace(PyBytes_AsString(bytes.ptr())).first;
  const auto longest_of = [&](const std::vector<std::string>& prefixes) {
    size_t longest = 0;
    for (const std::string& prefix : prefixes) {
      if (name.starts_with(prefix)) longest = std::max(longest, prefix.size());
    }
    return longest;
  };
  const size_t library = longest_of(files.libraries);
  using enum SourceFile::Owner;
  const SourceFile::Owner owner = longest_of(files.wrappers) > library ? kWrapper
                                  : library > 0                        ? kLibrary
                                                                       : kProgram;
  return files.by_path[path] = {nb::borrow(path), name.c_str(), owner};
}

/// Python searches a function's line table from its start, which took 5% of a checked step.
int line_of(nb::handle frame) {
#if PY_VERSION_HEX >= 0x030B0000
  struct Known {
    PyCodeObject* code = nullptr;
    int offset = 0;
    int line = 0;
  };
  static std::array<Known, 1021> known;
  PyCodeObject* const code = PyFrame_GetCode(as_frame(frame));
  const int offset = PyFrame_GetLasti(as_frame(frame));
  Known& entry = known[(reinterpret_cast<uintptr_t>(code) + offset) % known.size()];
  // The entry takes the reference, so that no other code gets this address.
  const Known earlier = entry;
  if (earlier.code != code || earlier.offset != offset) {
    entry = {code, offset, PyFrame_GetLineNumber(as_frame(frame))};
  }
  const int line = entry.line;
  Py_XDECREF(earlier.code);
  return line;
#else
  return PyFrame_GetLineNumber(as_frame(frame));
#endif
}

}  // namespace

runtime::CallSite calling_line() {
  static runtime::CallSite latest;
  runtime::SourceLine library;
  for (nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame())); frame;
       frame = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(as_frame(frame))))) {
    const SourceFile& file = file_of(frame);
    if (file.owner == SourceFile::Owner::kProgram) {
      return latest = {{file.name, line_of(frame)}, library};
    }
    if (file.owner == SourceFile::Owner::kLibrary && library.file == nullptr) {
      library = {file.name, line_of(frame)};
    }
  }
  // An installed program, or a library's own thread.
  if (library.file != nullptr) latest = {library};
  return latest;
}

void set_library_folders(std::vector<std::string> libraries, std::vector<std::string> wrappers) {
  SourceFiles& files = source_files();
  files.libraries = std::move(libraries);
  files.wrappers = std::move(wrappers);
  files.by_path.clear();
}

}  // namespace restride::python
