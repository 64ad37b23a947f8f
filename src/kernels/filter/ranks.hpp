// Ranks by sorting networks, with the lanes along the row. Windows above one another share their sorting.
#pragma once

#include "kernels/filter/networks.hpp"
#include "kernels/filter/order_blocks.hpp"
#include "runtime/interrupt.hpp"

namespace fastconv {
namespace {

// Elements are compared as keys of type T, of the same size and order. That takes five types instead of
// ten, and integers compare faster than floats. The mapping is its own inverse.
template <class T>
class Keys {
  static constexpr bool kDouble = std::is_same_v<T, double>, kMayBeFloat = !kDouble && sizeof(T) >= 4;

 public:
  explicit Keys(DType dtype) {
    if constexpr (!kDouble) {
      if (changes_sign(dtype)) sign_ = broadcast(T(std::uint64_t(1) << (8 * sizeof(T) - 1)));
      if (dtype == DType::f32 || dtype == DType::f64) magnitude_ = broadcast(greatest());
    }
  }

  static bool changes_sign(DType dtype) {
    return dtype == DType::i8 || dtype == DType::i16 || dtype == DType::u32 || dtype == DType::u64;
  }

  static constexpr T greatest() {
    if constexpr (kDouble) {
      return __builtin_inf();
    } else {
      return T(~std::uint64_t(0) >> (64 - 8 * sizeof(T) + std::is_signed_v<T>));
    }
  }

  FC_INLINE Vec<T> operator()(Vec<T> value) const {
    if constexpr (kMayBeFloat) value ^= (value >> (8 * sizeof(T) - 1)) & magnitude_;
    if constexpr (!kDouble) value ^= sign_;
    return value;
  }

  // All bits are set in the lanes where an element is NaN, which makes them NaN too.
  FC_INLINE Vec<int> nan_lanes(Vec<T> element) const {
    if constexpr (kDouble) return (Vec<int>)(element != element);
    if constexpr (kMayBeFloat)
      return (Vec<int>)((element & magnitude_) > T(sizeof(T) == 4 ? 0x7f800000 : 0x7ffll << 52));
    return Vec<int>{};
  }

