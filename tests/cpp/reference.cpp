#include "reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <vector>

#include "core/function_ref.h"
#include "core/numbers/dtype_traits.h"

namespace restride::test {
namespace {

/// Holds every 64-bit integer and every double exactly.
using Real = long double;
static_assert(std::numeric_limits<Real>::digits >= 64);
constexpr Real kNan = std::numeric_limits<Real>::quiet_NaN();
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

struct Number {
  Real real = 0;
  Real imag = 0;
};

template <class T>
T read(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof(T));
  return value;
}

struct Format {
  int mantissa_bits;
  int bias;
  uint32_t sign;
  /// The codes below this are finite.
  uint32_t finite_codes;
  bool has_infinity;
  bool has_negative_zero;
  /// The value of each finite code, and what the next code would be worth.
  std::vector<Real> values{};
};

const Format& format_of(DType dtype) {
  static const std::map<DType, Format> kFormats = [] {
    std::map<DType, Format> all = {
        {DType::kFloat16, {10, 15, 0x8000, 0x7C00, true, true}},
        {DType::kBFloat16, {7, 127, 0x8000, 0x7F80, true, true}},
        {DType::kFloat8E5M2, {2, 15, 0x80, 0x7C, true, true}},
        {DType::kFloat8E4M3FN, {3, 7, 0x80, 0x7F, false, true}},
        {DType::kFloat8E4M3FNUZ, {3, 8, 0x80, 0x80, false, false}},
        {DType::kFloat8E5M2FNUZ, {2, 16, 0x80, 0x80, false, false}},
    };
    for (auto& [type, f] : all) {
      for (uint32_t code = 0; code <= f.finite_codes; ++code) {
        const int exponent = static_cast<int>(code >> f.mantissa_bits);
        const Real fraction =
            std::ldexp(static_cast<Real>(code % (1U << f.mantissa_bits)), -f.mantissa_bits);
        f.values.push_back(exponent == 0 ? std::ldexp(fraction, 1 - f.bias)
                                         : std::ldexp(1 + fraction, exponent - f.bias));
      }
    }
    return all;
  }();
  return kFormats.at(dtype);
}

Real decode_small(DType dtype, uint32_t bits) {
  if (dtype == DType::kFloat8E8M0FNU)
    return bits == 255 ? kNan : std::ldexp(Real{1}, static_cast<int>(bits) - 127);
  const Format& f = format_of(dtype);
  const uint32_t code = bits & (f.sign - 1);
  if (bits == f.sign && !f.has_negative_zero) return kNan;
  if (code >= f.finite_codes && !(code == f.finite_codes && f.has_infinity)) return kNan;
  const Real magnitude = code == f.finite_codes ? kInfinity : f.values[code];
  return (bits & f.sign) != 0 ? -magnitude : magnitude;
}

uint32_t encode_small(DType dtype, Real value) {
  const Real magnitude = std::abs(value);
  if (dtype == DType::kFloat8E8M0FNU) {
    if (!std::isfinite(value)) return 255;
    return magnitude == 0 ? 0 : std::clamp(std::ilogb(magnitude / 3) + 129, 0, 255);
  }
  const Format& f = format_of(dtype);
  if (std::isnan(value)) return f.has_negative_zero ? f.sign - 1 : f.sign;
  auto code = static_cast<uint32_t>(
      std::lower_bound(f.values.begin(), f.values.end() - 1, magnitude) - f.values.begin());
  if (code > 0) {
    const Real middle = (f.values[code - 1] + f.values[code]) / 2;
    if (magnitude < middle || (magnitude == middle && code % 2 == 1)) --code;
  }
  if (code == f.finite_codes && !f.has_infinity) {
    if (!f.has_negative_zero) return f.sign;
    --code;
  }
  return std::signbit(value) && (code > 0 || f.has_negative_zero) ? code | f.sign : code;
}

uint64_t read_bits(DType dtype, const std::byte* at) {
  uint64_t bits = 0;
  std::memcpy(&bits, at, itemsize(dtype));
  return bits;
}

Number load(DType dtype, const std::byte* at) {
  if (is_complex(dtype)) {
    const DType part = real_dtype(dtype);
    return {load(part, at).real, load(part, at + itemsize(part)).real};
  }
  if (dtype == DType::kFloat32) return {read<float>(at)};
  if (dtype == DType::kFloat64) return {read<double>(at)};
  const uint64_t bits = read_bits(dtype, at);
  if (dtype == DType::kBool) return {bits != 0 ? 1.0L : 0.0L};
  if (is_minifloat(dtype)) return {decode_small(dtype, bits)};
  const int width = 8 * static_cast<int>(itemsize(dtype));
  const bool negative = is_signed_integer(dtype) && (bits >> (width - 1)) != 0;
  return {static_cast<Real>(bits) - (negative ? std::ldexp(Real{1}, width) : 0)};
}

uint64_t wrap(Real whole) {
  return whole < 0 ? static_cast<uint64_t>(static_cast<int64_t>(whole))
                   : static_cast<uint64_t>(whole);
}

/// The documented result for floats that an integer type cannot hold.
uint64_t float_to_integer(DType to, Real value) {
  const Real limit = itemsize(to) == 8 || to == DType::kUInt32 ? 0x1p63L : 0x1p31L;
  if (to == DType::kUInt64 && value >= limit) return value < 2 * limit ? wrap(value) : 0;
  return wrap(std::abs(value) < limit ? std::trunc(value) : -limit);
}

void store(DType dtype, Number number, bool from_integer, std::byte* at) {
  uint64_t bits = 0;
  if (is_complex(dtype)) {
    store(real_dtype(dtype), {number.real}, from_integer, at);
    store(real_dtype(dtype), {number.imag}, from_integer, at + itemsize(dtype) / 2);
    return;
  }
  if (dtype == DType::kFloat32) {
    bits = std::bit_cast<uint32_t>(static_cast<float>(number.real));
  } else if (dtype == DType::kFloat64) {
    bits = std::bit_cast<uint64_t>(static_cast<double>(number.real));
  } else if (dtype == DType::kBool) {
    bits = number.real != 0 || number.imag != 0 ? 1 : 0;
  } else if (is_minifloat(dtype)) {
    bits = encode_small(dtype, from_integer ? static_cast<float>(number.real) : number.real);
  } else {
    bits = from_integer ? wrap(number.real) : float_to_integer(dtype, number.real);
  }
  std::memcpy(at, &bits, itemsize(dtype));
}

template <class T>
Real combine_floats(ReduceOp op, Real wide_a, Real wide_b) {
  const auto a = static_cast<T>(wide_a);
  const auto b = static_cast<T>(wide_b);
  if (op == ReduceOp::kSum) return a + b;
  if (op == ReduceOp::kProduct) return a * b;
  if (std::isnan(a) || std::isnan(b)) return kNan;
  return op == ReduceOp::kMin ? std::min(a, b) : std::max(a, b);
}

Real combine(DType dtype, ReduceOp op, Real a, Real b) {
  if (dtype == DType::kFloat64) return combine_floats<double>(op, a, b);
  if (is_floating(dtype)) return combine_floats<float>(op, a, b);
  if (op == ReduceOp::kMin) return std::min(a, b);
  if (op == ReduceOp::kMax) return std::max(a, b);
  const uint64_t x = wrap(a);
  const uint64_t y = wrap(b);
  uint64_t bits = x ^ y;
  if (op == ReduceOp::kSum) bits = x + y;
  if (op == ReduceOp::kProduct) bits = x * y;
  if (op == ReduceOp::kBand) bits = x & y;
  if (op == ReduceOp::kBor) bits = x | y;
  return load(dtype, reinterpret_cast<const std::byte*>(&bits)).real;
}

Number multiply(DType dtype, Number value, double factor) {
  if (factor == 1) return value;
  const auto times = [&](Real part) -> Real {
    if (real_dtype(dtype) == DType::kFloat64) return static_cast<double>(part) * factor;
    return static_cast<float>(part) * static_cast<float>(factor);
  };
  return {times(value.real), is_complex(dtype) ? times(value.imag) : 0};
}

Real divide(DType dtype, Real value, int64_t divisor) {
  if (divisor == 1) return value;
  if (dtype == DType::kFloat64) return static_cast<double>(value) / static_cast<double>(divisor);
  return static_cast<float>(value) / static_cast<float>(divisor);
}

template <class T>
Real apply_to_floats(Pointwise op, Real wide_a, Real wide_b) {
  const auto a = static_cast<T>(wide_a);
  const auto b = static_cast<T>(wide_b);
  if (op == Pointwise::kSqrt) return std::sqrt(a);
  if (op == Pointwise::kRsqrt) return 1 / std::sqrt(a);
  return op == Pointwise::kSub ? a - b : a / b;
}

/// The ops of real numbers that have one right answer.
Real apply_exactly(Pointwise op, DType dtype, Real a, Real b) {
  switch (op) {
    case Pointwise::kNeg:
      return is_floating(dtype) ? -a : combine(dtype, ReduceOp::kProduct, a, -1);
    case Pointwise::kAbs:
      return std::signbit(a) ? apply_exactly(Pointwise::kNeg, dtype, a, a) : a;
    case Pointwise::kAdd:
      return combine(dtype, ReduceOp::kSum, a, b);
    case Pointwise::kMul:
      return combine(dtype, ReduceOp::kProduct, a, b);
    case Pointwise::kMinimum:
      return combine(dtype, ReduceOp::kMin, a, b);
    case Pointwise::kMaximum:
      return combine(dtype, ReduceOp::kMax, a, b);
    case Pointwise::kEq:
      return a == b ? 1 : 0;
    case Pointwise::kNe:
      return a != b ? 1 : 0;
    case Pointwise::kLt:
      return a < b ? 1 : 0;
    case Pointwise::kLe:
      return a <= b ? 1 : 0;
    default:
      if (dtype == DType::kFloat32) return apply_to_floats<float>(op, a, b);
      if (dtype == DType::kFloat64) return apply_to_floats<double>(op, a, b);
      return combine(dtype, ReduceOp::kSum, a, apply_exactly(Pointwise::kNeg, dtype, b, b));
  }
}

/// A reduction's total is in its `value`.
ElementBytes evaluate(std::span<const Instruction> formula,
                      FunctionRef<const std::byte*(int source)> source) {
  using Kind = Instruction::Kind;
  std::vector<ElementBytes> values;
  for (const auto& [kind, op, dtype, args, constant] : formula) {
    ElementBytes value = constant;
    const auto operand = [&, own = args](int i) {
      return load(formula[own[i]].dtype, values[own[i]].data());
    };
    if (kind == Kind::kLoad) {
      std::memcpy(value.data(), source(args[0]), itemsize(dtype));
    } else if (kind == Kind::kCast) {
      store(dtype, operand(0), !is_floating(real_dtype(formula[args[0]].dtype)), value.data());
    } else if (kind == Kind::kPointwise && op == Pointwise::kWhere) {
      value = values[args[operand(0).real != 0 ? 1 : 2]];
    } else if (kind == Kind::kPointwise) {
      const DType from = formula[args[0]].dtype;
      store(dtype, {apply_exactly(op, from, operand(0).real, operand(arity(op) - 1).real)},
            !is_floating(from), value.data());
    }
    values.push_back(value);
  }
  return values.back();
}

/// For the row that begins at `index`.
void find_totals(const Move& move, Dims index, std::span<std::byte* const> addresses,
                 Formula& formula) {
  const auto source = [&](int i) {
    const Operand& o = move.sources[i];
    return addresses[o.buffer] + o.offset_bytes + dot(index, o.strides_bytes);
  };
  const Dims first = index;
  const int kept = move.shape.size() - move.expr.reduced_dims;
  for (Instruction& reduction : formula) {
    if (reduction.kind != Instruction::Kind::kReduce) continue;
    std::optional<Real> total;
    index = first;
    do {
      const ElementBytes bytes = evaluate(std::span(formula).first(reduction.args[0] + 1), source);
      const Real term = load(reduction.dtype, bytes.data()).real;
      total = total ? apply_exactly(reduction.op, reduction.dtype, *total, term) : term;
    } while (next_index(index, move.shape) &&
             std::equal(first.begin(), first.begin() + kept, index.begin()));
    store(reduction.dtype, {*total}, !is_floating(reduction.dtype), reduction.value.data());
  }
}

}  // namespace

