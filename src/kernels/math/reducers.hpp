// Sums and maxima, for pooling on its own and fused.
#pragma once

#include "kernels/simd/vec.hpp"

namespace fastconv {
namespace {

template <class T>
constexpr Bits<T> kSignBit = Bits<T>(std::uint64_t(1) << (8 * sizeof(T) - 1));

template <class Number>
struct Sum {
  using T = Number;
  static FC_INLINE Vec<T> identity() { return Vec<T>{}; }
  static FC_INLINE Vec<T> combine(Vec<T> a, Vec<T> b) { return a + b; }
  static T repeated(T value, double times) { return value * T(times); }
};

// One step of Kahan's summation, on numbers or on vectors.
template <class V>
FC_INLINE void add_compensated(V& total, V& excess, V value) {
  const V term = value - excess, next = total + term, carry = (next - total) - term;
  total = next, excess = carry - carry == 0 ? carry : V{};  // an infinite total must not turn NaN
}

// Keeps NaN, and the earlier of two equal values.
template <class Number>
struct Max {
  using T = Number;
  static FC_INLINE Vec<T> identity() {
    if constexpr (std::is_integral_v<T>) {
      return broadcast(kSignBit<T>);
    } else {
      return broadcast(-T(__builtin_inf()));
    }
  }
  static FC_INLINE Vec<T> combine(Vec<T> a, Vec<T> b) { return max_keeping_nan(b, a); }
  static T repeated(T value, double) { return value; }
};

template <class Op, class V>
FC_INLINE V combine_neighbours(V a, V b) {
  return Op::combine(shuffle<EvenLanes>(a, b), shuffle<OddLanes>(a, b));
}

// The result is in every lane.
template <class Op, class V>
FC_INLINE V across_lanes(V value) {
  FC_UNROLL
  for (int lanes = kLanes<Element<V>>; lanes > 1; lanes /= 2) value = combine_neighbours<Op>(value, value);
  return value;
}

}  // namespace
}  // namespace fastconv
