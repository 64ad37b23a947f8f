// Finds the values that a transform would smear over a whole tile: NaN, infinities and huge outliers.
// Drivers replace them with zero before the transform, and add their share to the outputs term by term.
//
// Magnitudes are compared as integers, which orders NaN above infinity.
#pragma once

#include "kernels/simd/vec.hpp"

namespace fastconv {
namespace {

template <class T>
struct Guard {
  using Magnitude = Bits<T>;
  static constexpr int kMantissa = sizeof(T) == 4 ? 23 : 52, kBias = sizeof(T) == 4 ? 127 : 1023;
  static constexpr Magnitude kNothing = ~(Magnitude(1) << (8 * sizeof(T) - 1));  // no value is above it

  // Outliers stand this many binary orders above everything else. Smooth tails have no such gap.
  static constexpr int kGap = 12;
  // From here, values may be outliers even where they are most of a tile, as in a no-data region.
  // Below it, such a gap is usually the round-off at the zeros of ordinary data.
  static constexpr int kHuge = kBias + 30;
  // From here, the sum over a tile could overflow.
  static constexpr int kUnsafe = 2 * kBias - 26;

  static FC_INLINE Magnitude magnitude(T value) {
    Magnitude bits;
    __builtin_memcpy(&bits, &value, sizeof bits);
    return bits & kNothing;
  }

  // A cheap first look, in each lane apart. Maxima of four values stand for the small end of the
  // range, because single values come close to zero by chance.
  class Screen {
   public:
    FC_INLINE void add(const Vec<T>* values, Index count) {
      const auto at = [&](Index i) { return (Vec<Magnitude>)values[min(i, count - 1)] & kNothing; };
      for (Index i = 0; i < count; i += 4) {
        const Vec<Magnitude> four = max(max(at(i), at(i + 1)), max(at(i + 2), at(i + 3)));
        peak_ = max(peak_, four);
        floor_ = min(floor_, (four - 1) & kNothing);  // zero becomes the largest
      }
    }

    // Non-zero in the lanes that need outlier_limit().
    FC_INLINE Vec<Magnitude> suspects() const {
      return (peak_ >= Magnitude(kHuge) << kMantissa) | (peak_ - floor_ >= Magnitude(kGap) << kMantissa);
    }

   private:
    Vec<Magnitude> peak_ = {}, floor_ = broadcast(kNothing);
  };

  // Among `count` values `stride` elements apart, the outliers are those whose magnitude is above the result.
  static FC_NOINLINE Magnitude outlier_limit(const T* values, Index count, Index stride) {
    std::int32_t histogram[2 * kBias + 2] = {};
    Index zeros = 0;
    for (Index i = 0; i < count; ++i) {
      const Magnitude bits = magnitude(values[i * stride]);
      zeros += bits == 0;
      ++histogram[bits >> kMantissa];
    }
    histogram[0] -= zeros;
    const auto below = [](int exponent) { return (Magnitude(exponent) << kMantissa) - 1; };
    Index above = count - zeros;
    for (int exponent = 0, previous = -1; exponent < kUnsafe; ++exponent) {
      if (histogram[exponent] == 0) continue;
      const bool huge = exponent >= kHuge, few = above <= count / 8;
      // With only zeros below, huge values are outliers if they are few or alike, as no-data marks are.
      const bool apart = previous < 0 ? huge && zeros > 0 && (few || histogram[exponent] == above)
                                      : exponent - previous >= kGap && (huge || few);
      if (apart) return below(exponent);
      above -= histogram[exponent];
      previous = exponent;
    }
    return above > 0 ? below(kUnsafe) : kNothing;
  }
};

}  // namespace
}  // namespace fastconv
