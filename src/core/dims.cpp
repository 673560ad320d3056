#include "restride/core/dims.h"

#include "core/check.h"

namespace restride {

void Dims::throw_too_many(size_t count) {
  fail("{} dimensions are too many; a tensor has at most {}", count, kMaxDims);
}

std::string to_string(const Dims& dims) {
  std::string text = "(";
  for (int d = 0; d < dims.size(); ++d) text += (d > 0 ? ", " : "") + std::to_string(dims[d]);
  return text + (dims.size() == 1 ? ",)" : ")");
}

}  // namespace restride
