// Matrix products on one thread, for blocks of rows that are in cache already. Only the right operand is
// packed, and it can serve many products.
#pragma once

#include "kernels/arena.hpp"
#include "kernels/simd/tile.hpp"

namespace fastconv {
namespace {

// Steps are in elements.
template <class T>
struct Matrix {
  T* values;
  Index row_step, column_step = 1;

  T* row(Index y) const { return values + y * row_step; }
  Matrix from_row(Index y) const { return {row(y), row_step, column_step}; }
  Matrix transposed() const { return {values, column_step, row_step}; }
};

// The right operand, as panels of nearly equal width: [panel][row][vector]. Spare lanes hold zeros.
template <class T>
struct Panels {
  static constexpr Index L = kLanes<T>;

  Panels(Arena& arena, Index most_rows, Index columns)
      : columns(columns), vectors(ceil_div(columns, L)), values(arena.take<T>(most_rows * vectors * L)) {}

  // Calls visit(first vector, vectors, values) for each panel.
  template <class Visit>
  FC_INLINE void for_each(Visit visit) const {
    for (Index first = 0, left = ceil_div(vectors, kMaxColumns); left > 0; --left) {
      const Index width = ceil_div(vectors - first, left);
      visit(first, width, values + first * rows * L);
      first += width;
    }
  }

  // value(y, x) gives the vector at a row and a column.
  template <class Value>
  FC_INLINE void fill(Index count, Value value) {
    rows = count;
    for_each([&](Index first, Index width, T* panel) FC_LAMBDA_INLINE {
      for (Index v = 0; v < width; ++v) {
        for (Index y = 0; y < count; ++y) store(panel + (y * width + v) * L, value(y, (first + v) * L));
      }
    });
  }

  const Index columns, vectors;
  T* const values;
  Index rows = 0;
};

// Memory that a later product will read, fetched a line at a time while this one multiplies.
struct Upcoming {
  const char *next = nullptr, *end = nullptr;
};

template <int Columns, class T>
FC_NOINLINE void multiply_panel(Matrix<T> left, Index rows, const T* panel, Index depth, Matrix<T> result,
                                bool adds, Upcoming& upcoming) {
  constexpr int kRows = Columns < kMaxColumns ? 8 : 6;
  for (Index y = 0; y < rows; y += kRows) {
    const T* data[kRows];
    Vec<T> sums[kRows][Columns];
    FC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      data[r] = left.row(min(y + r, rows - 1));
      FC_UNROLL
      for (int c = 0; c < Columns; ++c) {
        sums[r][c] = Vec<T>{};
        __builtin_prefetch(result.row(y + r) + c * kLanes<T>, 1);
      }
    }
    const Index stride = upcoming.next < upcoming.end ? 8 : 0;
    const char* line = upcoming.next;
    const T* weights = panel;
    for (Index k = 0, offset = 0; k < depth; ++k, offset += left.column_step) {
      weights = accumulate<Operand::scalar, Operand::vector>(sums, data, &offset, 1, weights);
      __builtin_prefetch(line, 0, 2), line += stride;
    }
    upcoming.next = line;
    FC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (y + r >= rows) break;
      FC_UNROLL
      for (int c = 0; c < Columns; ++c) {
        T* target = result.row(y + r) + c * kLanes<T>;
        store(target, adds ? load<T>(target) + sums[r][c] : sums[r][c]);
      }
    }
  }
}

template <int Columns = kMaxColumns, class... Arguments>
FC_INLINE void multiply_panel_of(Index width, Arguments&&... arguments) {
  if constexpr (Columns > 1) {
    if (width < Columns) return multiply_panel_of<Columns - 1>(width, arguments...);
  }
  multiply_panel<Columns>(arguments...);
}

// result = left @ right, or with `adds`, result += left @ right. The result's rows are whole vectors.
template <class T>
void multiply(Matrix<T> left, Index rows, const Panels<T>& right, Matrix<T> result, bool adds,
              Upcoming& upcoming) {
  constexpr Index kDepth = 512;  // so much of a panel stays in L2
  for (Index k = 0; k < right.rows; k += kDepth) {
    right.for_each([&](Index first, Index width, const T* panel) {
      multiply_panel_of(width, Matrix<T>{left.values + k * left.column_step, left.row_step, left.column_step},
                        rows, panel + k * width * kLanes<T>, min(kDepth, right.rows - k),
                        Matrix<T>{result.values + first * kLanes<T>, result.row_step}, adds || k > 0,
                        upcoming);
    });
  }
}

}  // namespace
}  // namespace fastconv
