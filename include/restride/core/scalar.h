#pragma once

// Numbers as arguments, such as a fill value.

#include <complex>
#include <concepts>
#include <cstdint>
#include <variant>

namespace restride {

/// A number of any dtype, held without loss. Converts implicitly from C++ numbers.
struct Scalar {
  // NOLINTBEGIN(google-explicit-constructor)
  template <std::signed_integral T>
  Scalar(T number) : value(static_cast<int64_t>(number)) {}
  template <std::unsigned_integral T>
  Scalar(T number) : value(static_cast<uint64_t>(number)) {}
  template <std::floating_point T>
  Scalar(T number) : value(static_cast<double>(number)) {}
  template <std::floating_point T>
  Scalar(std::complex<T> number) : value(std::complex<double>(number)) {}
  // NOLINTEND(google-explicit-constructor)

  std::variant<int64_t, uint64_t, double, std::complex<double>> value;
};

}  // namespace restride
