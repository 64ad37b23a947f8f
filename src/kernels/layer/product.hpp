// The matrix product behind every algorithm. Direct convolution sums over channels and taps; the FFT
// and Winograd sum over channels, once for each point of the transform.
#pragma once

#include "kernels/simd/tile.hpp"

namespace fastconv {
namespace {

// out[point][row][column] = sum over k of sites[row][point][offsets[k]] * weights[point][k][column].
// For complex numbers, rows and columns are pairs of parts, and the data is conjugated.
template <class T>
struct Product {
  const T* const* sites;  // an even number of them, unless they are of real scalars
  Index rows;
  const Index* offsets;
  Index depth;
  const Vec<T>* weights;
  Index columns;
  Vec<T>* out;
  Vec<T>* spill;   // as large as out; used when depth is over kChunk * kChunksInBundle
  Index out_size;  // vectors
  Index row_step, column_step;
  Index points = 1, site_point_step = 0, weight_point_step = 0, out_point_step = 0;
  Index shift = 0;  // added to every site
  // What a later product needs: `lines` cache lines for each k or, with none, one run to walk through. By
  // default, the next weights.
  Prefetch upcoming = {};
  Index lines = 0;
  bool add = false;               // to what `out` holds
  const Index* places = nullptr;  // each row's own in `out`, if some are left out
};

template <Operand Data, bool IsComplex, int Rows, int Columns, class T>
FC_INLINE void multiply_tile(const T* const* sites, Index shift, const Index* offsets, Index depth,
                             const Vec<T>* weights, Vec<T>* out, const Index* places, Index row_step,
                             Index column_step, bool add, Prefetch prefetch) {
  const T* data[Rows];
  FC_UNROLL
  for (int r = 0; r < Rows; ++r) data[r] = sites[r] + shift;
  Vec<T> sums[Rows][Columns];
  FC_UNROLL
  for (int i = 0; i < Rows * Columns; ++i) sums[i / Columns][i % Columns] = Vec<T>{};
  // Narrow tiles have no loads or pointer registers to spare.
  if constexpr (Columns > 1) {
    accumulate<Data, Operand::vector>(sums, data, offsets, depth, reinterpret_cast<const T*>(weights),
                                      prefetch);
  } else if constexpr (Columns == 1 && kRegisters > 16) {
    // So few sums would leave the multipliers waiting, so every other step has its own.
    Vec<T> odd[Rows][1] = {};
    const T* next = reinterpret_cast<const T*>(weights);
    for (; depth > 1; depth -= 2, offsets += 2) {
      next = accumulate<Data, Operand::vector>(sums, data, offsets, 1, next);
      next = accumulate<Data, Operand::vector>(odd, data, offsets + 1, 1, next);
    }
    accumulate<Data, Operand::vector>(sums, data, offsets, depth, next);
    FC_UNROLL
    for (int r = 0; r < Rows; ++r) sums[r][0] += odd[r][0];
  } else {
    accumulate<Data, Operand::vector>(sums, data, offsets, depth, reinterpret_cast<const T*>(weights));
  }
  const auto write = [&](auto put) FC_LAMBDA_INLINE {
    constexpr int kParts = IsComplex ? 2 : 1;
    Vec<T>* row = out;
    FC_UNROLL
    for (int r = 0; r < Rows; r += kParts, row += row_step) {
      if (!IsComplex && places) row = out + places[r] * row_step;
      FC_UNROLL
      for (int c = 0; c < Columns; c += kParts) {
        Vec<T>* target = row + c / kParts * column_step;
        if constexpr (IsComplex) {
          put(target[0], sums[r][c] + sums[r + 1][c + 1]);
          put(target[1], sums[r][c + 1] - sums[r + 1][c]);
        } else {
          put(target[0], sums[r][c]);
        }
      }
    }
  };
  if (add) {
    write([](Vec<T>& target, Vec<T> value) FC_LAMBDA_INLINE { target += value; });
  } else {
    write([](Vec<T>& target, Vec<T> value) FC_LAMBDA_INLINE { target = value; });
  }
}

// A chunk's weights stay in L1 while all the rows pass.
template <Operand Data, bool IsComplex, int Columns, class T>
FC_NOINLINE void multiply_bundle(const Product<T>& p, Index first, Index last, Vec<T>* out) {
  constexpr int kRows = rows_for(Columns);
  // Memory delivers most if it is asked at an even pace.
  const Index pace = ceil_div(Columns * kVectorBytes, ceil_div(p.rows, kRows));
  Prefetch prefetch = p.upcoming;
  for (Index point = 0; point < p.points; ++point, out += p.out_point_step) {
    for (Index k = first; k < last; k += kChunk) {
      const Vec<T>* weights = p.weights + point * p.weight_point_step + k * Columns;
      const Index depth = min(kChunk, last - k);
      Index row = 0, lines = p.lines;
      if (!p.upcoming.line) prefetch = {reinterpret_cast<const char*>(weights + kChunk * Columns), pace};
      if (p.lines) prefetch = {p.upcoming.line + k * p.upcoming.stride, p.upcoming.stride};
      const auto tile = [&](auto rows) FC_LAMBDA_INLINE {
        multiply_tile<Data, IsComplex, decltype(rows)::value, Columns>(
            p.sites + row, p.shift + point * p.site_point_step, p.offsets + k, depth, weights,
            p.places ? out : out + (row >> IsComplex) * p.row_step, p.places ? p.places + row : nullptr,
            p.row_step, p.column_step, k > first || p.add, prefetch);
        row += rows;
        prefetch.line += p.lines ? 64 * (lines > 1) : depth * prefetch.stride;
        if (--lines == 0) prefetch.stride = 0;
      };
      // Eight rows left over are better as two fours than as six and two. An odd row joins two others.
      const Index even = p.rows % 2 ? max<Index>(p.rows - 3, 0) : p.rows;
      while (even - row >= kRows && even - row != kRows + 2) tile(std::integral_constant<int, kRows>{});
      while (even - row >= 4) tile(std::integral_constant<int, 4>{});
      if (row < even) tile(std::integral_constant<int, 2>{});
      if constexpr (!IsComplex && Data == Operand::scalar) {
        if (row + 3 == p.rows) tile(std::integral_constant<int, 3>{});
        if (row < p.rows) tile(std::integral_constant<int, 1>{});
      }
    }
  }
}

template <Operand Data, bool IsComplex, class T, int Columns = kMaxColumns>
void multiply(const Product<T>& p) {
  constexpr int kFewer = Columns - (IsComplex ? 2 : 1);
  if constexpr (kFewer > 0) {
    if (p.columns < Columns) return multiply<Data, IsComplex, T, kFewer>(p);
  }
  for (Index k = 0; k < p.depth; k += kChunk * kChunksInBundle) {
    multiply_bundle<Data, IsComplex, Columns>(p, k, min(p.depth, k + kChunk * kChunksInBundle),
                                              k ? p.spill : p.out);
    for (Index i = 0; k > 0 && i < p.out_size; ++i) p.out[i] += p.spill[i];
  }
}

// With one filter in each lane (a depthwise layer), the tile above loads once for each multiplication.
// This one runs along a row of adjacent pixels, and each load serves a few adjacent taps.
template <int Pixels, int Taps, class Data, class Weight, class Sum>
FC_INLINE void slide_taps(Data data, Weight weight, Sum sum) {
  decltype(weight(0)) w[Taps];
  FC_UNROLL
  for (int t = 0; t < Taps; ++t) w[t] = in_register(weight(t));
  FC_UNROLL
  for (int i = 0; i < Pixels + Taps - 1; ++i) {
    const auto x = in_register(data(i));
    FC_UNROLL
    for (int t = 0; t < Taps; ++t) {
      if (i >= t && i - t < Pixels) sum(i - t) += x * w[t];
    }
    computed_here(x);  // or GCC would put a sum in its register, and copy each sum back
  }
  FC_UNROLL
  for (int t = 0; t < Taps; ++t) computed_here(w[t]);
}

// It reads and writes this many vectors past the end of the row, at most.
constexpr Index kSlideOvershoot = 3;

// The taps come in rows of `kernel`, at least two.
template <class V>
FC_NOINLINE void slide(const V* data, Index width, const Index* offsets, Index depth, Index kernel,
                       const V* weights, V* out) {
  const auto tile = [&](auto pixels) FC_LAMBDA_INLINE {
    constexpr int kPixels = decltype(pixels)::value;
    V sums[kPixels];
    FC_UNROLL
    for (int i = 0; i < kPixels; ++i) sums[i] = V{};
    for (Index k = 0; k < depth; k += kernel) {
      const V* row = reinterpret_cast<const V*>(reinterpret_cast<const Element<V>*>(data) + offsets[k]);
      Index t = 0;
      const auto pixel = [&](int i) FC_LAMBDA_INLINE { return row[t + i]; };
      const auto weight = [&](int i) FC_LAMBDA_INLINE { return weights[k + t + i]; };
      const auto sum = [&](int i) FC_LAMBDA_INLINE -> V& { return sums[i]; };
      for (; kernel - t >= 3 && kernel - t != 4; t += 3) slide_taps<kPixels, 3>(pixel, weight, sum);
      for (; t < kernel; t += 2) slide_taps<kPixels, 2>(pixel, weight, sum);
    }
    FC_UNROLL
    for (int i = 0; i < kPixels; ++i) out[i] = sums[i];
    data += kPixels, out += kPixels, width -= kPixels;
  };
  while (width > 8 && (width <= 12 || width > 16)) tile(std::integral_constant<int, 12>{});
  while (width > 4) tile(std::integral_constant<int, 8>{});
  if (width > 0) tile(std::integral_constant<int, 4>{});
}

}  // namespace
}  // namespace fastconv
