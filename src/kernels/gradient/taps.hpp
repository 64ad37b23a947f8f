// The register tile as both gradients use it: its rows are taps, each a weight (channel, row, column) of a
// filter.
#pragma once

#include "kernels/simd/tile.hpp"

namespace fastconv {
namespace {

// As many rows as there are registers for, both for the sums and for the rows' addresses.
constexpr int tap_rows(int columns) { return min(10, (kRegisters - 1 - columns) / columns); }

// For each tap and column, the sum over i < depth of data[position(tap) + offsets[i]] * dy[i][column].
// Each goes to finish(tap, column, sum). Step i also fetches what lies later[i] from the tile's first row.
template <Operand Data, int Columns, int Rows = tap_rows(Columns), class T, class Position, class Finish>
FC_INLINE void multiply_taps(const T* data, Position position, Index tap, Index taps, const Index* offsets,
                             Index depth, const T* dy, Finish finish, const Index* later = nullptr) {
  constexpr int kShorter = Rows == tap_rows(Columns) ? Rows / 2 : 0;
  for (; taps - tap > kShorter; tap += Rows) {
    const T* rows[Rows];
    Vec<T> sums[Rows][Columns];
    FC_UNROLL
    for (int r = 0; r < Rows; ++r) {
      rows[r] = data + position(min(tap + r, taps - 1));
      FC_UNROLL
      for (int c = 0; c < Columns; ++c) sums[r][c] = Vec<T>{};
    }
    const Index* next = later;
    accumulate<Data, Operand::vector>(sums, rows, offsets, depth, dy, [&]() FC_LAMBDA_INLINE {
      if (next) __builtin_prefetch(rows[0] + *next++);
    });
    FC_UNROLL
    for (int r = 0; r < Rows; ++r) {
      if (tap + r >= taps) continue;
      FC_UNROLL
      for (int c = 0; c < Columns; ++c) finish(tap + r, c, sums[r][c]);
    }
  }
  if constexpr (kShorter > 0) {
    multiply_taps<Data, Columns, kShorter>(data, position, tap, taps, offsets, depth, dy, finish, later);
  }
}

}  // namespace
}  // namespace fastconv
