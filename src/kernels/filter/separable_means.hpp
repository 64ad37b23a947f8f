// Means of many runs, from partial sums that neighbouring windows share.
#pragma once

#include "kernels/filter/separable_sums.hpp"

namespace fastconv {
namespace {

// A mean never subtracts, so that a NaN or a huge value is felt in its own windows alone. One of more terms
// than this shares partial sums with its neighbours.
constexpr Index kLongestPlainMean = 7;

// Past this, the terms that a group of rows has in common are too many to add anew for each group.
FC_INLINE bool is_long_mean(const LinePass& pass) { return pass.form == LineForm::mean && pass.size > 48; }

constexpr Index mean_radix(Index terms) {
  return terms % 4 == 0 ? 4 : terms % 3 == 0 ? 3 : terms % 5 == 0 ? 5 : 4;
}

constexpr int mean_levels(Index terms) {
  return terms <= kLongestPlainMean ? 0 : 1 + mean_levels(terms / mean_radix(terms));
}

// Sums `size` runs that lie `step` apart, as sums of sums. `levels` has room for mean_levels() buffers.
template <class T>
void mean_by_levels(const T* source, Index step, Index size, Index count, T* target, T* levels,
                    Index level_size, const Finish<T>& finish, Lookahead& ahead) {
  Index terms[128], term_count = 0;  // each level leaves three at most
  const T* level = source;
  for (; size > kLongestPlainMean; level = levels, levels += level_size) {
    const Index radix = mean_radix(size), groups = size / radix;
    for (Index k = groups * radix; k < size; ++k) terms[term_count++] = level - source + k * step;
    const Index group[] = {0, step, 2 * step, 3 * step, 4 * step};
    size = groups, step *= radix;
    sum_runs<LineForm::mean, T>({level, group, nullptr, radix, 1, count + (size - 1) * step, levels, 0}, {},
                                ahead);
  }
  for (Index k = 0; k < size; ++k) terms[term_count++] = level - source + k * step;
  sum_runs<LineForm::mean, T>({source, terms, nullptr, term_count, 1, count, target, 0}, finish, ahead);
}

// A window is the end of one group of runs and the start of the next. This extends the start by `newest`.
template <class T>
FC_NOINLINE void mean_of_parts(const T* end, T* start, const T* newest, bool restarts, Index count, T* target,
                               const Finish<T>& finish, Lookahead& ahead) {
  for_each_tile<T>(0, count, [&](Index first, auto vectors) FC_LAMBDA_INLINE {
    ahead.advance();
    Vec<T> sums[decltype(vectors)::value];
    FC_UNROLL
    for (int v = 0; v < decltype(vectors)::value; ++v) {
      const Index i = first + v * kLanes<T>;
      const Vec<T> so_far = restarts ? load<T>(newest + i) : load<T>(start + i) + load<T>(newest + i);
      store(start + i, so_far);
      sums[v] = so_far + load<T>(end + i);
    }
    finish.put(sums, target, 0, first);
  });
}

}  // namespace
}  // namespace fastconv
