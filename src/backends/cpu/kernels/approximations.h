#pragma once

// The numbers of float32's exp and erf, for Highway's kernels and the generated loops.

#include <array>

namespace restride::cpu {

/// In a sum with this, the last bits are the nearest integer and the exponent's bias.
inline constexpr float kExpAnchor = 0x1.8p23F + 127;
/// -log(2) in two parts, of which the first gives an exact product.
inline constexpr std::array kMinusLog2 = {-0.693359375F, 2.12194440e-4F};
/// Of (exp(r) - 1 - r) / r^2 for |r| up to log(2) / 2, from the highest power down.
inline constexpr std::array kExpCoefficients = {0.00139412400F, 0.00836684369F, 0.0416663513F,
                                                0.166665405F, 0.5F};
/// Of erf(x) / x in x^2, which is below kErfLimit.
inline constexpr std::array kErfCoefficients = {-0.000675878779F, 0.00511565711F, -0.0268352758F,
                                                0.112833895F,     -0.376126200F,  1.12837911F};
inline constexpr float kErfLimit = 0.75F * 0.75F;

}  // namespace restride::cpu
