// Batcher's odd-even networks, on vectors in registers. The compiler drops what leads to no used result.
#pragma once

#include "kernels/simd/vec.hpp"

namespace fastconv {
namespace {

// Merges M sorted values with N others. Both lie Step apart.
template <int M, int N, int Step = 1, class V>
FC_INLINE void merge_sorted(const V* a, const V* b, V* out) {
  if constexpr (M == 0 || N == 0) {
    FC_UNROLL
    for (int i = 0; i < M + N; ++i) out[i] = (M ? a : b)[i * Step];
  } else if constexpr (M == 1 && N == 1) {
    out[0] = min(*a, *b), out[1] = max(*a, *b);
  } else {
    constexpr int kEven = (M + 1) / 2 + (N + 1) / 2, kOdd = M / 2 + N / 2;
    V even[kEven], odd[kOdd];
    merge_sorted<(M + 1) / 2, (N + 1) / 2, 2 * Step>(a, b, even);
    merge_sorted<M / 2, N / 2, 2 * Step>(M > 1 ? a + Step : a, N > 1 ? b + Step : b, odd);
    out[0] = even[0];
    FC_UNROLL
    for (int i = 0; i < (M + N - 1) / 2; ++i)
      out[2 * i + 1] = min(odd[i], even[i + 1]), out[2 * i + 2] = max(odd[i], even[i + 1]);
    if constexpr (kEven == kOdd) out[M + N - 1] = odd[kOdd - 1];
    if constexpr (kEven == kOdd + 2) out[M + N - 1] = even[kEven - 1];
  }
}

template <int N, class V>
FC_INLINE void sort_values(const V* values, V* out) {
  if constexpr (N == 1) {
    *out = *values;
  } else {
    V low[N / 2], high[N - N / 2];
    sort_values<N / 2>(values, low);
    sort_values<N - N / 2>(values + N / 2, high);
    merge_sorted<N / 2, N - N / 2>(low, high, out);
  }
}

template <int Count, int N, class V>
FC_INLINE void merge_lists(const V (*lists)[N], V* out) {
  V earlier[Count * N];
  if constexpr (Count > 1) merge_lists<Count - 1>(lists, earlier);
  merge_sorted<N, (Count - 1) * N>(lists[Count - 1], earlier, out);
}

// The median of N + 1 sorted values and N others.
template <int N, class V>
FC_INLINE V median_of_sorted(const V* longer, const V* shorter) {
  V value = longer[N];
  FC_UNROLL
  for (int i = 0; i < N; ++i) value = min(value, max(longer[i], shorter[N - 1 - i]));
  return value;
}

}  // namespace
}  // namespace fastconv
