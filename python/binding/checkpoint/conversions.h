#pragma once

// Names, paths and parts of tensors between Python and C++.

#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "binding/runtime/arguments.h"
#include "restride/checkpoint/format.h"

namespace restride::python {

/// As a string, since pathlib would take a slash from a URL. Any bytes come back unchanged.
inline nb::str path_to_python(const Path& path) {
  return nb::borrow<nb::str>(own(PyUnicode_DecodeFSDefault(path.c_str())));
}

inline TextsResult to_list(const std::vector<std::string>& texts) {
  nb::list list;
  for (const std::string& text : texts) list.append(to_python(text));
  return list;
}

inline std::string bytes_to_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes to_bytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }

/// Each cut is (dim, parts, index, split_factor).
using Cuts = std::vector<std::array<int64_t, 4>>;

inline checkpoint::TensorPart make_part(const Dims& sizes, nb::handle start, const Cuts& cuts) {
  checkpoint::TensorPart part{sizes};
  if (!start.is_none()) part.start = to_dims("add", "start", start);
  for (const auto& [dim, parts, index, factor] : cuts)
    part.cuts.push_back({dim, parts, index, factor});
  return part;
}

void bind_plugins(nb::module_& module, nb::module_& internal);
void bind_live_state(nb::module_& internal);
void bind_weight_sync(nb::module_& internal);
void bind_state_watch(nb::module_& internal);

}  // namespace restride::python
