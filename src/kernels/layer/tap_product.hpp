// The product of the in-place algorithm. Each tap of each output has a pointer of its own, to a pixel whose
// channels are adjacent, so nothing needs padding and a tile can pass over a tap that meets only padding.
#pragma once

#include "kernels/layer/pixel_store.hpp"
#include "kernels/simd/tile.hpp"
#include "kernels/window.hpp"

namespace fastconv {
namespace {

using Address = std::uint64_t;  // a window may start outside the array, where no pointer can

template <class T>
struct Tap {
  const Address* pixels;  // for each row
  Index shift;            // bytes to add to those
  Address padding;        // a pixel that adds nothing, or zero if none is listed
  const Vec<T>* weights;  // [step][column]
};

// out[column][row] = the sum, over some taps and some steps along the channels, of pixel * weight. What a
// step takes from the pixel depends on the lanes:
//
//   filters    one value, for every lane and column
//   channels   one vector, for every column
//   groups     one vector for each column; there is one step
template <class T>
struct TapProduct {
  const Tap<T>* taps;
  Index tap_count, rows, columns;
  Index first_step, steps;
  Index last_lanes;  // that may be read of the last vector
  Vec<T>* out;
  Index column_step;
  bool add;
  // Unless null, this takes the sums in place of `out`. The rows' residuals may be null too.
  const PixelFinish<T>* finish;
  const Address *targets, *residuals;
};

// The rows are a multiple of this.
constexpr int fewest_rows(Index columns) { return rows_for(columns) / 2 % 2 ? 2 : 4; }

template <Lanes Kind, int Rows, int Columns, class T>
FC_INLINE void add_tap(const TapProduct<T>& p, const Tap<T>& tap, Index row, Index column,
                       Index weights_ahead, Vec<T> (&sums)[Rows][Columns]) {
  using V = Vec<T>;
  Address pixels[Rows];
  FC_UNROLL
  for (int r = 0; r < Rows; ++r) pixels[r] = tap.pixels[row + r];
  if (Kind != Lanes::groups && tap.padding) {
    Address needed = 0;
    FC_UNROLL
    for (int r = 0; r < Rows; ++r) needed |= pixels[r] ^ tap.padding;
    if (!needed) return;
  }
  constexpr Index kStepBytes = Kind == Lanes::filters ? sizeof(T) : kVectorBytes;
  const Index pitch = Kind == Lanes::channels ? p.columns : Columns, lanes = p.last_lanes;
  const V* weights = tap.weights + p.first_step * pitch + column;
  Index at = tap.shift + p.first_step * kStepBytes;
  const Index end = at + p.steps * kStepBytes;
  const auto step = [&](auto read) FC_LAMBDA_INLINE {
    V w[Columns];
    FC_UNROLL
    for (int c = 0; c < Columns; ++c) w[c] = in_register(weights[c]);
    FC_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const char* pixel = reinterpret_cast<const char*>(pixels[r] + at);
      V x = read(pixel, 0);
      if constexpr (Columns > 1 && Kind == Lanes::channels) x = in_register(x);
      FC_UNROLL
      for (int c = 0; c < Columns; ++c)
        sums[r][c] += (Kind == Lanes::groups && c ? read(pixel, c) : x) * w[c];
    }
    weights += pitch, at += kStepBytes;
  };
  if constexpr (Kind == Lanes::filters) {
    // So many short runs would defeat the processor's own prefetching.
    for (Index line = at; line + 64 <= end; line += 64) {
      FC_UNROLL
      for (int r = 0; r < Rows; ++r)
        __builtin_prefetch(reinterpret_cast<const char*>(tap.pixels[row + Rows + r] + line));
    }
    do {
      if (Columns > kMaxColumns / 2)
        __builtin_prefetch(reinterpret_cast<const char*>(weights) + weights_ahead, 0, 2);
      step([](const char* pixel, int)
               FC_LAMBDA_INLINE { return broadcast(*reinterpret_cast<const T*>(pixel)); });
    } while (at < end);
  } else if constexpr (Kind == Lanes::channels) {
    while (at + kStepBytes < end)
      step([](const char* pixel, int) FC_LAMBDA_INLINE { return load<T>(pixel); });
    step([lanes](const char* pixel, int) FC_LAMBDA_INLINE { return load_first<T>(pixel, lanes); });
  } else {
    step([lanes](const char* pixel, int c) FC_LAMBDA_INLINE {
      return c + 1 < Columns ? load<T>(pixel + c * kVectorBytes)
                             : load_first<T>(pixel + c * kVectorBytes, lanes);
    });
  }
}

template <Lanes Kind, int Rows, int Columns, class T>
FC_INLINE void multiply_tap_tile(const TapProduct<T>& p, Index row, Index column, Index weights_ahead) {
  using V = Vec<T>;
  const auto each = [](auto body) FC_LAMBDA_INLINE {
    FC_UNROLL
    for (int i = 0; i < Rows * Columns; ++i) body(i % Rows, i / Rows);
  };
  const bool finishes = Kind != Lanes::channels && p.finish;
  if (finishes && p.tap_count * p.steps >= 16) {  // long enough to hide the wait for these
    for (int i = 0; i < (p.residuals ? 2 : 1); ++i) {
      const Address* list = i ? p.residuals : p.targets;
      each([&](int r, int c) FC_LAMBDA_INLINE {
        __builtin_prefetch(reinterpret_cast<const char*>(list[row + r]) + c * kVectorBytes);
      });
    }
  }
  V sums[Rows][Columns];
  each([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] = V{}; });
  for (const Tap<T>*tap = p.taps, *end = tap + p.tap_count; tap < end; ++tap)
    add_tap<Kind>(p, *tap, row, column, weights_ahead, sums);
  const Index column_step = p.column_step;
  V* const out = p.out + column * column_step + row;
  if (p.add) each([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] += out[c * column_step + r]; });
  if (!finishes) return each([&](int r, int c) FC_LAMBDA_INLINE { out[c * column_step + r] = sums[r][c]; });
  const PixelFinish<T> finish = *p.finish;
  const Address *const targets = p.targets + row, *const residuals = p.residuals;
  FC_UNROLL
  for (int r = 0; r < Rows; ++r) {
    finish(sums[r], reinterpret_cast<const char*>(residuals ? residuals[row + r] : 0),
           reinterpret_cast<char*>(targets[r]));
  }
}

