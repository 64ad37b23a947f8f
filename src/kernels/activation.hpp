// Activations. Each keeps NaN, stays inside its range, and keeps relative accuracy in the tails.
#pragma once

#include "kernels/geometry.hpp"
#include "kernels/vec.hpp"

namespace fastconv {
namespace {

// 2^f is (even + odd) / (even - odd) for f in [-1/2, 1/2]: a Pade approximant, good to 6e-9 in float
// and 9e-16 in double. Sigmoid and tanh divide anyway, so the fraction costs half of a polynomial.
template <class V>
struct PowerParts {
  V even, odd;
};

template <class V>
FC_INLINE PowerParts<V> power_parts(V f) {
  using T = Element<V>;
  constexpr double c1 = 0.6931471805599453, c2 = c1 * c1, c3 = c2 * c1, c4 = c2 * c2, c5 = c4 * c1;
  const V square = f * f;
  if constexpr (sizeof(T) == 4) {
    return {square * T(c2 / 10) + T(1), (square * T(c3 / 120) + T(c1 / 2)) * f};
  } else {
    return {(square * (c4 / 1008) + c2 / 9) * square + 1.0,
            ((square * (c5 / 30240) + c3 / 72) * square + c1 / 2) * f};
  }
}

// activate<A> takes its argument times this, which callers fold into the addition of the bias.
template <Activation A>
constexpr double kPrescale = A == Activation::sigmoid ? -1.4426950408889634
                             : A == Activation::tanh  ? 2.8853900817779268
                                                      : 1;

template <Activation A, class V>
FC_INLINE V activate(V t) {
  using T = Element<V>;
  if constexpr (A == Activation::relu) {
    return max(V{}, t);
  } else if constexpr (A == Activation::abs) {
    return absolute(t);
  } else if constexpr (A == Activation::sigmoid) {
    const auto [fraction, power] = split_power_of_two(t);
    const auto [even, odd] = power_parts(fraction);
    const V below = even - odd;
    return below / ((even + odd) * power + below);
  } else if constexpr (A == Activation::tanh) {
    // (2^t - 1) / (2^t + 1), arranged so that nothing cancels near zero.
    const auto [fraction, power] = split_power_of_two(min(broadcast(T(64)), absolute(t)));
    const auto [even, odd] = power_parts(fraction);
    const V above = (power * T(0.5) - T(0.5)) * (even + odd) + odd;
    return with_sign_of(above / (above + (even - odd)), t);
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
