// The arithmetic of one pass: sums of shifted runs of a buffer. Runs are rounded up to whole vectors.
#pragma once

#include "kernels/filter/separable.hpp"
#include "kernels/filter/separable_finish.hpp"

namespace fastconv {
namespace {

constexpr int kRunVectors = 8;  // enough sums in flight to hide the latency of an addition

constexpr int kSharedTaps = kRegisters / 8;
constexpr Index kLeastSharedSize = 9;  // a shorter sum gains nothing from sharing loads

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

// Calls body(first element, vectors as a constant) over a run, from element i on.
template <class T, class Body>
FC_INLINE void for_each_tile(Index i, Index count, Body body) {
  constexpr Index L = kLanes<T>;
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

// Indexed addresses would cost Intel's processors a second operation for each load.
template <class T>
FC_INLINE const T* in_pointer_register(const T* address) {
  asm("" : "+r"(address));
  return address;
}

template <LineForm Form>
constexpr bool kPairs = Form == LineForm::symmetric || Form == LineForm::antisymmetric;

template <LineForm Form, class V>
FC_INLINE V pair_of(V near, V far) {
  return Form == LineForm::symmetric ? near + far : near - far;
}

// Sums in float64 are SciPy's, which rounds each product. Those in float32 promise no bits, or are integers.
template <class V>
FC_INLINE V product(V term, V weight) {
  return sizeof(Element<V>) == 8 ? in_register(term * weight) : term * weight;
}

// Values near the end of float32's range mark missing data, and a partial sum of them can overflow where the
// whole does not. Sums that are not finite are taken again in float64.
template <class T>
FC_NOINLINE Vec<T> sum_widely(const T* source, const Index* offsets, const T* weights, Index size) {
  typedef double Wide __attribute__((vector_size(kLanes<T> * 8)));
  Wide sum{};
  for (Index k = 0; k < size; ++k)
    sum += __builtin_convertvector(load<T>(source + offsets[k]), Wide) * double(weights[k]);
  return __builtin_convertvector(sum, Vec<T>);
}

template <class V, int N, class Again>
FC_INLINE void mend_overflow(V (&sums)[N], Again again) {
  if constexpr (sizeof(Element<V>) == 4) {
    V total = sums[0];
    FC_UNROLL
    for (int i = 1; i < N; ++i) total += sums[i];
    if (__builtin_expect(!any_nan(total - total), 1)) return;
    V mended[N];
    FC_UNROLL
    for (int i = 0; i < N; ++i) mended[i] = sums[i];
    // Only those lanes change, since others may hold leftovers that differ from run to run.
    for (int i = 0; i < N; ++i) {
      const V sum = mended[i];
      if (any_nan(sum - sum)) mended[i] = sum - sum == 0 ? sum : again(i);
    }
    FC_UNROLL
    for (int i = 0; i < N; ++i) sums[i] = mended[i];
  }
}

// N neighbouring vectors of one row.
template <LineForm Form, class T, int N>
FC_INLINE void sum_along(Vec<T> (&sums)[N], const T* source, const Index* offsets, const T* weights,
                         Index size) {
  constexpr Index L = kLanes<T>;
  const Index lead = kPairs<Form> ? size >> 1 : size - 1;
  const T* first = in_pointer_register(source + offsets[lead]);
  FC_UNROLL
  for (int i = 0; i < N; ++i) {
    sums[i] = load<T>(first + i * L);
    if constexpr (Form != LineForm::mean) sums[i] = in_register(sums[i] * weights[lead]);
  }
  for (Index k = 0; k < lead; ++k) {
    const T* near = in_pointer_register(source + offsets[k]);
    const T* far = kPairs<Form> ? in_pointer_register(source + offsets[size - 1 - k]) : near;
    FC_UNROLL
    for (int i = 0; i < N; ++i) {
      Vec<T> term = load<T>(near + i * L);
      if constexpr (kPairs<Form>) term = pair_of<Form>(term, load<T>(far + i * L));
      if constexpr (Form != LineForm::mean) term = product(term, broadcast(weights[k]));
      sums[i] += term;
    }
  }
  if constexpr (Form != LineForm::mean)
    mend_overflow(sums, [&](int i) { return sum_widely(source + i * L, offsets, weights, size); });
}

// One vector of each of N neighbouring rows. Loads are the scarcer resource, so each serves `Taps` terms.
template <LineForm Form, int Taps, class T, int N, class Place>
FC_INLINE void add_shared_pairs(Vec<T> (&sums)[N], Place place, const T* weights, Index size, Index k,
                                Vec<T> one) {
  Vec<T> near[N + Taps - 1], far[N + Taps - 1], own[Taps];
  FC_UNROLL
  for (int t = 0; t < Taps; ++t) own[t] = broadcast(weights[k + t]);
  FC_UNROLL
  for (int j = 0; j < N + Taps - 1; ++j) {
    near[j] = in_register(load<T>(place(k, j))), far[j] = in_register(load<T>(place(size - Taps - k, j)));
    if (const int i = j - (Taps - 1); i >= 0) {
      FC_UNROLL
      for (int t = 0; t < Taps; ++t) {
        const Vec<T> term = product(pair_of<Form>(near[i + t], far[j - t]), own[t]);
        // The adders have twice the work of the multipliers, which take a share of it in this form.
        sums[i] += sizeof(T) == 8 && kVectorBytes > 16 && t % 2 ? term * one : term;
      }
      sums[i] = computed_here(sums[i]);
    }
  }
}

// The windows of N neighbouring rows share all but their first and last N - 1 terms.
template <class V, int N, class Term>
FC_INLINE void add_shared_terms(V (&sums)[N], Term term, Index size) {
  V even = -V{}, odd = -V{};
  Index k = N - 1;
  for (; k + 1 < size; k += 2) even += term(k, 0), odd += term(k, 1);
  if (k < size) even += term(k, 0);
  sums[N - 1] = even + odd;
  V part = term(0, N - 2);
  FC_UNROLL
  for (int i = N - 2; i >= 0; --i) {
    sums[i] = part + sums[N - 1];
    if (i > 0) part += term(0, i - 1);
  }
  part = term(size, 0);
  FC_UNROLL
  for (int i = 1; i < N; ++i) {
    sums[i] += part;
    if (i + 1 < N) part += term(size, i);
  }
}

constexpr bool shares_loads(LineForm form, Index size) {
  return form != LineForm::in_order && size >= (form == LineForm::mean ? kRunVectors - 1 : kLeastSharedSize);
}

// The sums of sum_runs, for whole groups of rows. If `Packed`, the rows are single vectors,
// end to end. The target may be the source, if their rows coincide.
template <LineForm Form, bool Packed, class T>
FC_NOINLINE void sum_columns(const RunSums<T>& job, const Finish<T>& finish, Lookahead& lookahead) {
  const RunSums<T> runs = job;
  [[maybe_unused]] const Index half = runs.size >> 1;
  [[maybe_unused]] const Vec<T> one = in_register(broadcast(T(1)));
  Lookahead ahead = lookahead;
  for (Index x = 0; x < runs.count; x += kLanes<T>) {
    for (Index row = 0; row < runs.rows; row += kRunVectors) {
      ahead.advance();
      const T* source = runs.source + x;
      const Index* offsets = runs.offsets + row;
      const auto place = [&](Index k, int j) FC_LAMBDA_INLINE {
        return Packed ? source + (row + k) * kLanes<T> + j * kLanes<T> : source + (offsets + k)[j];
      };
      Vec<T> sums[kRunVectors];
      if constexpr (Form == LineForm::mean) {
        add_shared_terms(
            sums, [&](Index k, int j) FC_LAMBDA_INLINE { return load<T>(place(k, j)); }, runs.size);
      } else {
        FC_UNROLL
        for (int i = 0; i < kRunVectors; ++i)
          sums[i] = in_register(load<T>(place(half, i)) * runs.weights[half]);
        Index k = 0;
        for (; k + kSharedTaps <= half; k += kSharedTaps)
          add_shared_pairs<Form, kSharedTaps>(sums, place, runs.weights, runs.size, k, one);
        for (; k < half; ++k) add_shared_pairs<Form, 1>(sums, place, runs.weights, runs.size, k, one);
        mend_overflow(sums, [&](int i) { return sum_widely(source, offsets + i, runs.weights, runs.size); });
      }
      finish.template put<true>(sums, runs.target, row * runs.pitch, x, runs.pitch);
    }
  }
  lookahead.next = ahead.next;
}

// With few terms, the loop over them and the questions of a Finish would cost as much as the arithmetic.
template <LineForm Form, int Size, int Known, class T>
FC_NOINLINE void sum_whole_tiles(const RunSums<T>& runs, Index count, const Finish<T> finish,
                                 Lookahead& lookahead) {
  Lookahead ahead = lookahead;
  T weights[Size];
  for (int k = 0; k < Size && Form != LineForm::mean; ++k) weights[k] = runs.weights[k];
  for (Index row = 0; row < runs.rows; ++row) {
    const T* source = runs.source;
    T* target = runs.target;
    Index offsets[Size];
    const Index start = row * runs.pitch;
    for (int k = 0; k < Size; ++k) offsets[k] = runs.offsets[row + k];
    for (Index i = 0; i < count; i += kRunVectors * kLanes<T>) {
      ahead.advance();
      Vec<T> sums[kRunVectors];
      sum_along<Form>(sums, source + i, offsets, weights, Size);
      finish.template put<false, Known>(sums, target, start, i);
    }
  }
  lookahead.next = ahead.next;
}

// Finds such a loop for this size or a larger one. Returns how many elements of each row it has summed.
template <LineForm Form, int Size, class T>
FC_INLINE Index sum_short_runs(const RunSums<T>& runs, const Finish<T>& finish, Lookahead& ahead) {
  constexpr bool kMean = Form == LineForm::mean;
  if constexpr (Form == LineForm::in_order || Size > (kMean ? 7 : sizeof(T) == 4 ? 9 : 5)) {
    return 0;
  } else {
    if (runs.size != Size) return sum_short_runs<Form, Size + (kMean ? 1 : 2)>(runs, finish, ahead);
    constexpr int kFirst = kMean ? kDivides : 0, kSecond = kFirst | kRounds,
                  kThird = kFirst | (sizeof(T) == 8 ? kNarrows : 0);
    const int ending = finish.ending();
    const Index count = runs.count - runs.count % (kRunVectors * kLanes<T>);
    const auto sum = ending == 0         ? sum_whole_tiles<Form, Size, 0, T>
                     : ending == kFirst  ? sum_whole_tiles<Form, Size, kFirst, T>
                     : ending == kSecond ? sum_whole_tiles<Form, Size, kSecond, T>
                     : ending == kThird  ? sum_whole_tiles<Form, Size, kThird, T>
                                         : nullptr;
    return sum && count ? sum(runs, count, finish, ahead), count : 0;
  }
}

// Rows are the inner loop, because neighbours share all their terms but one, which then stay in L1.
template <LineForm Form, class T>
FC_NOINLINE void sum_runs(const RunSums<T>& job, const Finish<T>& finish, Lookahead& lookahead) {
  RunSums<T> runs = job;
  Index first_row = 0;
  if constexpr (Form != LineForm::in_order) {
    if (runs.rows >= kRunVectors && shares_loads(Form, runs.size)) {
      RunSums<T> groups = runs;
      groups.rows = first_row = runs.rows - runs.rows % kRunVectors;
      const bool packed = runs.pitch == kLanes<T> && runs.source == runs.target;
      (packed ? sum_columns<Form, true, T> : sum_columns<Form, false, T>)(groups, finish, lookahead);
      if (first_row == runs.rows) return;
    }
  }
  const Index done = first_row ? 0 : sum_short_runs<Form, kPairs<Form> ? 3 : 2>(runs, finish, lookahead);
  Lookahead ahead = lookahead;
  for_each_tile<T>(done, runs.count, [&](Index i, auto vectors) FC_LAMBDA_INLINE {
    for (Index row = first_row; row < runs.rows; ++row) {
      ahead.advance();
      Vec<T> sums[decltype(vectors)::value];
      sum_along<Form>(sums, runs.source + i, runs.offsets + row, runs.weights, runs.size);
      finish.put(sums, runs.target, row * runs.pitch, i);
    }
  });
  lookahead.next = ahead.next;
}

template <class T>
using RunSummer = void (*)(const RunSums<T>&, const Finish<T>&, Lookahead&);

template <class T>
RunSummer<T> run_summer(LineForm form) {
  if (form == LineForm::mean) return sum_runs<LineForm::mean, T>;
  if (form == LineForm::symmetric) return sum_runs<LineForm::symmetric, T>;
  return form == LineForm::in_order ? sum_runs<LineForm::in_order, T> : sum_runs<LineForm::antisymmetric, T>;
}

}  // namespace
}  // namespace fastconv
