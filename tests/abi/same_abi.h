#pragma once

// Each file here holds our declarations of a library against its real header. They only have to
// compile; tests/python/test_abi.py does that.

#include <cstddef>
#include <type_traits>
#include <utility>

/// Opaque handles, and addresses on a device, are pointers on one side and integers on the other.
template <class T>
constexpr bool kIsWord =
    std::is_pointer_v<T> || (std::is_integral_v<T> && sizeof(T) == sizeof(void*));

/// Whether a value of one type can be passed or stored as the other, and so can what it points to.
template <class A, class B>
constexpr bool is_same_abi();

template <class A, class... Ours, class B, class... Theirs>
constexpr bool have_same_signature(A (*)(Ours...), B (*)(Theirs...)) {
  if constexpr (sizeof...(Ours) != sizeof...(Theirs)) {
    return false;
  } else {
    return is_same_abi<A, B>() && (is_same_abi<Ours, Theirs>() && ...);
  }
}

template <class A, class B>
constexpr bool is_same_abi() {
  if constexpr (std::is_void_v<A> || std::is_void_v<B>) {
    return std::is_void_v<A> && std::is_void_v<B>;
  } else if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>) {
    using Ours = std::remove_cv_t<std::remove_pointer_t<A>>;
    using Theirs = std::remove_cv_t<std::remove_pointer_t<B>>;
    if constexpr (std::is_function_v<Ours> && std::is_function_v<Theirs>) {
      return have_same_signature(A{}, B{});
    } else if constexpr (std::is_void_v<Ours>) {
      return true;
    } else {
      return is_same_abi<Ours, Theirs>();
    }
  } else {
    return sizeof(A) == sizeof(B) && kIsWord<A> == kIsWord<B> &&
           std::is_floating_point_v<A> == std::is_floating_point_v<B> &&
           std::is_class_v<A> == std::is_class_v<B>;
  }
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define SAME_FUNCTION(ours, theirs) static_assert(is_same_abi<decltype(ours), decltype(&theirs)>());
#define SAME_FIELD(Ours, ours, Theirs, theirs)            \
  static_assert(                                          \
      offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
      is_same_abi<decltype(std::declval<Ours>().ours), decltype(std::declval<Theirs>().theirs)>())
// NOLINTEND(bugprone-macro-parentheses)

static_assert(!is_same_abi<int (*)(int*), int (*)(size_t*)>());
static_assert(!is_same_abi<int (*)(int), int (*)(int, int)>());
static_assert(!is_same_abi<int (*)(float*), int (*)(int*)>());
