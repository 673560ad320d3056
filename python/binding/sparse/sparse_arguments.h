#pragma once

// FBGEMM's kinds of argument, from Python.

#include "binding/runtime/arguments.h"
#include "binding/runtime/interop/interop.h"
#include "restride/sparse/ops.h"

namespace restride::python {

/// Converts one sparse op's arguments, and gives its results the kind of its first tensor.
class SparseCall {
 public:
  explicit SparseCall(std::string_view op) : op_(op) {}

  Tensor tensor(nb::handle object, Use use = Use::kRead);
  std::optional<Tensor> optional(nb::handle object);
  /// None is an empty list.
  std::vector<Tensor> list(std::string_view name, nb::handle objects);
  int64_t number(std::string_view name, nb::handle value) const { return to_int(op_, name, value); }
  std::optional<int64_t> optional_number(std::string_view name, nb::handle value) const;
  /// From 0 to `last`.
  int64_t code(std::string_view name, nb::handle value, int64_t last) const;
  /// FBGEMM's code or enum, a name, or a dtype.
  sparse::SparseType type(std::string_view name, nb::handle value) const;
  /// FBGEMM's code or enum, or a name.
  sparse::PoolingMode pooling(std::string_view name, nb::handle value) const;

  nb::object give(const Tensor& result) const { return Origin(like_).give(result); }
  nb::object give(const std::optional<Tensor>& result) const {
    return result ? give(*result) : nb::none();
  }

 private:
  std::string_view op_;
  nb::handle like_;
  /// The items of lists, which the caller might change while the GIL is released.
  std::vector<nb::tuple> kept_;
};

/// The place of a text among `names`.
size_t to_choice(std::string_view op, std::string_view what, nb::handle value,
                 std::span<const std::string_view> names);

}  // namespace restride::python
