#include "core/numbers/element.h"

#include <cmath>
#include <utility>

#include "core/check.h"
#include "core/numbers/dtype_traits.h"
#include "core/numbers/typed_elements.h"

namespace restride {
namespace {

using Complex = std::complex<double>;

Complex to_complex(const Scalar& scalar) {
  return std::visit(
      []<class T>(T value) {
        if constexpr (std::is_integral_v<T>) {
          return Complex(static_cast<double>(value));
        } else {
          return Complex(value);
        }
      },
      scalar.value);
}

std::string to_string(const Scalar& scalar) {
  return std::visit(
      []<class T>(T value) {
        if constexpr (std::is_same_v<T, Complex>) {
          return fmt::format("({}{:+}j)", value.real(), value.imag());
        } else {
          return fmt::format("{}", value);
        }
      },
      scalar.value);
}

template <class Real>
void store_real(DType dtype, Real value, std::byte* address) {
  if (is_minifloat(dtype)) {
    // Integers pass through a rounded float32, as they do in PyTorch.
    float narrowed = 0;
    if constexpr (std::is_integral_v<Real>) {
      narrowed = static_cast<float>(value);
    } else {
      narrowed = round_to_odd(value);
    }
    visit_minifloat(dtype, [&](auto codec) { store_unaligned(address, codec.encode(narrowed)); });
  } else {
    visit_native(dtype, [&]<class T>(T) { store_unaligned(address, number_cast<T>(value)); });
  }
}

bool fits_integer(DType dtype, const Scalar& scalar) {
  const int bits = static_cast<int>(8 * itemsize(dtype)) - (is_signed_integer(dtype) ? 1 : 0);
  const uint64_t highest = ~uint64_t{0} >> (64 - bits);
  const int64_t lowest = is_signed_integer(dtype) ? -static_cast<int64_t>(highest) - 1 : 0;
  if (const auto* value = std::get_if<int64_t>(&scalar.value)) {
    return *value >= lowest && std::cmp_less_equal(*value, highest);
  }
  if (const auto* value = std::get_if<uint64_t>(&scalar.value)) return *value <= highest;
  const double whole = std::trunc(to_complex(scalar).real());
  return whole >= static_cast<double>(lowest) && whole < std::ldexp(1.0, bits);
}

bool fits(DType dtype, const Scalar& scalar, const ElementBytes& encoded) {
  if (dtype == DType::kBool) return true;
  const Complex wanted = to_complex(scalar);
  if (!is_complex(dtype) && wanted.imag() != 0) return false;
  if (is_integer(dtype)) return fits_integer(dtype, scalar);
  // This dtype saturates, so overflow does not show in the result.
  if (dtype == DType::kFloat8E4M3FN) return std::isnan(wanted.real()) || std::abs(wanted) <= 464;
  const Complex stored = to_complex(decode_element(dtype, encoded.data()));
  const auto kept = [](double before, double after) {
    return std::isfinite(after) || std::isnan(before) || before == after;
  };
  return kept(wanted.real(), stored.real()) && kept(wanted.imag(), stored.imag());
}

}  // namespace

Scalar decode_element(DType dtype, const std::byte* address) {
  if (dtype == DType::kBool) return *address != std::byte{0};
  if (dtype == DType::kComplex64) return load_unaligned<std::complex<float>>(address);
  if (dtype == DType::kComplex128) return load_unaligned<Complex>(address);
  if (is_minifloat(dtype)) {
    return visit_minifloat(dtype, [&]<class Codec>(Codec) {
      return Codec::decode(load_unaligned<typename Codec::Bits>(address));
    });
  }
  return visit_native(dtype, [&]<class T>(T) { return Scalar(load_unaligned<T>(address)); });
}

ElementBytes encode_element(DType dtype, const Scalar& scalar) {
  ElementBytes bytes{};
  if (dtype == DType::kBool) {
    bytes[0] = static_cast<std::byte>(to_complex(scalar) != Complex());
    return bytes;
  }
  const DType part = real_dtype(dtype);
  std::visit(
      [&]<class T>(T value) {
        if constexpr (std::is_same_v<T, Complex>) {
          store_real(part, value.real(), bytes.data());
          if (is_complex(dtype)) store_real(part, value.imag(), bytes.data() + itemsize(part));
        } else {
          store_real(part, value, bytes.data());
        }
      },
      scalar.value);
  return bytes;
}

ElementBytes encode_fill_value(std::string_view op, DType dtype, const Scalar& scalar) {
  const ElementBytes bytes = encode_element(dtype, scalar);
  RESTRIDE_CHECK(fits(dtype, scalar, bytes), "{}: value {} is outside the range of {}", op,
                 to_string(scalar), to_string(dtype));
  return bytes;
}

}  // namespace restride
