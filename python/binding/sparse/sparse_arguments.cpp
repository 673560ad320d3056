#include "binding/sparse/sparse_arguments.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/text.h"

namespace restride::python {

Tensor SparseCall::tensor(nb::handle object, Use use) {
  if (!like_) like_ = object;
  return to_tensor(op_, object, use);
}

std::optional<Tensor> SparseCall::optional(nb::handle object) {
  return object.is_none() ? std::nullopt : std::optional(tensor(object));
}

std::vector<Tensor> SparseCall::list(std::string_view name, nb::handle objects) {
  if (objects.is_none()) return {};
  return to_tensors(op_, kept_.emplace_back(to_tensor_items(op_, name, objects)), Use::kRead);
}

std::optional<int64_t> SparseCall::optional_number(std::string_view name, nb::handle value) const {
  return value.is_none() ? std::nullopt : std::optional(number(name, value));
}

int64_t SparseCall::code(std::string_view name, nb::handle value, int64_t last) const {
  const int64_t result = number(name, value);
  RESTRIDE_CHECK(0 <= result && result <= last, "{}: {} is {}; it must be from 0 to {}", op_, name,
                 result, last);
  return result;
}

sparse::SparseType SparseCall::type(std::string_view name, nb::handle value) const {
  constexpr std::array<std::string_view, 7> kNames = {"float32", "float16",  "int8",  "int4",
                                                      "int2",    "bfloat16", "float8"};
  if (nb::hasattr(value, "as_int")) return type(name, value.attr("as_int")());
  if (PyIndex_Check(value.ptr()) != 0)
    return static_cast<sparse::SparseType>(code(name, value, kNames.size() - 1));
  const nb::object text =
      nb::isinstance<nb::str>(value) ? nb::borrow(value) : to_python(to_string(to_dtype(value)));
  return static_cast<sparse::SparseType>(to_choice(op_, name, text, kNames));
}

sparse::PoolingMode SparseCall::pooling(std::string_view name, nb::handle value) const {
  constexpr std::array<std::string_view, 3> kNames = {"sum", "mean", "none"};
  if (PyIndex_Check(value.ptr()) != 0)
    return static_cast<sparse::PoolingMode>(code(name, value, kNames.size() - 1));
  return static_cast<sparse::PoolingMode>(to_choice(op_, name, value, kNames));
}

size_t to_choice(std::string_view op, std::string_view what, nb::handle value,
                 std::span<const std::string_view> names) {
  if (!nb::isinstance<nb::str>(value)) wrong_type(op, what, value, "a name");
  return find_choice(fmt::format("{}: {}", op, what), nb::str(value).c_str(), names);
}

}  // namespace restride::python
