// Short passes along a row of single elements. They load whole vectors once, and shuffle them.
#pragma once

#include "kernels/filter/separable_sums.hpp"
#include "kernels/filter/shuffled_runs.hpp"

namespace fastconv {
namespace {

constexpr int kLongestShuffledSum = 17;

template <LineForm Form, class V, int Count, int... K>
FC_INLINE V weigh_pairs(const V (&whole)[Count], int i, const V* weights, std::integer_sequence<int, K...>) {
  constexpr int kHalf = sizeof...(K);
  V sum = in_register(shifted<kHalf>(whole, i) * weights[kHalf]);
  ((sum += product(pair_of<Form>(shifted<K>(whole, i), shifted<2 * kHalf - K>(whole, i)), weights[K])), ...);
  return sum;
}

template <LineForm Form, int Size, class T>
FC_NOINLINE void sum_neighbours(const RunSums<T>& job, const Finish<T>& given, Lookahead& lookahead) {
  constexpr int L = kLanes<T>, kAfter = ceil_div(Size - 1, L);
  const RunSums<T> runs = job;
  const Finish<T> finish = given;
  Lookahead ahead = lookahead;
  Vec<T> weights[Size / 2 + 1];
  for (int k = 0; k <= Size / 2 && kPairs<Form>; ++k) weights[k] = broadcast(runs.weights[k]);
  for_each_tile<T>(0, runs.count, [&](Index first, auto vectors) FC_LAMBDA_INLINE {
    constexpr int N = decltype(vectors)::value;
    ahead.advance();
    const T* source = runs.source + first;
    Vec<T> whole[N + kAfter], sums[N];
    FC_UNROLL
    for (int i = 0; i < N + kAfter; ++i) whole[i] = in_register(load<T>(source + i * L));
    FC_UNROLL
    for (int i = 0; i < N; ++i) {
      if constexpr (kPairs<Form>) {
        sums[i] = weigh_pairs<Form>(whole, i, weights, std::make_integer_sequence<int, Size / 2>{});
      } else {
        static_assert(Size == 3);
        sums[i] = whole[i] + shifted<1>(whole, i) + shifted<2>(whole, i);
      }
    }
    if constexpr (kPairs<Form>)
      mend_overflow(sums,
                    [&](int i) { return sum_widely(source + i * L, runs.offsets, runs.weights, Size); });
    finish.put(sums, runs.target, 0, first);
  });
  lookahead.next = ahead.next;
}

// For windows that reach up to so many vectors past their own.
template <int After, class T>
FC_NOINLINE void mean_of_neighbours(const RunSums<T>& job, const Finish<T>& given, Lookahead& lookahead) {
  const RunSums<T> runs = job;
  const Finish<T> finish = given;
  Lookahead ahead = lookahead;
  for_each_tile<T>(0, runs.count, [&](Index first, auto vectors) FC_LAMBDA_INLINE {
    constexpr int N = decltype(vectors)::value;
    ahead.advance();
    Vec<T> means[N];
    combine_neighbours<After>(means, runs.source + first, runs.size, -Vec<T>{},
                              [](Vec<T> a, Vec<T> b) FC_LAMBDA_INLINE { return a + b; });
    finish.put(means, runs.target, 0, first);
  });
  lookahead.next = ahead.next;
}

// Null if no loop here suits the pass.
template <class T, int Size = 3>
RunSummer<T> neighbour_summer(const LinePass& pass) {
  if constexpr (kShufflesRuns && Size <= kLongestShuffledSum) {
    if (pass.form == LineForm::mean && pass.size > 1 && pass.size <= kLongestShuffledRun) {
      if (pass.size == 3) return sum_neighbours<LineForm::mean, 3, T>;
      if (pass.size <= kLanes<T> + 1) return mean_of_neighbours<1, T>;
      if (pass.size <= 2 * kLanes<T> + 1) return mean_of_neighbours<2, T>;
      return mean_of_neighbours<(kLongestShuffledRun - 1) / kLanes<T>, T>;
    }
    if (pass.size != Size) return neighbour_summer<T, Size + 2>(pass);
    if (pass.form == LineForm::symmetric) return sum_neighbours<LineForm::symmetric, Size, T>;
    if constexpr (Size == 3 || Size == 9) {  // Sobel's, and the derivative of a Gaussian of unit width
      if (pass.form == LineForm::antisymmetric) return sum_neighbours<LineForm::antisymmetric, Size, T>;
    }
  }
  return nullptr;
}

}  // namespace
}  // namespace fastconv
