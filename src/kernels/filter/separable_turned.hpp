// A long pass across the lanes. Shifted loads straddle cache lines, which halves their rate, and cannot be
// shared. So pieces of the rows are turned, one to a lane, summed as a column, and turned back.
#pragma once

#include "kernels/filter/separable_means.hpp"

namespace fastconv {
namespace {

template <class T>
struct TurnedPass {
  static constexpr Index L = kLanes<T>;

  static bool suits(const LinePass& pass, Index pixel, Index width) {
    return shares_loads(pass.form, pass.size) && !is_long_mean(pass) && pass.size >= 13 && pixel % L != 0 &&
           width >= L * kRunVectors * pixel;
  }

  // The room for a column, in vectors, and for its offsets.
  static Index column_length(Index pitch, Index pixel) { return pitch + kRunVectors * pixel + 2 * L; }

  void run(const T* source, Index rows, Index width, T* target, Lookahead& ahead) const {
    // Pieces are of one length, so the last of a row overlaps its neighbour.
    width = round_up(width, L);
    Index cuts = ceil_div(width, longest_piece);
    if (rows < 2 * L) cuts = round_up(cuts, L / gcd(rows, L));
    const Index length = round_up(ceil_div(width, cuts), L), read = length + (size - 1) * pixel;
    for (Index row = 0, cut = 0; row < rows;) {
      Index starts[L];
      for (Index& start : starts) {
        start = min(row, rows - 1) * pitch + min(cut * length, width - length);
        if (++cut == cuts) cut = 0, ++row;
      }
      for (Index x = 0; x < read; x += L)
        turn([&](int i) { return source + starts[i] + x; }, [&](int i) { return column + (x + i) * L; });
      const Index places = round_up(ceil_div(length, pixel), kRunVectors);
      sum({column, offsets, weights, size, places, pixel * L, column, pixel * L}, finish, ahead);
      for (Index x = 0; x < length; x += L)
        turn([&](int i) { return column + (x + i) * L; }, [&](int i) { return target + starts[i] + x; });
    }
  }

  template <class From, class To>
  static FC_INLINE void turn(From from, To to) {
    Vec<T> square[L];
    FC_UNROLL
    for (int i = 0; i < L; ++i) square[i] = load<T>(from(i));
    transpose(square);
    FC_UNROLL
    for (int i = 0; i < L; ++i) store(to(i), square[i]);
  }

  RunSummer<T> sum;
  const Finish<T>& finish;
  const T* weights;
  Index size, pixel, pitch, longest_piece;
  T* column;
  const Index* offsets;  // of each pixel in the column
};

}  // namespace
}  // namespace fastconv
