#include "restride/core/dtype.h"

#include <algorithm>

#include "core/check.h"
#include "core/numbers/dtype_traits.h"
#include "core/text.h"

namespace restride {

int64_t itemsize(DType dtype) { return traits_of(dtype).itemsize; }

std::string_view to_string(DType dtype) { return traits_of(dtype).name; }

std::optional<DType> find_dtype(std::string_view name) {
  const std::string wanted = to_lower(trim(name));
  for (const DTypeTraits& row : kDTypes) {
    const bool matches = row.name == wanted || to_lower(row.safetensors) == wanted ||
                         std::ranges::find(row.aliases, wanted) != row.aliases.end();
    if (matches && !wanted.empty()) return row.dtype;
  }
  return std::nullopt;
}

DType parse_dtype(std::string_view name) {
  if (const std::optional<DType> found = find_dtype(name)) return *found;
  std::string known;
  for (const DTypeTraits& row : kDTypes) known.append(known.empty() ? "" : ", ").append(row.name);
  fail("dtype {} is not one of {}", quote(name), known);
}

}  // namespace restride
