#pragma once

// std::min and std::max for kernels: by value, and without <algorithm>, which NVRTC lacks.

namespace restride {

template <class T>
constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T larger(T a, T b) {
  return b > a ? b : a;
}

}  // namespace restride
