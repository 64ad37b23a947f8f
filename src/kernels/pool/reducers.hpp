// What a reduction does to values: how it loads them into accumulators, and how it combines two.
//
// Accumulators are 32 or 64 bits wide, and there are only sums and maxima. A minimum is the maximum of values
// whose order was reversed on loading, and NaNs are skipped on loading too.
#pragma once

#include "kernels/convert.hpp"
#include "kernels/pool/taps.hpp"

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

template <class V>
FC_INLINE V flip_bits(V value, Index bits) {
  using Word = std::conditional_t<std::is_integral_v<Element<V>>, Element<V>, Bits<Element<V>>>;
  return (V)((Vec<Word>)value ^ Word(bits));
}

// Maps the bits of floats to integers of the same order, and back. The lowest integer is a NaN.
template <class V>
FC_INLINE V reorder_bits(V bits) {
  using T = Element<V>;
  return bits < 0 ? bits ^ ~kSignBit<T> : bits;
}

// Each kind of loader uses one or two of these.
struct Adjustment {
  Index flip;
  double scale, nan_becomes;
};

template <class T>
struct Plain {
  using Stored = T;
  static FC_INLINE Vec<T> adjust(Vec<T> value, const Adjustment&) { return value; }
};

template <class T, class Narrow = T>
struct Flipped {
  using Stored = Narrow;
  static FC_INLINE Vec<T> adjust(Vec<T> value, const Adjustment& by) { return flip_bits(value, by.flip); }
};

template <class T, class Narrow>
struct Widened : Plain<T> {
  using Stored = Narrow;
};

// Floats as integers, among which a NaN loses to everything.
template <class Float>
struct Ranked {
  using Stored = Bits<Float>;
  static FC_INLINE Vec<Stored> adjust(Vec<Stored> bits, const Adjustment& by) {
    const auto value = (Vec<Float>)bits;
    return value == value ? reorder_bits(flip_bits(bits, by.flip)) : Max<Stored>::identity();
  }
};

template <class T>
struct Scaled {
  using Stored = T;
  static FC_INLINE Vec<T> adjust(Vec<T> value, const Adjustment& by) {
    return value == value ? value * T(by.scale) : broadcast(T(by.nan_becomes));
  }
};

template <class T>
struct Counted {
  using Stored = T;
  static FC_INLINE Vec<T> adjust(Vec<T> value, const Adjustment&) {
    return value == value ? broadcast(T(1)) : Vec<T>{};
  }
};

}  // namespace
}  // namespace fastconv
