// How a reduction loads values into accumulators.
//
// Accumulators are 32 or 64 bits wide, and there are only sums and maxima. A minimum is the maximum of values
// whose order was reversed on loading, and NaNs are skipped on loading too.
#pragma once

#include "kernels/io/convert.hpp"
#include "kernels/math/reducers.hpp"
#include "kernels/pool/taps.hpp"

namespace fastconv {
namespace {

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
