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

// Along a row, a mean of so many terms takes running sums instead, in chunks of about the root of its size.
constexpr Index kLeastScannedMean = 512;

template <class T>
Index scan_chunk(Index size) {
  return round_up(2 * Index(__builtin_sqrt(double(size))), kRunVectors * kLanes<T>);
}

// Lanes move up or down, and those of the second vector take their places.
template <int Lanes, int By>
struct Moved {
  static constexpr int lane(int i) { return i - By >= 0 && i - By < Lanes ? i - By : Lanes; }
};
template <int Lane>
struct Repeated {
  static constexpr int lane(int) { return Lane; }
};

// Each lane plus all those below it, or with a direction of -1 above it.
template <int Direction, int By = 1, class V>
FC_INLINE V running_sums(V value) {
  constexpr int L = kLanes<Element<V>>;
  if constexpr (By < L) {
    return running_sums<Direction, 2 * By>(value + shuffle<Moved<L, Direction * By>>(value, V{}));
  } else {
    return value;
  }
}

// In every lane.
template <class T>
FC_INLINE Vec<T> total_of(const T* values, Index count) {
  constexpr Index L = kLanes<T>;
  Vec<T> sums[2] = {};
  Index i = 0;
  for (; i + 2 * L <= count; i += 2 * L) sums[0] += load<T>(values + i), sums[1] += load<T>(values + i + L);
  for (; i < count; i += L) sums[0] += load_first<T>(values + i, min(count - i, L));
  return shuffle<Repeated<L - 1>>(running_sums<1>(sums[0] + sums[1]), Vec<T>{});
}

// A window is the rest of its first chunk, a middle that the chunk's windows share, and what follows that.
// `room` holds a chunk, and a value for each chunk of the source.
template <class T>
FC_NOINLINE void mean_by_scans(const T* source, Index size, Index count, T* target, T* room,
                               const Finish<T>& finish) {
  constexpr int L = kLanes<T>;
  const Index chunk = scan_chunk<T>(size), whole = size / chunk;
  T *const rests = room, *const totals = room + chunk;
  for (Index j = 1; j < ceil_div(count, chunk) + whole - 1; ++j)
    totals[j] = total_of(source + j * chunk, chunk)[0];
  for (Index first = 0; first < count; first += chunk, source += chunk) {
    Vec<T> carry =
        total_of(totals + first / chunk + 1, whole - 1) + total_of(source + whole * chunk, size % chunk);
    for (Index i = chunk - L; i >= 0; i -= L) {
      const Vec<T> sums = running_sums<-1>(load<T>(source + i));
      store(rests + i, sums + carry);
      carry += shuffle<Repeated<0>>(sums, sums);
    }
    carry = Vec<T>{};
    for_each_tile<T>(0, min(chunk, count - first), [&](Index start, auto vectors) FC_LAMBDA_INLINE {
      Vec<T> means[decltype(vectors)::value];
      FC_UNROLL
      for (int v = 0; v < decltype(vectors)::value; ++v) {
        const Vec<T> sums = running_sums<1>(load<T>(source + size + start + v * L));
        means[v] = load<T>(rests + start + v * L) + (shuffle<Moved<L, 1>>(sums, Vec<T>{}) + carry);
        carry += shuffle<Repeated<L - 1>>(sums, sums);
      }
      finish.put(means, target, 0, first + start);
    });
  }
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
