// Small discrete Fourier transforms, unrolled in registers. Each lane is a transform of its own, so
// nothing is shuffled. The sign is always positive: y[k] = sum over n of x[n] * exp(2 pi i n k / N).
#pragma once

#include "kernels/simd/vec.hpp"

namespace fastconv {
namespace {

template <class T>
struct Complex {
  Vec<T> re, im;
  FC_INLINE Complex operator+(Complex b) const { return {re + b.re, im + b.im}; }
  FC_INLINE Complex operator-(Complex b) const { return {re - b.re, im - b.im}; }
  FC_INLINE Complex plus_i_times(Complex b) const { return {re - b.im, im + b.re}; }
  FC_INLINE Complex minus_i_times(Complex b) const { return {re + b.im, im - b.re}; }
  // The factor's parts are scalars or vectors.
  template <class Part>
  FC_INLINE Complex times(Part b_re, Part b_im) const {
    return {re * b_re - im * b_im, re * b_im + im * b_re};
  }
  FC_INLINE Complex times_conjugate(T b_re, T b_im) const {
    return {re * b_re + im * b_im, im * b_re - re * b_im};
  }
  FC_INLINE void add_times_conjugate(Complex a, T b_re, T b_im) {
    re = re + a.re * b_re + a.im * b_im;
    im = im + a.im * b_re - a.re * b_im;
  }
};

// cos(2 pi k / n), for constants; the library's is not constexpr.
constexpr long double cosine(int k, int n) {
  k = (k % n + n) % n;
  const long double angle = 6.283185307179586476925L * (2 * k > n ? n - k : k) / n;
  long double term = 1, sum = 1;
  for (int i = 2; i < 40; i += 2) sum += term *= -angle * angle / (i * (i - 1));
  return sum;
}

template <class T, int N>
struct Roots {
  T cos[N] = {}, sin[N] = {};
  constexpr Roots() {
    for (int k = 0; k < N; ++k) cos[k] = T(cosine(k, N)), sin[k] = T(cosine(4 * k - N, 4 * N));
  }
};
template <class T, int N>
constexpr Roots<T, N> kRoots{};

template <int N, class T>
FC_INLINE void butterfly(Complex<T> (&x)[N]);

// Pairs x[j] with x[N - j], which halves the multiplications.
template <int N, class T>
FC_INLINE void odd_butterfly(Complex<T> (&x)[N]) {
  constexpr int H = N / 2;
  Complex<T> sums[H], differences[H];
  const Complex<T> first = x[0];
  FC_UNROLL
  for (int j = 0; j < H; ++j) {
    sums[j] = x[j + 1] + x[N - 1 - j];
    differences[j] = x[j + 1] - x[N - 1 - j];
    x[0] = x[0] + sums[j];
  }
  FC_UNROLL
  for (int k = 1; k <= H; ++k) {
    // The first sine is factored out, so that it multiplies in the last step, for free.
    const T lead = kRoots<T, N>.sin[k];
    Complex<T> even = first, odd = differences[0];
    FC_UNROLL
    for (int j = 0; j < H; ++j) {
      const T c = kRoots<T, N>.cos[(j + 1) * k % N], s = kRoots<T, N>.sin[(j + 1) * k % N] / lead;
      even = {even.re + sums[j].re * c, even.im + sums[j].im * c};
      if (j > 0) odd = {odd.re + differences[j].re * s, odd.im + differences[j].im * s};
    }
    x[k] = {even.re - odd.im * lead, even.im + odd.re * lead};
    x[N - k] = {even.re + odd.im * lead, even.im - odd.re * lead};
  }
}

// Factors with no common divisor need no twiddles (Good and Thomas).
template <int A, int B, class T>
FC_INLINE void composite_butterfly(Complex<T> (&x)[A * B]) {
  constexpr int N = A * B;
  constexpr bool kCoprime = gcd(A, B) == 1;
  Complex<T> inner[B][A], outer[A][B];
  FC_UNROLL
  for (int b = 0; b < B; ++b) {
    FC_UNROLL
    for (int a = 0; a < A; ++a) inner[b][a] = x[(a * B + b * (kCoprime ? A : 1)) % N];
    butterfly(inner[b]);
  }
  FC_UNROLL
  for (int a = 0; a < A; ++a) {
    FC_UNROLL
    for (int b = 0; b < B; ++b) {
      const int turn = kCoprime ? 0 : a * b;
      outer[a][b] =
          turn == 0 ? inner[b][a] : inner[b][a].times(kRoots<T, N>.cos[turn], kRoots<T, N>.sin[turn]);
    }
    butterfly(outer[a]);
  }
  FC_UNROLL
  for (int k = 0; k < N; ++k) x[k] = outer[k % A][kCoprime ? k % B : k / A];
}

template <int N, class T>
FC_INLINE void butterfly(Complex<T> (&x)[N]) {
  if constexpr (N == 2) {
    const Complex<T> a = x[0], b = x[1];
    x[0] = a + b, x[1] = a - b;
  } else if constexpr (N == 4) {
    const Complex<T> a = x[0] + x[2], b = x[0] - x[2], c = x[1] + x[3], d = x[1] - x[3];
    x[0] = a + c, x[1] = b.plus_i_times(d), x[2] = a - c, x[3] = b.minus_i_times(d);
  } else if constexpr (N == 8) {
    Complex<T> even[4] = {x[0], x[2], x[4], x[6]}, odd[4] = {x[1], x[3], x[5], x[7]};
    butterfly(even);
    butterfly(odd);
    const T h = kRoots<T, 8>.cos[1];
    const Complex<T> p = odd[1].plus_i_times(odd[1]), q = odd[3].minus_i_times(odd[3]);
    x[0] = even[0] + odd[0], x[4] = even[0] - odd[0];
    x[2] = even[2].plus_i_times(odd[2]), x[6] = even[2].minus_i_times(odd[2]);
    x[1] = {even[1].re + p.re * h, even[1].im + p.im * h},
    x[5] = {even[1].re - p.re * h, even[1].im - p.im * h};
    x[3] = {even[3].re - q.re * h, even[3].im - q.im * h},
    x[7] = {even[3].re + q.re * h, even[3].im + q.im * h};
  } else if constexpr (N == 3 || N == 5 || N == 7) {
    odd_butterfly(x);
  } else if constexpr (N > 1) {
    constexpr int A = N % 3 == 0 ? 3 : 5;
    composite_butterfly<A, N / A>(x);
  }
}

// Calls visit with the radix as a compile-time constant. The planner's RADICES lists the same ones.
template <class Visitor>
FC_INLINE void visit_radix(Index radix, Visitor visit) {
  switch (radix) {
    case 1:
      return visit(std::integral_constant<int, 1>{});
    case 2:
      return visit(std::integral_constant<int, 2>{});
    case 3:
      return visit(std::integral_constant<int, 3>{});
    case 4:
      return visit(std::integral_constant<int, 4>{});
    case 5:
      return visit(std::integral_constant<int, 5>{});
    case 6:
      return visit(std::integral_constant<int, 6>{});
    case 7:
      return visit(std::integral_constant<int, 7>{});
    case 8:
      return visit(std::integral_constant<int, 8>{});
    case 9:
      return visit(std::integral_constant<int, 9>{});
    case 10:
      return visit(std::integral_constant<int, 10>{});
    case 12:
      return visit(std::integral_constant<int, 12>{});
  }
}

}  // namespace
}  // namespace fastconv
