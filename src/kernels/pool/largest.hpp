// Finds where the largest value of a window lies, in each lane.
#pragma once

#include "kernels/simd/vec.hpp"

namespace fastconv {
namespace {

template <class T>
struct Choice {
  Vec<T> value;
  Vec<Bits<T>> place;

  // The first of equal values wins, and the last of several NaNs.
  FC_INLINE void offer(Vec<T> other, Vec<Bits<T>> where) {
    const auto wins = (other > value) | (other != other);
    place = wins ? where : place, value = wins ? other : value;
  }

  FC_INLINE void offer_number(Vec<T> other, Vec<Bits<T>> where) {
    place = other > value ? where : place, value = max(other, value);
  }
};

// for_each(visit) calls visit(place) for every tap in order, from place 0, and tap(place) loads one.
// Comparisons are the bottleneck, so these ignore NaN. The sum of the values shows whether there may be one.
template <class T, class ForEach, class Tap>
FC_INLINE Choice<T> largest_if_no_nan(ForEach for_each, Tap tap, Vec<T>& sum) {
  Choice<T> best{sum = tap(0), {}};
  for_each([&](Index place) FC_LAMBDA_INLINE {
    if (__builtin_constant_p(place) && place == 0) return;
    const Vec<T> value = tap(place);
    best.offer_number(value, broadcast(Bits<T>(place)));
    if constexpr (std::is_floating_point_v<T>) sum += value;
  });
  return best;
}

template <class T, class ForEach, class Tap>
FC_INLINE Choice<T> find_largest(ForEach for_each, Tap tap) {
  Vec<T> sum;
  Choice<T> best = largest_if_no_nan<T>(for_each, tap, sum);
  if (__builtin_expect(any_nan(sum), false))
    for_each([&](Index place) FC_LAMBDA_INLINE { best.offer(tap(place), broadcast(Bits<T>(place))); });
  return best;
}

}  // namespace
}  // namespace fastconv
