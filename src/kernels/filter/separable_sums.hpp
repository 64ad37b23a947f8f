// The arithmetic of one pass: sums of shifted runs of a buffer. Runs are rounded up to whole vectors.
#pragma once

#include "kernels/filter/separable.hpp"
#include "kernels/simd/tile.hpp"

namespace fastconv {
namespace {

constexpr int kRunVectors = 8;  // enough sums in flight to hide the latency of an addition

// Cache lines to fetch a few at a time between sums, so that memory and arithmetic overlap.
struct Lookahead {
  const char **next, **end;
  Index lines_per_tile;

  FC_INLINE void advance() {
    const char** stop = next + min<Index>(lines_per_tile, end - next);
    for (const char** line = next; line < stop; ++line) __builtin_prefetch(*line, 0, 2);
    next = stop;
  }
};

// Converts doubles to a type of 32 bits, changes them, and converts them back.
template <class Narrow, class Change, int... I>
FC_INLINE Vec<double> by_way_of(Vec<double> value, Change change, std::integer_sequence<int, I...>) {
  typedef Narrow Half __attribute__((vector_size(kVectorBytes / 2)));
  typedef double Twice __attribute__((vector_size(kVectorBytes * 2)));
  const Half half = change(__builtin_convertvector(value, Half));
  // GCC 12 widens half a vector in two steps, but the low half of a whole one in one.
  const Vec<Narrow> whole = __builtin_shufflevector(half, half, I..., (I * 0 - 1)...);
  const Twice wide = __builtin_convertvector(whole, Twice);
  return __builtin_shufflevector(wide, wide, I...);
}

template <class Narrow, class V, class Change>
FC_INLINE V by_way_of(V value, Change change) {
  if constexpr (sizeof(Element<V>) == 8) {
    return by_way_of<Narrow>(value, change, std::make_integer_sequence<int, kLanes<double>>{});
  } else {
    return __builtin_convertvector(change(__builtin_convertvector(value, Vec<Narrow>)), V);
  }
}

// What happens to sums on their way out of the registers: a mean's division, and the rounding between passes.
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

  template <int N>
  FC_INLINE void operator()(Vec<T> (&sums)[N], T* target) const {
    const auto each = [&](auto change) FC_LAMBDA_INLINE {
      FC_UNROLL
      for (int i = 0; i < N; ++i) sums[i] = change(sums[i]);
    };
    using V = Vec<T>;
    if (multiplies_) {
      each([&](V sum) FC_LAMBDA_INLINE { return sum * high_ + in_register(sum * low_); });
    } else if (divisor_ != 0) {
      each([&](V sum) FC_LAMBDA_INLINE { return sum / divisor_; });
    }
    if (to_float_) {
      each([](V sum) FC_LAMBDA_INLINE { return by_way_of<float>(sum, [](auto same) { return same; }); });
    } else if (mask_) {
      const auto wrap = [&](auto whole) FC_LAMBDA_INLINE { return ((whole & mask_) ^ bias_) - bias_; };
      each([&](V sum) FC_LAMBDA_INLINE { return by_way_of<int>(sum, wrap); });
    }
    FC_UNROLL
    for (int i = 0; i < N; ++i) store(target + i * kLanes<T>, sums[i]);
  }

