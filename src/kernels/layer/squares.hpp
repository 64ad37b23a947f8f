// The commonest Winograd tile, 6x6 inputs for 4x4 outputs, with both axes in one pass. Loads from the array
// and stores to the result then hide behind the arithmetic, and nothing between them leaves L1.
#pragma once

#include "kernels/layer/short_tiles.hpp"

namespace fastconv {
namespace {

// Sample x of the first N lines, transformed across them. The last few lines fetch ahead.
template <bool Screened, int Fetched, int N, class T>
FC_INLINE void transform_samples(const SampleLines& lines, Index x, Index outputs, Vec<T> (&d)[N],
                                 Screen<T>& screen) {
  const bool inside = x >= lines.first && x < lines.last;
  const Index offset = (x - lines.first) * lines.stride,
              ahead = lines.ahead + (x - lines.first) * lines.ahead_stride;
  FC_UNROLL
  for (int j = 0; j < N; ++j) {
    d[j] = Vec<T>{};
    if (!inside || !lines.starts[j]) continue;
    d[j] = load<T>(lines.starts[j] + offset);
    if (Screened && j >= N - Fetched) __builtin_prefetch(lines.starts[j] + ahead, 0, 2);
  }
  FC_UNROLL
  for (int j = 0; Screened && j < N; j += 2) screen.add(d[j], d[j + 1]);
  if constexpr (N == kSquareInputs) shorten(d, outputs);
  winograd_input(d);
}

// The pass through the depth, for one row of a strip.
template <int N, class T>
FC_NOINLINE void forward_slices(SampleLines slices, Index width, Index outputs, Vec<T>* row, Index slice_step,
                                Screen<T>& seen) {
  Screen<T> screen = seen;
  for (Index x = 0; x < width; ++x) {
    Vec<T> d[N];
    transform_samples<true, N>(slices, x, outputs, d, screen);
    FC_UNROLL
    for (int z = 0; z < N; ++z) row[z * slice_step + x] = d[z];
  }
  seen = screen;
}

// The elements of each spectrum are its points, [column][row].
template <bool Screened, class T>
FC_NOINLINE void forward_squares(SampleLines rows, Index tiles, EdgeOutputs edge, Lines<Vec<T>> spectra,
                                 Screen<T>& seen) {
  constexpr int N = kSquareInputs, M = kSquareOutputs;
  Screen<T> screen = seen;
  Vec<T> columns[N][N];
  FC_UNROLL
  for (int x = 0; x < N - M; ++x) transform_samples<Screened, M>(rows, x, edge.down, columns[M + x], screen);
  for (Index tile = 0; tile < tiles; ++tile, spectra.data += spectra.next) {
    FC_UNROLL
    for (int i = 0; i < (N - M) * N; ++i) columns[i / N][i % N] = columns[M + i / N][i % N];
    FC_UNROLL
    for (int x = N - M; x < N; ++x)
      transform_samples<Screened, M>(rows, tile * M + x, edge.down, columns[x], screen);
    const Index outputs = tile + 1 < tiles ? M : edge.across;
    Vec<T>* row = spectra.data;
    FC_UNROLL
    for (int y = 0; y < N; ++y, row = advance(row, spectra.step)) {
      Vec<T> d[N], *point = row;
      FC_UNROLL
      for (int x = 0; x < N; ++x) d[x] = columns[x][y];
      shorten(d, outputs);
      winograd_input(d);
      FC_UNROLL
      for (int u = 0; u < N; ++u, point = advance(point, N * spectra.step)) *point = d[u];
    }
  }
  seen = screen;
}

// Calls put(row, the row's outputs) for a tile whose products are [column][row].
template <class V, class Put>
FC_INLINE void invert_square(const V* products, Put put) {
  constexpr int N = kSquareInputs, M = kSquareOutputs;
  V rows[M][N];
  FC_UNROLL
  for (int u = 0; u < N; ++u) {
    V m[N];
    FC_UNROLL
    for (int v = 0; v < N; ++v) m[v] = in_register(products[u * N + v]);
    winograd_output<M>(m);
    FC_UNROLL
    for (int y = 0; y < M; ++y) rows[y][u] = computed_here(m[y]);
  }
  FC_UNROLL
  for (int y = 0; y < M; ++y) winograd_output<M>(rows[y]), put(y, rows[y]);
}

template <class V>
FC_NOINLINE void invert_squares(const V* products, Index tile_step, Index tiles, V* target, Index pitch) {
  for (; tiles > 0; --tiles, products += tile_step, target += kSquareOutputs) {
    invert_square(products, [&](int y, const V* row) FC_LAMBDA_INLINE {
      FC_UNROLL
      for (int x = 0; x < kSquareOutputs; ++x) target[y * pitch + x] = row[x];
    });
  }
}

// The same for one column, straight into the result. Of the job's sums, only their number of rows counts.
template <bool Residual, class T>
FC_NOINLINE void store_squares(const Vec<T>* products, Index tile_step, const PixelStore<T>& job) {
  const PixelStore<T> own = job;  // a copy, which the stores cannot alias
  for (Index first = 0; first < own.width; first += kSquareOutputs, products += tile_step) {
    invert_square(products, [&](int y, const Vec<T>* row) FC_LAMBDA_INLINE {
      if (y >= own.sums.rows) return;
      char* target = own.target.first + y * own.target.row_stride + first * own.target.stride;
      const char* residual =
          Residual ? own.residual.first + y * own.residual.row_stride + first * own.residual.stride : nullptr;
      FC_UNROLL
      for (int x = 0; x < kSquareOutputs; ++x, target = advance(target, own.target.stride)) {
        if (first + x == own.width) break;
        __builtin_prefetch(target + own.ahead, 0, 2);
        if (Residual) __builtin_prefetch(residual + own.ahead, 0, 2);
        const Vec<T> sums[] = {row[x]};
        own.finish(sums, residual, target);
        if (Residual) residual += own.residual.stride;
      }
    });
  }
}

}  // namespace
}  // namespace fastconv
