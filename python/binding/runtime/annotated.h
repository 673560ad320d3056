#pragma once

// Python objects that have a type in signatures and stubs. They accept any object, because our own
// conversions take more kinds of value, and have better errors, than nanobind's.

#include <nanobind/nanobind.h>

#include <algorithm>
#include <utility>

namespace restride::python {

// NOLINTBEGIN(google-explicit-constructor, modernize-avoid-c-arrays, readability-identifier-naming)
template <size_t kSize>
struct Annotation {
  constexpr Annotation(const char (&literal)[kSize]) { std::copy_n(literal, kSize, text); }

  char text[kSize]{};
};

template <Annotation kType>
struct Parameter : nanobind::handle {
  static constexpr auto Name = nanobind::detail::const_name(kType.text);
  static bool check_(nanobind::handle /*object*/) { return true; }

  using handle::handle;
  Parameter(const nanobind::handle& value) : handle(value) {}
};

template <Annotation kType, class Base = nanobind::object>
struct Returned : Base {
  static constexpr auto Name = nanobind::detail::const_name(kType.text);

  using Base::Base;
  Returned(Base value) : Base(std::move(value)) {}
};
// NOLINTEND(google-explicit-constructor, modernize-avoid-c-arrays, readability-identifier-naming)

// scripts/generate_stubs.py defines the names that start with an underscore.
using ArrayArg = Parameter<"_Array">;
using ArraysArg = Parameter<"collections.abc.Iterable[_Array]">;
using IntArg = Parameter<"typing.SupportsIndex">;
using IntsArg = Parameter<"_Ints">;
using ReductionArg = Parameter<"str | premul_sum">;
using PlacementsArg = Parameter<"collections.abc.Iterable[_Placement]">;

/// Of the library that the ArrayArg came from.
using ArrayResult = Returned<"_Array">;
using ArraysResult = Returned<"list[_Array]", nanobind::list>;
using SelfResult = Returned<"typing_extensions.Self">;
using DimsResult = Returned<"tuple[int, ...]", nanobind::tuple>;
using TextsResult = Returned<"list[str]", nanobind::list>;

}  // namespace restride::python
