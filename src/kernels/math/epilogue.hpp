// What happens to sums while they are still in L1: the bias and the activation. Those are chosen at run
// time, so that no algorithm is compiled once for each.
#pragma once

#include "kernels/math/activation.hpp"

namespace fastconv {
namespace {

// `rows` rows of vectors, `pitch` vectors apart.
template <class T>
struct VectorRows {
  Vec<T>* values;
  Index rows, pitch;
};

// An activation's argument is sum * gain + bias.
template <class T>
struct Affine {
  Vec<T> gain, bias;
  Vec<T> parameter = {};  // the activation's own
};

// The whole epilogue, for an activation that only clamps. It is cheap enough to do on the way to a store.
template <class T>
struct Clamp {
  Vec<T> gain, bias, floor, ceiling;
  FC_INLINE Vec<T> operator()(Vec<T> sum) const { return min(ceiling, max(floor, sum * gain + bias)); }
};

template <class A, class T>
FC_NOINLINE void activate_rows(const VectorRows<T>& sums, Index width, const Affine<T>& affine,
                               Vec<T>* target, Index target_pitch) {
  const auto [gain, bias, parameter] = affine;
  const Vec<T>* row = sums.values;
  for (Index y = sums.rows, pitch = sums.pitch; y > 0; --y, row += pitch, target += target_pitch) {
    for (Index x = 0; x < width; ++x) target[x] = A::apply(row[x] * gain + bias, parameter);
  }
}

template <class T>
struct Epilogue {
  explicit Epilogue(Activation activation, double parameter = 0) : parameter(T(parameter)) {
    Activations::visit(activation, [&](auto entry) {
      using A = decltype(entry);
      traits = A::kTraits, prescale = T(A::kPrescale), apply = activate_rows<A, T>;
    });
    if (activation == kActivation<Relu> || activation == kActivation<Relu6>) floor = 0;
    if (activation == kActivation<Relu6>) ceiling = 6;
    clamps = floor == 0 || activation == kActivation<Identity>;
  }

  Clamp<T> clamp(const Affine<T>& affine) const {
    return {affine.gain, affine.bias, broadcast(floor), broadcast(ceiling)};
  }

  void in_place(const VectorRows<T>& sums, Index width, Vec<T> bias = Vec<T>{}) const {
    apply(sums, width, {broadcast(prescale), bias * prescale, broadcast(parameter)}, sums.values, sums.pitch);
  }

  ActivationTraits traits;
  bool clamps;  // the activation does no more than keep its argument between these two
  T floor = -T(__builtin_inf()), ceiling = T(__builtin_inf());
  T parameter;
  T prescale;  // what apply() needs its Affine multiplied by
  decltype(&activate_rows<Identity, T>) apply;
};

}  // namespace
}  // namespace fastconv
