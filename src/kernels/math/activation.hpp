// Activations. Each keeps NaN, stays inside its range, and keeps relative accuracy in the tails.
#pragma once

#include "kernels/interface.hpp"
#include "kernels/simd/vec.hpp"

namespace fastconv {
namespace {

// 2^f is (even + odd) / (even - odd) for f in [-1/2, 1/2]: fits that are good to 4e-7 in float and to the
// last bit in double. The sigmoid divides anyway, so the fraction costs half of a polynomial.
template <class V>
struct PowerParts {
  V even, odd;
};

constexpr float kEvenTerm = 0.039938978f, kOddTerm = 0.34657152f;

template <class V>
FC_INLINE PowerParts<V> power_parts(V f) {
  const V square = f * f;
  if constexpr (sizeof(Element<V>) == 4) {
    return {square * kEvenTerm + 1.0f, f * kOddTerm};
  } else {
    return {(square * 0.00022892664520304958 + 0.05338207721958618) * square + 1.0,
            ((square * 5.2866829561414055e-06 + 0.004624790992390067) * square + 0.34657359027997264) * f};
  }
}

template <class V>
FC_INLINE V clamp_keeping_nan(V value, Element<V> limit) {
  return max(broadcast(-limit), min(broadcast(limit), value));
}

template <class V>
FC_INLINE V hyperbolic_tangent(V z) {
  if constexpr (sizeof(Element<V>) == 4) {
    // A minimax fit, good to 2e-8 up to 9. By 10 it has passed 1.
    z = clamp_keeping_nan(z, 10);
    const V s = z * z;
    const V above =
        (((s * 1.34197805e-8f + 2.06612302e-5f) * s + 3.49899401e-3f) * s + 0.133839785f) * s + 1.0f;
    const V below = (((s * 7.80471169e-7f + 3.29103507e-4f) * s + 2.58901984e-2f) * s + 0.467173f) * s + 1.0f;
    return clamp_keeping_nan(above * z / below, 1);
  } else {
    // (2^t - 1) / (2^t + 1), arranged so that nothing cancels near zero.
    const auto split = split_power_of_two(min(broadcast(64.0), absolute(z) * 2.8853900817779268));
    const auto [even, odd] = power_parts(split.fraction);
    const V above = (split.times_power(broadcast(0.5)) - 0.5) * (even + odd) + odd;
    return with_sign_of(above / (above + (even - odd)), z);
  }
}

// The normal distribution's tail beyond a, which is not negative: exp(-a^2 / 2) times a Chebyshev fit in
// (4 - a) / (4 + a), good to 2e-7 up to 15 in float and to the last bits up to 39 in double.
template <class V>
FC_INLINE V normal_tail(V a) {
  using T = Element<V>;
  constexpr float kSingle[] = {0.000108732505, -0.000401078204, -0.000920661747, 0.00189608321, 0.0151101291,
                               0.0466276544,   0.0967835371,    0.151974301,     0.188821293};
  constexpr double kDouble[] = {1.9209915568664053e-09, -3.293308225130058e-09, -1.5374501130872176e-08,
                                3.7316953254488135e-08, 6.124993669819732e-08,  -2.5319778530329685e-07,
                                -1.527703105200234e-07, 1.4783979460470218e-06, 1.7708295806143949e-07,
                                -8.785454710231863e-06, -4.764604315643522e-07, 5.777354654622549e-05,
                                3.333596752023297e-05,  -0.000407704585817509,  -0.0008699230798584109,
                                0.0018850472393354206,  0.015099143722055777,   0.046630464490000904,
                                0.09678435018556888,    0.1519741604929721,     0.18882128260393782};
  const V inverse = 4 / (4 + a), u = (inverse + inverse) - 1;
  V fit = {};
  FC_UNROLL
  for (int i = 0; i < (sizeof(T) == 4 ? 9 : 21); ++i)
    fit = fit * u + T(sizeof(T) == 4 ? kSingle[i % 9] : kDouble[i]);
  const auto split = split_power_of_two(a * a * T(-0.7213475204444817));
  const auto [even, odd] = power_parts(split.fraction);
  return split.times_power((even + odd) / (even - odd) * (fit * inverse));
}

// The table. To add an activation, write its entry and list it in Activations.
//
// apply() takes its argument times kPrescale, which callers fold into the addition of the bias, and the
// caller's one parameter. If the entry is differentiable, derivative(y, gain) is that of gain * f(z) where
// that equals y.
struct Unscaled {
  static constexpr double kPrescale = 1;
};

struct Identity : Unscaled {
  static constexpr ActivationTraits kTraits = {.name = "", .monotone = true, .homogeneous = true};
  template <class V>
  static FC_INLINE V apply(V z, V) {
    return z;
  }
};

struct Relu : Unscaled {
  static constexpr ActivationTraits kTraits = {
      .name = "relu", .monotone = true, .homogeneous = true, .differentiable = true};
  template <class V>
  static FC_INLINE V apply(V z, V) {
    return max(V{}, z);
  }
  template <class T>
  static FC_INLINE T derivative(T y, T gain) {
    return y > 0 ? gain : 0;
  }
};

struct Abs : Unscaled {
  static constexpr ActivationTraits kTraits = {.name = "abs", .homogeneous = true};
  template <class V>
  static FC_INLINE V apply(V z, V) {
    return absolute(z);
  }
};

struct Sigmoid {
  static constexpr ActivationTraits kTraits = {
      .name = "sigmoid", .monotone = true, .differentiable = true, .costly = true};
  static constexpr double kPrescale = -1.4426950408889634;
  template <class V>
  static FC_INLINE V apply(V t, V parameter) {
    return apply(split_power_of_two(t), parameter);
  }
  template <class V>
  static FC_INLINE V apply(SplitPower<V> split, V) {
    const V f = split.fraction;
    const auto [even, odd] = power_parts(f);
    // In float, Horner's rule gives the same two sums in a step less.
    constexpr bool kSingle = sizeof(Element<V>) == 4;
    const V below = kSingle ? (f * kEvenTerm - kOddTerm) * f + 1 : even - odd;
    const V above = kSingle ? below + f * (2 * kOddTerm) : even + odd;
    return below / (split.times_power(above) + below);
  }
  template <class T>
  static FC_INLINE T derivative(T y, T gain) {
    return (1 / gain) * y * (gain - y);
  }
};

struct Tanh : Unscaled {
  static constexpr ActivationTraits kTraits = {
      .name = "tanh", .monotone = true, .differentiable = true, .costly = true};
  template <class V>
  static FC_INLINE V apply(V z, V) {
    return hyperbolic_tangent(z);
  }
  template <class T>
  static FC_INLINE T derivative(T y, T gain) {
    return (1 / gain) * (gain - y) * (gain + y);
  }
};

struct LeakyRelu : Unscaled {  // a negative slope is allowed, so it is not always monotone
  static constexpr ActivationTraits kTraits = {.name = "leaky_relu", .homogeneous = true};
  template <class V>
  static FC_INLINE V apply(V z, V slope) {
    return z > 0 ? z : z * slope;
  }
};

struct Relu6 : Unscaled {
  static constexpr ActivationTraits kTraits = {.name = "relu6", .monotone = true};
  template <class V>
  static FC_INLINE V apply(V z, V) {
    return min(broadcast(Element<V>(6)), max(V{}, z));
  }
};

struct Silu : Unscaled {
  static constexpr ActivationTraits kTraits = {.name = "silu", .costly = true};
  template <class V>
  static FC_INLINE V apply(V z, V) {
    z = max(broadcast(Element<V>(-1000)), z);  // minus infinity would give a NaN
    return z * Sigmoid::apply(z * Element<V>(Sigmoid::kPrescale), z);
  }
};

struct Gelu : Unscaled {
  static constexpr ActivationTraits kTraits = {.name = "gelu", .costly = true};
  template <class V>
  static FC_INLINE V apply(V z, V) {
    const V limit = broadcast(Element<V>(sizeof(Element<V>) == 4 ? 13 : 37)), a = absolute(z);
    return max(V{}, z) - (a < limit ? a * normal_tail(min(limit, a)) : V{});
  }
};

// The first steps of an activation, whose result apply() also takes. A loop that does them one turn early
// keeps the processor's queues from filling with operations that wait.
template <class A, class V>
FC_INLINE auto begin_activation(V z) {
  if constexpr (std::is_same_v<A, Sigmoid>) {
    return split_power_of_two(z);
  } else {
    return z;
  }
}

template <class... Entries>
struct ActivationTable {
  // Calls visitor(entry), or nothing if there is no such entry.
  template <class Visitor>
  static FC_INLINE void visit(Activation activation, Visitor visitor) {
    int place = 0;
    ((place++ == int(activation) ? visitor(Entries{}) : void()), ...);
  }

  template <class Entry>
  static constexpr Activation code() {
    int place = 0;
    (void)((std::is_same_v<Entry, Entries> || (++place, false)) || ...);
    return Activation(place);
  }
};

using Activations = ActivationTable<Identity, Relu, Abs, Sigmoid, Tanh, LeakyRelu, Relu6, Silu, Gelu>;

template <class Entry>
constexpr Activation kActivation = Activations::code<Entry>();

}  // namespace
}  // namespace fastconv