 private:
  Vec<T> sign_{}, magnitude_{};
};

// A network loses a NaN, so the windows that hold one are found afterwards.
template <class T>
FC_NOINLINE void restore_nan(const OrderFilter& job, const Plane& plane) {
  const Keys<T> keys(job.x.dtype);
  const Index* window = plane.offsets + job.tap_count - job.window_taps;
  for (Index y = 0; y < plane.rows; ++y) {
    plane.for_each_vector([&](Index x) FC_LAMBDA_INLINE {
      const char* corner = plane.in + y * plane.pitch + x;
      char* result = plane.out + y * plane.out_pitch + x;
      Vec<int> nan = load<int>(result);
      for (Index i = 0; i < job.window_taps; ++i) nan |= keys.nan_lanes(keys(load<T>(corner + window[i])));
      store(result, nan);
    });
  }
}

// One column of vectors, of up to `tile_rows` rows. It reads nothing that these rows do not need.
template <class T>
FC_INLINE void run_network(const std::int32_t* step, const Index* offset, const Keys<T>& keys, const char* in,
                           Vec<T>* work, char* out, Index out_pitch, Index rows) {
  constexpr int G = kNetworkGroup;
  const auto keep = [&](const Vec<T>* values, int place) FC_LAMBDA_INLINE {
    FC_UNROLL
    for (int i = 0; i < G; ++i) work[place + i] = values[i];
  };
  const auto merge = [&](bool low, bool high) FC_LAMBDA_INLINE {
    Vec<T> merged[2 * G];
    const int low_place = step[3], high_place = step[4];
    merge_sorted<G, G>(work + step[1], work + step[2], merged);
    if (low) keep(merged, low_place);
    if (high) keep(merged + G, high_place);
    step += 5;
  };
  while (rows > 0) {
    const auto kind = NetworkStep(*step);
    if (kind == NetworkStep::merge) {
      merge(true, true);
    } else if (kind == NetworkStep::merge_low) {
      merge(true, false);
    } else if (kind == NetworkStep::merge_high) {
      merge(false, true);
    } else if (kind == NetworkStep::sort) {
      Vec<T> values[G], sorted[G];
      const int count = step[2];
      FC_UNROLL
      for (int i = 0; i < G; ++i)
        values[i] = i < count ? load<T>(in + offset[i]) : broadcast(keys.greatest());
      sort_values<G>(values, sorted);
      keep(sorted, step[1]);
      step += 3, offset += count;
    } else {
      const std::int32_t* end = step + 2 + 2 * step[1];
      Vec<T> value = broadcast(keys.greatest());
      for (step += 2; step < end; step += 2) value = min(value, max(work[step[0]], work[step[1]]));
      store(out, keys(value));
      __builtin_prefetch(out + 128);
      out += out_pitch, --rows;
    }
  }
}

template <class T>
void rank_by_network(const OrderFilter& job, const Plane& plane) {
  const Keys<T> keys(job.x.dtype);
  for (Index y = 0; y < plane.rows; y += job.tile_rows) {
    plane.for_each_vector([&](Index x) FC_LAMBDA_INLINE {
      run_network(job.steps, plane.offsets, keys, plane.in + y * plane.pitch + x,
                  reinterpret_cast<Vec<T>*>(plane.work), plane.out + y * plane.out_pitch + x, plane.out_pitch,
                  min(job.tile_rows, plane.rows - y));
    });
  }
  if (plane.has_nan) restore_nan<T>(job, plane);
}

// The commonest medians stay in registers. Going down a column, each row of W taps is sorted once, and two
// windows share the merge of the H - 1 rows that they both hold.
template <class T, int W, int H>
FC_INLINE void median_column(const Index* offsets, const Keys<T>& keys, const char* in, Index pitch,
                             char* out, Index out_pitch, Index rows, const char* upcoming,
                             Index upcoming_pitch) {
  struct Row {
    Vec<T> values[W];
  };
  const auto next_row = [&]() FC_LAMBDA_INLINE {
    Row taps, sorted;
    FC_UNROLL
    for (int i = 0; i < W; ++i) taps.values[i] = in_register(load<T>(in + offsets[i]));
    sort_values<W>(taps.values, sorted.values);
    in += pitch;
    return sorted;
  };
  constexpr int kPairs = H / 2;
  Row tops[kPairs + 1], last;  // the rows that start the next windows but one, and the latest row
  Vec<T> pairs[kPairs][2 * W];
  const auto next_pair = [&](int i) FC_LAMBDA_INLINE {
    tops[i + 1] = next_row();
    merge_sorted<W, W>(last.values, tops[i + 1].values, pairs[i]);
  };
  tops[0] = next_row(), last = next_row();
  FC_UNROLL
  for (int i = 0; i < kPairs - 1; ++i) next_pair(i), last = next_row();
  for (;; rows -= 2) {
    next_pair(kPairs - 1);
    Vec<T> shared[(H - 1) * W];
    merge_lists<kPairs>(pairs, shared);
    const auto finish = [&](const Row& own) FC_LAMBDA_INLINE {
      store(out, keys(median_of_sorted<W>(shared + H * W / 2 - W, own.values)));
      __builtin_prefetch(out + 128), __builtin_prefetch(upcoming, 0, 2);
      out += out_pitch, upcoming += upcoming_pitch;
    };
    finish(tops[0]);
    if (rows == 1) return;
    finish(last = next_row());
    if (rows == 2) return;
    FC_UNROLL
    for (int i = 0; i < kPairs; ++i) tops[i] = tops[i + 1];
    FC_UNROLL
    for (int i = 0; i < (kPairs - 1) * 2 * W; ++i)
      pairs[i / (2 * W)][i % (2 * W)] = pairs[i / (2 * W) + 1][i % (2 * W)];
  }
}

template <class T, int W, int H>
void small_median(const OrderFilter& job, const Plane& given) {
  const Keys<T> keys(job.x.dtype);
  const Plane plane = given;
  const Index tile_rows = job.tile_rows;
  for (Index y = 0; y < plane.rows; y += tile_rows) {
    plane.for_each_vector([&](Index x) FC_LAMBDA_INLINE {
      median_column<T, W, H>(plane.offsets, keys, plane.in + y * plane.pitch + x, plane.pitch,
                             plane.out + y * plane.out_pitch + x, plane.out_pitch,
                             min(tile_rows, plane.rows - y), plane.upcoming + y * plane.upcoming_pitch + x,
                             plane.upcoming_pitch);
    });
  }
  if (plane.has_nan) restore_nan<T>(job, given);
}

// Finds the key bit by bit from the top, by counting the taps below each guess.
template <class T>
FC_INLINE Vec<T> bisect(const char* corner, const Index* offsets, Index taps, Index rank) {
  using Word = std::make_unsigned_t<T>;
  Vec<T> key = broadcast(T(Keys<T>::greatest() + Word(1)));  // the least
  for (Word bit = Word(1) << (8 * sizeof(T) - 1); bit; bit >>= 1) {
    const Vec<T> guess = key ^ T(bit);
    Vec<T> below[2] = {};
    for (Index i = 0; i + 1 < taps; i += 2) {
      FC_UNROLL
      for (int k = 0; k < 2; ++k)
        below[k] = load<T>(corner + offsets[i + k]) < guess ? below[k] + 1 : below[k];
    }
    if (taps % 2) below[0] = load<T>(corner + offsets[taps - 1]) < guess ? below[0] + 1 : below[0];
    key = below[0] + below[1] <= T(rank) ? guess : key;
  }
  return key;
}

// For arrays too small to repay a plan. T must be able to count the taps of a rank.
template <class T>
void select_by_taps(const OrderFilter& job, const Plane& plane) {
  const Keys<T> keys(job.x.dtype);
  const Index taps = job.tap_count, rank = job.rank, *offsets = plane.offsets;
  const Vec<T> most = broadcast(job.x.dtype == DType::b8 ? T(1) : Keys<T>::greatest());
  for (Index y = 0; y < plane.rows && !(taps > 1024 && abandoned()); ++y) {
    plane.for_each_vector([&](Index x) FC_LAMBDA_INLINE {
      const char* corner = plane.in + y * plane.pitch + x;
      Vec<T> key = load<T>(corner + offsets[0]), other = key;
      if (rank > 0 && rank + 1 < taps) {
        key = bisect<T>(corner, offsets, taps, rank);
      } else {
        for (Index i = 1; i < taps; ++i) {
          const Vec<T> value = load<T>(corner + offsets[i]);
          key = min(key, value), other = max(other, value);
        }
        if (rank) key = other;
      }
      store(plane.out + y * plane.out_pitch + x, keys(min(key, most)));
    });
  }
  if (plane.has_nan) restore_nan<T>(job, plane);
}

template <class T>
BlockMethod rank_method(const OrderFilter& job) {
  BlockMethod method{rank_by_network<T>};
  if constexpr (!std::is_same_v<T, std::int64_t>) {  // the planner knows
    if (job.method == OrderMethod::median_3_rows_of_3) method.filter_plane = small_median<T, 3, 3>;
    if (job.method == OrderMethod::median_3_rows_of_9) method.filter_plane = small_median<T, 9, 3>;
    if (job.method == OrderMethod::median_5_rows_of_5) method.filter_plane = small_median<T, 5, 5>;
    if (job.method == OrderMethod::median_7_rows_of_7) method.filter_plane = small_median<T, 7, 7>;
  }
  if constexpr (std::is_integral_v<T>) {
    if (job.method == OrderMethod::by_taps) method.filter_plane = select_by_taps<T>;
  }
  const DType dtype = job.x.dtype;
  if (dtype == DType::f32 || dtype == DType::f64 || Keys<T>::changes_sign(dtype))
    method.pack = pack_mapped<T, Keys<T>>;
  method.takes_any_pitch = job.method == OrderMethod::median_3_rows_of_3 && !method.pack;
  return method;
}

}  // namespace
}  // namespace fastconv
