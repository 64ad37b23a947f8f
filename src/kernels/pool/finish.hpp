// The last step of a tile: turns accumulators into output elements.
#pragma once

#include "kernels/pool/loaders.hpp"

namespace fastconv {
namespace {

constexpr Index kWriteAhead = 2048;  // bytes

struct Finish {
  Grid source, target;
  Extent extent;
  Index flip;
  // An output is divided by `divisor`, or if there are `factors` (of the output's type), by its own one of
  // those times its line's.
  double divisor;
  double reciprocal;  // of the divisor, if multiplying by it is the same, and otherwise 0
  Grid factors;
  const double* line_factors;  // as (plane, row)
  double scale;                // that the values had when they were loaded
};

// Returns whether every sum was finite.
using FinishFunction = bool (*)(const Finish&);

// A whole vector of Out, from as many values of type T. Narrowing keeps the low bits.
template <class Out, class T>
FC_INLINE Vec<Out> load_as(const char* source) {
  if constexpr (sizeof(Out) >= sizeof(T)) {
    return load_widened<Out, T>(source);
  } else {
    using Wider = std::conditional_t<sizeof(Out) == 1, std::int16_t, std::int32_t>;
    const char* second = source + kLanes<Wider> * sizeof(T);
    return shuffle<EvenLanes>((Vec<Out>)load_as<Wider, T>(source), (Vec<Out>)load_as<Wider, T>(second));
  }
}

// Stores convert(values, plane, row, x, lanes) throughout the target. If `Spill`, a row's last vector may run
// on into the rows that are written after it, which is quicker than a partial store.
template <class Out, class T, bool Spill = true, class Convert>
FC_INLINE void finish_lines(const Finish& finish, Convert convert) {
  constexpr Index L = kLanes<Out>, kSize = sizeof(Out);
  const auto [planes, rows, width] = finish.extent;
  const Grid from = finish.source, to = finish.target;
  const bool dense =
      (rows == 1 || to.row == width * kSize) && (planes == 1 || to.plane == rows * width * kSize);
  Index room = Spill && dense ? planes * rows * width : 0;
  for (Index p = 0; p < planes; ++p) {
    for (Index r = 0; r < rows; ++r, room -= width) {
      const char* source = from.line(p, r);
      char* target = to.line(p, r);
      Index x = 0;
      for (; x + L < width; x += L) {
        __builtin_prefetch(target + x * kSize + kWriteAhead, 1);
        store(target + x * kSize, convert(load_as<Out, T>(source + x * sizeof(T)), p, r, x, L));
      }
      const Vec<Out> last = convert(load_as<Out, T>(source + x * sizeof(T)), p, r, x, width - x);
      if (x + L <= room) {
        store(target + x * kSize, last);
      } else {
        store_first(target + x * kSize, last, width - x);
      }
    }
  }
}

// Undoes what Flipped or Ranked did on loading. Floats pass through as their bits.
template <class Out, class T, bool WasRanked = false>
bool finish_bits(const Finish& finish) {
  const Out flip = Out(finish.flip);
  finish_lines<Out, T>(finish, [&](Vec<Out> bits, Index, Index, Index, Index) FC_LAMBDA_INLINE {
    if constexpr (WasRanked) bits = reorder_bits(bits);
    return bits ^ flip;
  });
  return true;
}

// A true division, so that the mean of equal integers is that integer.
template <class Out>
FC_INLINE Vec<Out> divide(const Finish& finish, Vec<Out> sums, Index p, Index r, Index x) {
  if (finish.reciprocal) return sums * Out(finish.reciprocal);
  if (!finish.factors.data) return sums / Out(finish.divisor);
  const Vec<Out> factors = load<Out>(finish.factors.line(p, r) + x * sizeof(Out));
  return sums /
         (finish.line_factors ? factors * Out(finish.line_factors[p * finish.extent.rows + r]) : factors);
}

template <class Out, class T>
bool finish_sums(const Finish& given) {
  using Word = Bits<Out>;
  const Finish finish = given;
  Vec<Word> not_finite{};
  finish_lines<Out, T>(finish, [&](Vec<Out> sums, Index p, Index r, Index x, Index lanes) FC_LAMBDA_INLINE {
    if constexpr (std::is_floating_point_v<T>) {
      const auto nan_or_zero = (Vec<Word>)(sums - sums);
      not_finite |= lanes == kLanes<Out> ? nan_or_zero : nan_or_zero & (lane_numbers<Word>() < Word(lanes));
    }
    return divide<Out>(finish, sums, p, r, x);
  });
  return !any_bits(not_finite);
}

// Means of integers, rounded to the nearest with ties to even. The sums must be small enough for floats to
// tell.
template <class Out>
bool finish_rounded(const Finish& given) {
  const Finish finish = given;
  const float rounder = 3 << 22;  // adding it leaves the integer in the low bits
  const auto [planes, rows, width] = finish.extent;
  for (Index p = 0; p < planes; ++p) {
    for (Index r = 0; r < rows; ++r) {
      char* sums = finish.source.line(p, r);
      for (Index left = width; left > 0; left -= kLanes<float>, sums += kVectorBytes) {
        store_first(sums, divide<float>(finish, load_widened<float, std::int32_t>(sums), p, r, 0) + rounder,
                    min<Index>(left, kLanes<float>));
      }
    }
  }
  return finish_bits<Out, std::int32_t>(finish);
}

// Replaces the outputs that are not finite, from sums of values that were scaled down so as not to overflow.
template <class T>
bool repair_sums(const Finish& finish) {
  finish_lines<T, T, false>(
      finish, [&](Vec<T> sums, Index p, Index r, Index x, Index lanes) FC_LAMBDA_INLINE {
        const Vec<T> first = load_first<T>(finish.target.line(p, r) + x * sizeof(T), lanes);
        return first - first == 0 ? first : divide<T>(finish, sums, p, r, x) * T(1 / finish.scale);
      });
  return true;
}

}  // namespace
}  // namespace fastconv
