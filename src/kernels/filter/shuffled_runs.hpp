// Sums and extremes of short runs along a row, from shuffles of whole vectors.
#pragma once

#include "kernels/simd/vec.hpp"

namespace fastconv {
namespace {

// Where a vector fills a cache line, every shifted load would straddle two.
constexpr bool kShufflesRuns = kVectorBytes == 64;
constexpr int kLongestShuffledRun = 33;

template <int By>
struct Shifted {
  static constexpr int lane(int i) { return i + By; }
};

// The vector that starts `By` lanes into vector i. Lanes past the last vector are arbitrary.
template <int By, class V, int Count>
FC_INLINE V shifted(const V (&whole)[Count], int i) {
  constexpr int L = kLanes<Element<V>>;
  const V low = whole[min(i + By / L, Count - 1)], high = whole[min(i + By / L + 1, Count - 1)];
  return shuffle<Shifted<By % L>>(low, high);
}

// `spans` combine `Span` elements each, and `runs` as many as the lower bits of `size` say.
template <int Span, class V, int Count, class Combine>
FC_INLINE void extend_by_doubling(V (&spans)[Count], V (&runs)[Count], Index size, Combine combine) {
  if (size & Span) {
    FC_UNROLL
    for (int i = 0; i < Count; ++i)
      runs[i] = Span == 1 ? spans[i] : combine(spans[i], shifted<Span>(runs, i));
  }
  if constexpr (2 * Span <= kLongestShuffledRun) {
    if (size < 2 * Span) return;
    FC_UNROLL
    for (int i = 0; i < Count; ++i) spans[i] = combine(spans[i], shifted<Span>(spans, i));
    extend_by_doubling<2 * Span>(spans, runs, size, combine);
  }
}

// Combines the `size` elements from each place on, for N vectors of places. The runs reach one vector past
// those, or up to `After`, and no further vector is read.
template <int After, class V, int N, class Combine>
FC_INLINE void combine_neighbours(V (&results)[N], const Element<V>* source, Index size, V neutral,
                                  Combine combine) {
  constexpr int L = kLanes<Element<V>>;
  V spans[N + After], runs[N + After];
  FC_UNROLL
  for (int i = 0; i < N + After; ++i) {
    const Index at = i <= N ? i : min<Index>(i, N + (size - 2) / L);
    spans[i] = in_register(load<Element<V>>(source + at * L)), runs[i] = neutral;
  }
  extend_by_doubling<1>(spans, runs, size, combine);
  FC_UNROLL
  for (int i = 0; i < N; ++i) results[i] = runs[i];
}

}  // namespace
}  // namespace fastconv
