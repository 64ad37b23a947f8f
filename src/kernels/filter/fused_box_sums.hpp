// The loops of a mean over a box. Nothing is subtracted, so a NaN or a huge value stays in its own windows.
#pragma once

#include "kernels/filter/fused_tile.hpp"
#include "kernels/filter/separable_sums.hpp"
#include "kernels/filter/shuffled_runs.hpp"

namespace fastconv {
namespace {

// Exact for the mean of up to 33 values of 16 bits: it errs by under 2^-7, and is 1/66 from the next integer.
FC_INLINE Vec<int> quotient(Vec<int> sum, float reciprocal) {
  return __builtin_convertvector(__builtin_convertvector(sum, Vec<float>) * reciprocal + reciprocal / 2,
                                 Vec<int>);
}

// A product with this moves an addition from the adders, which have most of the work, to the multipliers.
template <class T>
FC_INLINE Vec<T> opaque_one() {
  return std::is_integral_v<T> || kVectorBytes == 16 ? broadcast(T(1)) : in_register(broadcast(T(1)));
}

// Row i of the target sums the `taps` rows from rows[i] on, past their `first` elements. The last vector
// overlaps the one before it.
template <int Group, class Stored, class T>
FC_NOINLINE void sum_row_group(const char* const* rows, Index taps, Index first, Index count, T* target,
                               Index pitch) {
  constexpr Index L = kLanes<T>;
  const Vec<T> one = opaque_one<T>();
  [[maybe_unused]] const float reciprocal = 1.f / taps;
  const auto sum_all = [&](Index terms) FC_LAMBDA_INLINE {
    for (Index next = 0; next < count; next += L) {
      const Index x = min(next, count - L);
      Vec<T> sums[Group];
      add_shared_terms(
          sums,
          [&](Index k, int j) FC_LAMBDA_INLINE {
            const Vec<T> term = load_as<T, Stored>((rows + k)[j] + (first + x) * sizeof(Stored));
            return sizeof(Stored) < sizeof(T) ? term * one : term;
          },
          terms);
      FC_UNROLL
      for (int i = 0; i < Group; ++i) {
        if constexpr (std::is_integral_v<T>) sums[i] = quotient(sums[i], reciprocal);
        store(target + i * pitch + x, sums[i]);
      }
    }
  };
  // Windows that only meet end to end have no common part to add.
  taps == Group - 1 ? sum_all(Group - 1) : sum_all(taps);
}

// Takes the vectors of a row in turn, and returns each as it was `By` elements earlier.
template <int By, class V>
struct Delay {
  static constexpr int L = kLanes<Element<V>>, kKept = ceil_div(By, L);
  V kept[kKept + 1] = {};

  FC_INLINE V operator()(V value) {
    kept[kKept] = value;
    const V earlier = shuffle<Shifted<kKept * L - By>>(kept[0], kept[1]);
    FC_UNROLL
    for (int i = 0; i < kKept; ++i) kept[i] = kept[i + 1];
    return earlier;
  }
};

// The sums of the `Size` elements up to each one, by doubling. `span` sums `Span` of them, and `run` as many
// as the lower bits of the size say.
template <int Size, class V, int Span = 1, bool IsLast = (4 * Span > Size)>
struct TrailingSums {
  Delay<Span, V> earlier_span;
  Delay<2 * Span, V> earlier_run;
  std::conditional_t<IsLast, bool, TrailingSums<Size, V, IsLast ? Span : 2 * Span>> longer{};

  FC_INLINE V operator()(V span, V run, V one) {
    span += earlier_span(span);
    if constexpr (Size & 2 * Span) run = span * one + earlier_run(run);
    if constexpr (IsLast) {
      return run;
    } else {
      return longer(span, run, one);
    }
  }
};

template <class T>
struct Band {
  const T* sums;  // where the first window ends
  Index pitch, rows, count;
  double scale;
  char* out;
  Index out_stride;
  const char* upcoming;  // rows to be fetched meanwhile
  Index upcoming_stride;
};

template <int Size, class Stored, class T>
void finish_band(const Band<T>& given) {
  Band<T> band = given;
  constexpr Index L = kLanes<T>, kItem = sizeof(Stored);
  typedef Stored Narrow __attribute__((vector_size(L * kItem)));
  TrailingSums<Size, Vec<T>> trailing;
  const Vec<T> one = opaque_one<T>();
  const auto means = [&](Index x) FC_LAMBDA_INLINE {
    const Vec<T> value = in_register(load<T>(band.sums + x)), sum = trailing(value, value, one);
    if constexpr (std::is_integral_v<T>) {
      return __builtin_convertvector(quotient(sum, 1.f / Size), Narrow);
    } else {
      return singles(sum * band.scale);
    }
  };
  for (Index row = 0; row < band.rows; ++row) {
    Index x = -round_up(Size - 1, L);
    FC_UNROLL
    for (; x < 0; x += L) means(x);
    for (; x + 2 * L < band.count; x += 2 * L) {
      store(band.out + x * kItem, means(x)), store(band.out + (x + L) * kItem, means(x + L));
      __builtin_prefetch(band.upcoming + x * kItem, 0, 2);
    }
    if (x + L < band.count) store(band.out + x * kItem, means(x)), x += L;
    store_first(band.out + x * kItem, resized<Vec<Stored>>(means(x)), band.count - x);
    band.sums += band.pitch, band.out += band.out_stride, band.upcoming += band.upcoming_stride;
  }
}

template <class Stored, class T, int Size = 3>
auto band_finisher(Index size) {
  if constexpr (Size < kLongestFusedMean) {
    if (size > Size) return band_finisher<Stored, T, Size + 2>(size);
  }
  return finish_band<Size, Stored, T>;
}

}  // namespace
}  // namespace fastconv
