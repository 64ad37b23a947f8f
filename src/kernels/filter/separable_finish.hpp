// What happens to the sums of a pass on their way out of the registers.
#pragma once

#include "kernels/simd/vec.hpp"

namespace fastconv {
namespace {

typedef float HalfOfFloats __attribute__((vector_size(kVectorBytes / 2)));
FC_INLINE HalfOfFloats singles(Vec<double> value) { return __builtin_convertvector(value, HalfOfFloats); }
FC_INLINE Vec<float> singles(Vec<float> value) { return value; }

// GCC 12 widens half a vector in two steps, but the low half of a whole one in one.
template <class Half>
FC_INLINE Vec<double> doubles(Half half) {
  typedef double Twice __attribute__((vector_size(kVectorBytes * 2)));
  const Twice wide = __builtin_convertvector(resized<Vec<Element<Half>>>(half), Twice);
  return resized<Vec<double>>(wide);
}
FC_INLINE Vec<double> doubles(Vec<double> value) { return value; }

// Converts doubles to a type of 32 bits, changes them, and converts them back.
template <class Narrow, class Change>
FC_INLINE Vec<double> doubles_by_way_of(Vec<double> value, Change change) {
  typedef Narrow Half __attribute__((vector_size(kVectorBytes / 2)));
  return doubles(change(__builtin_convertvector(value, Half)));
}

template <class Narrow, class V, class Change>
FC_INLINE V by_way_of(V value, Change change) {
  if constexpr (sizeof(Element<V>) == 8) {
    return doubles_by_way_of<Narrow>(value, change);
  } else {
    return __builtin_convertvector(change(__builtin_convertvector(value, Vec<Narrow>)), V);
  }
}

// What a Finish does, for loops that are too short to ask each time. The first three combine.
enum Ending { kDivides = 1, kRounds = 2, kNarrows = 4, kAnyEnding = 8 };

// A mean's division, and the rounding between passes.
template <class T>
class Finish {
 public:
  // Returns false for the types that registers cannot round to.
  bool round_to(DType dtype) {
    to_float_ = dtype == DType::f32 && sizeof(T) == 8;
    mask_ = dtype == DType::i8 || dtype == DType::u8     ? 0xff
            : dtype == DType::i16 || dtype == DType::u16 ? 0xffff
                                                         : 0;
    bias_ = dtype == DType::i8 || dtype == DType::i16 ? mask_ / 2 + 1 : 0;
    return mask_ || dtype == DType::f32 || dtype == DType::f64;
  }

  // A fused product with a reciprocal in two parts rounds as the slow division does. Both parts are positive,
  // so that an infinity stays one.
  void divide_by(Index size) {
    divisor_ = T(size);
    const Vec<T> divisor = in_register(broadcast(divisor_));
    const Vec<T> high = in_register(1 / divisor * (1 - (sizeof(T) == 4 ? T(0x1p-22) : T(0x1p-51))));
    high_ = high[0], low_ = ((1 - high * divisor) / divisor)[0];
    const Vec<T> third = in_register(broadcast(T(1) / 3));
    multiplies_ = (1 - third * 3)[0] != 0 && size < (sizeof(T) == 4 ? 1 << 16 : 1 << 30);
  }

  // The target becomes `count` elements of the output itself, which holds T or else float32.
  Finish into_output(Index count, bool narrows) const {
    Finish direct = *this;
    direct.count_ = count, direct.narrows_ = narrows;
    return direct;
  }

  int ending() const {
    return divisor_ != 0 && !multiplies_
               ? kAnyEnding
               : multiplies_ * kDivides + (to_float_ || mask_) * kRounds + narrows_ * kNarrows;
  }

  // Stores vectors that follow one another from `column` on, or with a `pitch` one in each of N rows.
  // With a known ending they must all be whole.
  template <bool InColumn = false, int Known = kAnyEnding, int N>
  FC_INLINE void put(Vec<T> (&sums)[N], T* target, Index row_start, Index column, Index pitch = 0) const {
    const auto each = [&](auto change) FC_LAMBDA_INLINE {
      FC_UNROLL
      for (int i = 0; i < N; ++i) sums[i] = change(sums[i]);
    };
    using V = Vec<T>;
    constexpr bool kAsks = Known == kAnyEnding;
    if (kAsks ? multiplies_ : bool(Known & kDivides)) {
      each([&](V sum) FC_LAMBDA_INLINE { return sum * high_ + in_register(sum * low_); });
    } else if (kAsks && divisor_ != 0) {
      each([&](V sum) FC_LAMBDA_INLINE { return sum / divisor_; });
    }
    constexpr bool kMayRound = kAsks || (Known & kRounds);
    if (kMayRound && sizeof(T) == 8 && to_float_) {
      each([](V sum) FC_LAMBDA_INLINE { return by_way_of<float>(sum, [](auto same) { return same; }); });
    } else if (kMayRound && (!kAsks || mask_)) {
      const auto wrap = [&](auto whole) FC_LAMBDA_INLINE { return ((whole & mask_) ^ bias_) - bias_; };
      each([&](V sum) FC_LAMBDA_INLINE { return by_way_of<int>(sum, wrap); });
    }
    constexpr Index L = kLanes<T>;
    const Index first = row_start + column, step = InColumn ? pitch : L;
    if (kAsks && column + (InColumn ? 1 : N) * L > count_) {
      V spilled[N];
      FC_UNROLL
      for (int i = 0; i < N; ++i) spilled[i] = sums[i];
      put_last(spilled, N, target, first, step, count_ - column, InColumn ? 0 : L);
    } else if (sizeof(T) == 8 && (kAsks ? narrows_ : bool(Known & kNarrows))) {
      FC_UNROLL
      for (int i = 0; i < N; ++i)
        store(reinterpret_cast<float*>(target) + first + i * step, singles(sums[i]));
    } else {
      FC_UNROLL
      for (int i = 0; i < N; ++i) store(target + first + i * step, sums[i]);
    }
  }

 private:
  FC_NOINLINE void put_last(const Vec<T>* sums, int vectors, T* target, Index at, Index step, Index left,
                            Index used) const {
    for (int i = 0; i < vectors && left > 0; ++i, at += step, left -= used) {
      const auto put = [&](auto* elements, auto values) {
        if (left >= kLanes<T>) return store(elements + at, values);
        for (int lane = 0; lane < kLanes<T> - 1; ++lane) {
          if (lane < left) store(elements + at + lane, values[lane]);
        }
      };
      narrows_ ? put(reinterpret_cast<float*>(target), singles(sums[i])) : put(target, sums[i]);
    }
  }

  Index count_ = INT64_MAX;
  T divisor_ = 0, high_ = 0, low_ = 0;
  int mask_ = 0, bias_ = 0;
  bool multiplies_ = false, to_float_ = false, narrows_ = false;
};

}  // namespace
}  // namespace fastconv