template <Lanes Kind, int Columns, class T>
FC_NOINLINE void multiply_tap_columns(const TapProduct<T>& product, Index column, Index columns) {
  if constexpr (Columns > 1) {
    if (columns < Columns) return multiply_tap_columns<Kind, Columns - 1>(product, column, columns);
  }
  const TapProduct<T> p = product;  // a copy, which the stores cannot alias
  constexpr Index kStepBytes = Columns * kVectorBytes;
  Index row = 0, line = 0;
  const auto tile = [&](auto rows) FC_LAMBDA_INLINE {
    // The first few tiles each fetch a share of the weights that follow.
    multiply_tap_tile<Kind, decltype(rows)::value, Columns>(
        p, row, column, line < kStepBytes ? p.tap_count * p.steps * kStepBytes + line : 0);
    row += rows, line += 64;
  };
  while (p.rows - row >= rows_for(Columns)) tile(std::integral_constant<int, rows_for(Columns)>{});
  while (row < p.rows) tile(std::integral_constant<int, fewest_rows(Columns)>{});
}

template <class T>
void multiply_taps(Lanes lanes, const TapProduct<T>& p) {
  if (lanes == Lanes::filters) return multiply_tap_columns<Lanes::filters, kMaxColumns>(p, 0, p.columns);
  if (lanes == Lanes::groups) return multiply_tap_columns<Lanes::groups, kMaxColumns>(p, 0, p.columns);
  for (Index column = 0, count; column < p.columns; column += count) {
    count = even_part(p.columns - column, kMaxColumns);
    multiply_tap_columns<Lanes::channels, kMaxColumns>(p, column, count);
  }
}

// Lane i of the result is the total of the lanes of values[i].
template <int Count, class V>
FC_INLINE V lane_totals(const V* values) {
  if constexpr (Count == 1) {
    return *values;
  } else {
    const V a = lane_totals<Count / 2>(values), b = lane_totals<Count / 2>(values + Count / 2);
    return shuffle<EvenLanes>(a, b) + shuffle<OddLanes>(a, b);
  }
}

}  // namespace
}  // namespace fastconv