 private:
  T divisor_ = 0, high_ = 0, low_ = 0;
  int mask_ = 0, bias_ = 0;
  bool multiplies_ = false, to_float_ = false;
};

// Calls body(first element, vectors as a constant) over a run.
template <class T, class Body>
FC_INLINE void for_each_tile(Index count, Body body) {
  constexpr Index L = kLanes<T>;
  Index i = 0;
  for (; count - i > (kRunVectors - 1) * L; i += kRunVectors * L)
    body(i, std::integral_constant<int, kRunVectors>{});
  if (count - i > 3 * L) body(i, std::integral_constant<int, 4>{}), i += 4 * L;
  if (count - i > L) body(i, std::integral_constant<int, 2>{}), i += 2 * L;
  if (count - i > 0) body(i, std::integral_constant<int, 1>{});
}

// Row r of the target is the sum over k of weights[k] times the run at source + offsets[r + k].
template <class T>
struct RunSums {
  const T* source;
  const Index* offsets;
  const T* weights;
  Index size, rows, count;
  T* target;
  Index pitch;
};

template <LineForm Form, class T, int N>
FC_INLINE void add_terms(Vec<T> (&sums)[N], const T* source, const Index* offsets, const T* weights,
                         Index size) {
  constexpr bool kPairs = Form == LineForm::symmetric || Form == LineForm::antisymmetric;
  constexpr Index L = kLanes<T>;
  const Index lead = kPairs ? size / 2 : size - 1;
  FC_UNROLL
  for (int i = 0; i < N; ++i) {
    sums[i] = load<T>(source + offsets[lead] + i * L);
    if constexpr (Form != LineForm::mean) sums[i] = in_register(sums[i] * weights[lead]);
  }
  for (Index k = 0; k < lead; ++k) {
    // Indexed addresses would cost Intel's processors a second operation for each load.
    const T *near = source + offsets[k], *far = source + offsets[kPairs ? size - 1 - k : k];
    asm("" : "+r"(near), "+r"(far));
    FC_UNROLL
    for (int i = 0; i < N; ++i) {
      Vec<T> term = load<T>(near + i * L);
      if constexpr (Form == LineForm::symmetric) term += load<T>(far + i * L);
      if constexpr (Form == LineForm::antisymmetric) term -= load<T>(far + i * L);
      if constexpr (Form != LineForm::mean) term *= weights[k];
      sums[i] += Form == LineForm::fused || Form == LineForm::mean ? term : in_register(term);
    }
  }
}

// Rows are the inner loop, because neighbours share all their terms but one, which then stay in L1.
template <LineForm Form, class T>
FC_NOINLINE void sum_runs(const RunSums<T>& job, const Finish<T>& finish, Lookahead& lookahead) {
  const RunSums<T> runs = job;
  Lookahead ahead = lookahead;
  for_each_tile<T>(runs.count, [&](Index i, auto vectors) FC_LAMBDA_INLINE {
    for (Index row = 0; row < runs.rows; ++row) {
      ahead.advance();
      Vec<T> sums[decltype(vectors)::value];
      T* target = runs.target + row * runs.pitch + i;
      if constexpr (Form == LineForm::fused) {
        for (Index first = 0; first < runs.size; first += kChunk) {
          add_terms<Form>(sums, runs.source + i, runs.offsets + row + first, runs.weights + first,
                          min(kChunk, runs.size - first));
          FC_UNROLL
          for (int v = 0; v < decltype(vectors)::value; ++v)
            sums[v] = first ? sums[v] + load<T>(target + v * kLanes<T>) : sums[v];
          first + kChunk < runs.size ? Finish<T>()(sums, target) : finish(sums, target);
        }
      } else {
        add_terms<Form>(sums, runs.source + i, runs.offsets + row, runs.weights, runs.size);
        finish(sums, target);
      }
    }
  });
  lookahead.next = ahead.next;
}

template <class T>
using RunSummer = void (*)(const RunSums<T>&, const Finish<T>&, Lookahead&);

template <class T>
RunSummer<T> run_summer(LineForm form) {
  if (form == LineForm::fused) return sum_runs<LineForm::fused, T>;
  if (form == LineForm::mean) return sum_runs<LineForm::mean, T>;
  if (form == LineForm::symmetric) return sum_runs<LineForm::symmetric, T>;
  return form == LineForm::in_order ? sum_runs<LineForm::in_order, T> : sum_runs<LineForm::antisymmetric, T>;
}

// A mean never subtracts, so that a NaN or a huge value is felt in its own windows alone. One of more terms
// than this shares partial sums with its neighbours.
constexpr Index kLongestPlainMean = 7;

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
  for_each_tile<T>(count, [&](Index first, auto vectors) FC_LAMBDA_INLINE {
    ahead.advance();
    Vec<T> sums[decltype(vectors)::value];
    FC_UNROLL
    for (int v = 0; v < decltype(vectors)::value; ++v) {
      const Index i = first + v * kLanes<T>;
      const Vec<T> so_far = restarts ? load<T>(newest + i) : load<T>(start + i) + load<T>(newest + i);
      store(start + i, so_far);
      sums[v] = so_far + load<T>(end + i);
    }
    finish(sums, target + first);
  });
}

}  // namespace
}  // namespace fastconv
