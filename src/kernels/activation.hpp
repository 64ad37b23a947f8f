// Activations. Each keeps NaN, stays inside its range, and keeps relative accuracy in the tails.
#pragma once

#include "kernels/geometry.hpp"
#include "kernels/vec.hpp"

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

// activate<A> takes its argument times this, which callers fold into the addition of the bias.
template <Activation A>
constexpr double kPrescale = A == Activation::sigmoid ? -1.4426950408889634 : 1;

template <Activation A, class V>
FC_INLINE V activate(V t) {
  if constexpr (A == Activation::relu) {
    return max(V{}, t);
  } else if constexpr (A == Activation::abs) {
    return absolute(t);
  } else if constexpr (A == Activation::sigmoid) {
    const auto split = split_power_of_two(t);
    const auto [even, odd] = power_parts(split.fraction);
    const V below = even - odd;
    return below / (split.times_power(even + odd) + below);
  } else if constexpr (A == Activation::tanh) {
    return hyperbolic_tangent(t);
  } else {
    return t;
  }
}

// Calls visit with the activation as a compile-time constant: decltype(argument)::value.
template <class Visitor>
FC_INLINE auto visit_activation(Activation activation, Visitor visit) {
  using A = Activation;
  switch (activation) {
    case A::relu:
      return visit(std::integral_constant<A, A::relu>{});
    case A::abs:
      return visit(std::integral_constant<A, A::abs>{});
    case A::sigmoid:
      return visit(std::integral_constant<A, A::sigmoid>{});
    case A::tanh:
      return visit(std::integral_constant<A, A::tanh>{});
    default:
      return visit(std::integral_constant<A, A::none>{});
  }
}

}  // namespace
}  // namespace fastconv