void run_reference(std::span<const Move> moves, std::span<std::byte* const> addresses) {
  for (const Move& move : moves) {
    if (product(move.shape) == 0) continue;
    Dims index = Dims::filled(move.shape.size(), 0);
    const auto at = [&](const Operand& o) {
      return addresses[o.buffer] + o.offset_bytes + dot(index, o.strides_bytes);
    };
    const DType to = move.dst.dtype;
    Formula formula = move.expr.formula ? *move.expr.formula : Formula();
    do {
      if (move.expr.formula) {
        const int reduced = move.expr.reduced_dims;
        if (reduced > 0 && std::all_of(index.end() - reduced, index.end(), std::logical_not()))
          find_totals(move, index, addresses, formula);
        const ElementBytes value = evaluate(formula, [&](int i) { return at(move.sources[i]); });
        std::memcpy(at(move.dst), value.data(), itemsize(to));
        continue;
      }
      if (move.sources.empty()) {
        std::memcpy(at(move.dst), move.expr.value.data(), itemsize(to));
        continue;
      }
      const DType from = move.sources[0].dtype;
      if (from == to && move.sources.size() == 1 && move.expr.divisor == 1 &&
          move.expr.factor == 1) {
        std::memcpy(at(move.dst), at(move.sources[0]), itemsize(to));
        continue;
      }
      const DType part = real_dtype(from);
      Number value = multiply(from, load(from, at(move.sources[0])), move.expr.factor);
      for (size_t i = 1; i < move.sources.size(); ++i) {
        const Number next = multiply(from, load(from, at(move.sources[i])), move.expr.factor);
        value = {combine(part, move.expr.op, value.real, next.real),
                 combine(part, move.expr.op, value.imag, next.imag)};
      }
      value = {divide(part, value.real, move.expr.divisor),
               divide(part, value.imag, move.expr.divisor)};
      store(to, value, !is_floating(part), at(move.dst));
    } while (next_index(index, move.shape));
  }
}

bool same_value(DType dtype, const std::byte* a, const std::byte* b) {
  if (std::memcmp(a, b, itemsize(dtype)) == 0) return true;
  if (!is_complex(dtype)) return std::isnan(load(dtype, a).real) && std::isnan(load(dtype, b).real);
  const int64_t half = itemsize(dtype) / 2;
  return same_value(real_dtype(dtype), a, b) && same_value(real_dtype(dtype), a + half, b + half);
}

}  // namespace restride::test
