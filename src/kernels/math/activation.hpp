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

template <class V>
FC_INLINE PowerParts<V> power_parts(V f) {
  const V square = f * f;
  if constexpr (sizeof(Element<V>) == 4) {
    return {square * 0.039938978f + 1.0f, f * 0.34657152f};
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

// The table. To add an activation, write its entry and list it in Activations.
//
// apply() takes its argument times kPrescale, which callers fold into the addition of the bias. If the entry
// is differentiable, derivative(y, gain) is that of gain * f(z) where that equals y.
struct Unscaled {
  static constexpr double kPrescale = 1;
};

struct Identity : Unscaled {
  static constexpr ActivationTraits kTraits = {.name = "", .monotone = true, .homogeneous = true};
  template <class V>
  static FC_INLINE V apply(V z) {
    return z;
  }
};

struct Relu : Unscaled {
  static constexpr ActivationTraits kTraits = {
      .name = "relu", .monotone = true, .homogeneous = true, .differentiable = true};
  template <class V>
  static FC_INLINE V apply(V z) {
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
  static FC_INLINE V apply(V z) {
    return absolute(z);
  }
};

struct Sigmoid {
  static constexpr ActivationTraits kTraits = {
      .name = "sigmoid", .monotone = true, .differentiable = true, .costly = true};
  static constexpr double kPrescale = -1.4426950408889634;
  template <class V>
  static FC_INLINE V apply(V t) {
    const auto split = split_power_of_two(t);
    const auto [even, odd] = power_parts(split.fraction);
    const V below = even - odd;
    return below / (split.times_power(even + odd) + below);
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
  static FC_INLINE V apply(V z) {
    return hyperbolic_tangent(z);
  }
  template <class T>
  static FC_INLINE T derivative(T y, T gain) {
    return (1 / gain) * (gain - y) * (gain + y);
  }
};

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
    ((std::is_same_v<Entry, Entries> || (++place, false)) || ...);
    return Activation(place);
  }
};

using Activations = ActivationTable<Identity, Relu, Abs, Sigmoid, Tanh>;

template <class Entry>
constexpr Activation kActivation = Activations::code<Entry>();

}  // namespace
}  // namespace fastconv
