// Windows of 3 or 5 rows with a stride of 1. Loads are what limits those, so this goes down strips a few
// vectors wide, loads each row once, and keeps what it has made of it in registers while that is needed.
#pragma once

#include "kernels/pool/direct.hpp"

namespace fastconv {
namespace {

// The fold's taps are those of the outer axes. `Along` says whether the windows also span `Side` columns.
template <class Op, int Side, bool Along, int Vectors>
FC_NOINLINE bool slide_strip(const Direct& direct, Index x, Index written) {
  using T = typename Op::T;
  constexpr Index kSize = sizeof(T);
  const Fold fold = direct.fold;
  const Index first_row = direct.first_row, last_row = direct.last_row, rows = fold.extent.rows;
  const Index advance = written * direct.windows.stride, from = x * direct.windows.stride;
  const Index last_lanes = min<Index>(written, fold.extent.width - x - (Vectors - 1) * written);
  const Index room = fold.extent.width - x;  // a whole vector may run on into the strips that come later
  const Index newest =
      fold.taps[fold.tap_count - 1].offset + fold.ahead.distance;  // the others were read before
  const AlongStretch<Op> along(direct);
  Finisher<Op, Plain<T>> finish(direct);

  for (Index p = 0; p < fold.extent.planes; ++p) {
    const double* const divisors = direct.factors ? direct.row_divisors + p * rows : nullptr;
    const char* source = fold.source.line(p, 0) + from * kSize;
    char* target = fold.target.line(p, 0) + x * kSize;
    Vec<T> held[Side][Vectors] = {};  // held[i] is the reduction of the last i + 1 rows
    const auto push_row = [&](bool exists) FC_LAMBDA_INLINE {
      Vec<T> row[Vectors];
      const auto each = [](auto visit) FC_LAMBDA_INLINE {
        FC_UNROLL
        for (int v = 0; v < Vectors; ++v) visit(v);
      };
      const auto inside = [&](int v)
                              FC_LAMBDA_INLINE { return along.inside(along.positions(from + v * advance)); };
      const auto tap = [&](int v, Index offset)
                           FC_LAMBDA_INLINE { return inside(v).load(source + offset + v * advance * kSize); };
      if (__builtin_expect(exists, true)) {
        each([&](int v) FC_LAMBDA_INLINE { row[v] = tap(v, 0); });
        for (Index t = 1; t < fold.tap_count; ++t) {
          each([&](int v) FC_LAMBDA_INLINE { row[v] = Op::combine(row[v], tap(v, fold.taps[t].offset)); });
        }
        if constexpr (Along) {
          each([&](int v) FC_LAMBDA_INLINE { row[v] = along.reduce(Side, along.padded(inside(v), row[v])); });
        }
      } else {
        each([&](int v) FC_LAMBDA_INLINE { row[v] = Op::identity(); });
      }
      each([&](int v) FC_LAMBDA_INLINE {
        FC_UNROLL
        for (int i = Side - 1; i > 0; --i) held[i][v] = Op::combine(held[i - 1][v], row[v]);
        held[0][v] = row[v];
      });
      source += fold.source.row;
      keep_in_register(source);
    };
    FC_UNROLL
    for (int r = 0; r < Side - 1; ++r) push_row(r >= first_row && r < last_row);
    for (Index r = 0; r < rows; ++r, target += fold.target.row) {
      for (int line = 0; line < Vectors * kVectorBytes && fold.ahead.distance; line += 64) {
        __builtin_prefetch(source + newest + line);
        __builtin_prefetch(target + fold.ahead.distance + line, 1);
      }
      push_row(r + Side - 1 < last_row);
      if (divisors) finish.set_divisor(divisors[r]);
      FC_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Vec<T> result = finish(held[Side - 1][v], x + v * written);
        char* at = target + v * written * kSize;
        v* written + kLanes<T> <= room ? store(at, result)
                                       : store_first(at, result, v < Vectors - 1 ? written : last_lanes);
      }
    }
  }
  return finish.all_finite();
}

template <class Op, int Side, bool Along>
bool slide_down(const Direct& direct) {
  constexpr int kWide = Along || kRegisters < 32 ? 2 : 4;
  const Index written = Along ? direct.windows.count * direct.windows.channels : kLanes<typename Op::T>;
  bool finite = true;
  Index x = 0;
  for (; x + (kWide - 1) * written < direct.fold.extent.width; x += kWide * written) {
    finite &= slide_strip<Op, Side, Along, kWide>(direct, x, written);
  }
  for (; x < direct.fold.extent.width; x += written)
    finite &= slide_strip<Op, Side, Along, 1>(direct, x, written);
  return finite;
}

}  // namespace
}  // namespace fastconv
