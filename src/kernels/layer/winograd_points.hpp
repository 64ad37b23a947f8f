// Winograd's minimal filtering: a tile is evaluated at 0, at pairs of opposite points, and at infinity.
// Each axis has 6 points (F(4, 3), F(3, 4), F(2, 5), F(5, 2)), 4, or 1 for no transform. More points
// than 6 would break the accuracy contract.
#pragma once

#include "kernels/simd/vec.hpp"

namespace fastconv {
namespace {

// Points near 0.7 and 1.4 lose the least accuracy; these two are exact in binary, as are their products.
constexpr double kInner = 0.625, kOuter = 1.5;

template <int N, class V>
FC_INLINE void winograd_input(V (&d)[N]) {
  using T = Element<V>;
  if constexpr (N == 4) {
    const V d1 = d[1], d2 = d[2];
    d[0] = d2 - d[0], d[1] = d2 + d1, d[2] = d2 - d1, d[3] = d[3] - d1;
  } else if constexpr (N == 6) {
    constexpr T a = kInner, b = kOuter, aa = a * a, bb = b * b;
    const V inner_even = d[4] - d[2] * bb, inner_odd = d[3] - d[1] * bb;
    const V outer_even = d[4] - d[2] * aa, outer_odd = d[3] - d[1] * aa;
    d[0] = inner_even - (d[2] - d[0] * bb) * aa;
    d[5] = d[5] - d[3] * bb - inner_odd * aa;
    d[1] = inner_even + inner_odd * a, d[2] = inner_even - inner_odd * a;
    d[3] = outer_even + outer_odd * b, d[4] = outer_even - outer_odd * b;
  }
}

// The commonest tile, for three taps.
constexpr int kSquareInputs = 6, kSquareOutputs = 4;

// If only its first few outputs are wanted, they need just two points more than their number. This replaces
// the inputs that they do not read by those that make the outer points zero. Infinity serves only the last
// output.
template <class V>
FC_INLINE void shorten(V (&d)[kSquareInputs], Index outputs) {
  constexpr Element<V> aa = kInner * kInner, b = kOuter;
  if (outputs <= 2) {
    const V odd = in_register(d[1] * aa);
    if (outputs == 1) d[3] = odd;
    d[4] = in_register(d[2] * aa) + (d[3] - odd) * b;
  }
  // Or the compiler moves later products into both branches, where they cannot be fused with their sums.
  FC_UNROLL
  for (V& value : d) value = computed_here(value);
}

// What a filter's value at each of the six points is multiplied by.
constexpr double kInnerFactor = 0.5 / (kInner * kInner * (kInner * kInner - kOuter * kOuter)),
                 kOuterFactor = 0.5 / (kOuter * kOuter * (kOuter * kOuter - kInner * kInner));
constexpr double kPointFactors[] = {
    1 / (kInner * kInner * kOuter * kOuter), kInnerFactor, kInnerFactor, kOuterFactor, kOuterFactor, 1};

// The taps are in the first places.
template <int Taps, class T, int N, class V>
FC_INLINE void winograd_filter(V (&g)[N]) {
  const V last_tap = g[Taps - 1];
  if constexpr (N == 4) {
    const V even = (Taps > 2 ? g[0] + g[2] : g[0]) * T(0.5), odd = g[1] * T(0.5);
    g[0] = -g[0], g[1] = even + odd, g[2] = even - odd, g[3] = last_tap;
  } else if constexpr (N == 6) {
    const auto pair = [&](double point, double factor, V& plus, V& minus) FC_LAMBDA_INLINE {
      const T square = T(point * point);
      const V high = Taps > 4 ? g[4] * square + g[2] : g[2], odd = Taps > 3 ? g[3] * square + g[1] : g[1];
      const V even = (Taps > 2 ? high * square + g[0] : g[0]) * T(factor);
      plus = even + odd * T(point * factor), minus = even - odd * T(point * factor);
    };
    V r[4];
    pair(kInner, kInnerFactor, r[0], r[1]);
    pair(kOuter, kOuterFactor, r[2], r[3]);
    g[0] *= T(kPointFactors[0]), g[1] = r[0], g[2] = r[1], g[3] = r[2], g[4] = r[3], g[5] = last_tap;
  }
}

// Leaves the M outputs in the first M places.
template <int M, int N, class V>
FC_INLINE void winograd_output(V (&m)[N]) {
  using T = Element<V>;
  if constexpr (N == 4) {
    const V sum = m[1] + m[2], difference = m[1] - m[2];
    m[0] += sum, m[1] = difference, m[2] = sum;
  } else if constexpr (N == 6) {
    const V inner[2] = {m[1] + m[2], m[1] - m[2]}, outer[2] = {m[3] + m[4], m[3] - m[4]};
    m[0] = m[0] + inner[0] + outer[0];
    T a = kInner, b = kOuter;
    // Left to itself, the compiler fuses now one product and now the other, and the callers round apart.
    FC_UNROLL
    for (int i = 1; i < M; ++i, a *= T(kInner), b *= T(kOuter))
      m[i] = in_register(inner[i % 2] * a) + outer[i % 2] * b;
  }
  if constexpr (N > 1) m[M - 1] += m[N - 1];
}

}  // namespace
}  // namespace fastconv
