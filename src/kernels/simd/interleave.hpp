// Moves data between arrays, where each lane's values form a run, and vectors, which hold one value of each.
#pragma once

#include "kernels/simd/vec.hpp"

namespace fastconv {
namespace {

// One running pointer; the compiler would otherwise keep one for each lane, and spill them.
template <class Pointer>
FC_INLINE Pointer advance(Pointer pointer, Index bytes) {
  asm("" : "+r"(pointer));
  return pointer + bytes;
}

// Where successive vectors go: `step` apart, in rows of `width` that start `pitch` apart.
template <class T>
struct Places {
  Vec<T>* first;
  Index step = 1, width = 0, pitch = 0;  // a width of zero never ends
};

// Lane l of vector i is element i of the contiguous run at source + l * lane_stride. Lanes from `lanes` on
// become zero. The next call will read `ahead` bytes further on.
template <class T>
FC_NOINLINE void interleave(const char* source, Index lane_stride, Index lanes, Index count,
                            const Places<T>& places, Index ahead = 0) {
  Vec<T>* target = places.first;
  const Index step = places.step, row_width = places.width, last_step = places.pitch - (row_width - 1) * step;
  Index left = row_width;
  constexpr int L = kLanes<T>;
  const auto square = [&](Index i, Index width, Index lanes) FC_LAMBDA_INLINE {
    Vec<T> rows[L];
    const char* run = source + i * sizeof(T);
    FC_UNROLL
    for (int lane = 0; lane < L; ++lane, run = advance(run, lane_stride)) {
      rows[lane] = lane >= lanes ? Vec<T>{} : width == L ? load<T>(run) : load_first<T>(run, width);
      if (lane < lanes) __builtin_prefetch(run + ahead, 0, 2);
    }
    transpose(rows);
    FC_UNROLL
    for (int j = 0; j < L; ++j) {
      if (j >= width) break;
      *target = rows[j];
      target += --left ? step : last_step;
      left = left ? left : row_width;
    }
  };
  Index i = 0;
  if (lanes == L) {
    for (; i + L <= count; i += L) square(i, L, L);
  }
  for (; i < count; i += L) square(i, min<Index>(L, count - i), lanes);
}

struct AsGiven {
  template <class V>
  FC_INLINE V operator()(V value) const {
    return value;
  }
};

// Stores finish(values[i])[lane] at target + lane * lane_stride + i * stride. Stores to so many places defeat
// the processor's own prefetching, so `ahead` says how many bytes further on the next call will store.
template <class T, class Finish = AsGiven>
FC_NOINLINE void deinterleave(const Vec<T>* values, Index count, Index lanes, char* target, Index lane_stride,
                              Index stride, Index ahead = 0, const Finish& given = {}) {
  constexpr int L = kLanes<T>;
  const Finish finish = given;  // a copy, which the stores cannot alias
  if (lane_stride == sizeof(T)) {
    for (Index i = 0; i < count; ++i, target += stride) {
      store_first(target, finish(values[i]), lanes);
      __builtin_prefetch(target + ahead, 0, 2);
    }
    return;
  }
  if (stride != sizeof(T) || count == 1) {
    for (Index lane = 0; lane < lanes; ++lane) {
      for (Index i = 0; i < count; ++i)
        store(target + lane * lane_stride + i * stride, T(finish(values[i])[lane]));
    }
    return;
  }
  const auto square = [&](Index i, Index width, Index lanes) FC_LAMBDA_INLINE {
    Vec<T> rows[L];
    FC_UNROLL
    for (int j = 0; j < L; ++j) rows[j] = finish(values[i + min<Index>(j, width - 1)]);
    transpose(rows);
    char* run = target + i * sizeof(T);
    FC_UNROLL
    for (int lane = 0; lane < L; ++lane, run = advance(run, lane_stride)) {
      if (lane >= lanes) break;
      width == L ? store(run, rows[lane]) : store_first(run, rows[lane], width);
      __builtin_prefetch(run + ahead, 0, 2);
    }
  };
  Index i = 0;
  if (lanes == L) {
    for (; i + L <= count; i += L) square(i, L, L);
  }
  for (; i < count; i += L) square(i, min<Index>(L, count - i), lanes);
}

}  // namespace
}  // namespace fastconv
