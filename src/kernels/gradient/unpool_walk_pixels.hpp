// The walk of unpool_walk.hpp with channels in the lanes.
#pragma once

#include "kernels/gradient/unpool_walk.hpp"

namespace fastconv {
namespace {

// One column of cells. What its windows give to later cells waits in `carried`.
template <class T, int Side, int Stride, bool Narrow, bool Careful>
struct PixelColumn {
  static constexpr int kKept = Side - Stride;

  // Addresses then count from column `left`.
  FC_INLINE void move_to(Index left, Index columns) {
    edges.set(broadcast(int(-left)), broadcast(int(columns - 1 - left))), whole = left + Stride <= columns;
    repeat<Side>(0, [&](int j) FC_LAMBDA_INLINE {
      taps[j] = min(max<Index>(j, -left), columns - 1 - left) * vectors.channels;
    });
  }

  // Returns the sum of the cell's own columns.
  FC_INLINE Vec<T> read(const T* x, Vec<T> (&values)[Side]) const {
    repeat<Side>(0, [&](int j) FC_LAMBDA_INLINE { values[j] = in_register(vectors.read(x + taps[j])); });
    return Stride == 1 ? values[0] : values[0] + values[1];
  }

  FC_INLINE void fetch(const T* row, int first) const {
    row = advance(row, 0);
    repeat<Stride>(0, [&](int j) FC_LAMBDA_INLINE { __builtin_prefetch(row + taps[first + j]); });
  }

  FC_INLINE Vec<T> share(const T* dy) const { return vectors.read(dy); }

  FC_INLINE void write(T* dx, const Taps<T, Side, Careful>& row, Vec<T> share) {
    Vec<T> sums[Side];
    repeat<kKept>(0, [&](int j) FC_LAMBDA_INLINE { sums[j] = carried[j]; });
    row.template hand_out<kKept>(share, edges.highest, sums);
    vectors.write(dx + taps[0], sums[0]);  // what falls before the row is written over
    if (Stride == 2 && whole) vectors.write(dx + taps[1], sums[1]);
    repeat<kKept>(0, [&](int j) FC_LAMBDA_INLINE { *carried++ = sums[j + Stride]; });
  }

  PixelVectors<T, Narrow> vectors;
  Index taps[Side];
  Edges<T, Side> edges;
  bool whole;  // or the row ends inside the cell
  Vec<T>* carried;
};

// The vectors that a walk by pixels carries from cell to cell.
template <class T>
Index carried_vectors(const UnpoolingPlan& plan, Index channels) {
  const Window& across = plan.horizontal;
  const Index lines = max(plan.band_rows * across.stride, across.stride + cells(across, plan.columns));
  return lines * (across.kernel - across.stride) * ceil_div(channels, kLanes<T>);
}

constexpr Index kLongRowBytes = 6 << 10;

// With a stride there is so little to do that memory sets the pace. So long rows are taken in its order.
template <class T, int Side, int Stride, bool Narrow, bool Careful>
FC_NOINLINE Vec<T> walk_across(const UnpoolingPlan& plan, const Descent& d, Index channels, const T* x,
                               const T* dy, T* dx, Vec<T>* carried) {
  static_assert(Side - Stride == 1);
  const Index columns = plan.columns, before = plan.horizontal.before, ahead = d.ahead, width = d.width;
  const Index each = Stride * ceil_div(channels, kLanes<T>);
  __builtin_memset(carried, 0, carried_vectors<T>(plan, channels) * kVectorBytes);
  Vec<T> total{};
  dy += d.first * d.outputs;
  for (Index y = d.start, row = 0; y < d.top + d.rows; y += Stride, ++row, dy += d.outputs) {
    const T* lines[Side];
    repeat<Side>(0,
                 [&](int i) FC_LAMBDA_INLINE { lines[i] = x + min(max<Index>(y + i, 0), d.lowest) * width; });
    Edges<T, Side> rows;
    rows.set(broadcast(int(-y)), broadcast(int(d.lowest - y)));
    const Inside written = inside({y - d.top, 1, Stride}, d.rows);
    Vec<T>* pending = carried + each;  // what the row of windows above gave to this row
    __builtin_memset(carried, 0, each * kVectorBytes);
    PixelColumn<T, Side, Stride, Narrow, Careful> column{{channels}};
    const auto cell = [&](Index at, const T* shares, Inside written) FC_LAMBDA_INLINE {
      column.carried = carried;
      column.vectors.for_each([&](Index c) FC_LAMBDA_INLINE {
        Taps<T, Side, Careful> taps[Side], down;
        Vec<T> sum = -Vec<T>{};
        repeat<Side>(0, [&](int i) FC_LAMBDA_INLINE {
          const T* line = advance(lines[i] + at + c, 0);
          sum += column.read(line, taps[i].values);
          if (i > 0) column.fetch(line + ahead, 1);
          taps[i].find_largest(), down.values[i] = taps[i].largest;
        });
        Vec<T> sums[Side] = {*pending};
        down.find_largest(), down.exclude(rows), total += sum;
        down.template hand_out<1>(shares ? column.share(shares + c) : Vec<T>{}, rows.highest, sums);
        __builtin_prefetch(dy + at / Stride + c + ahead);
        *pending++ = sums[Stride];
        repeat<Stride>(0, [&](int i) FC_LAMBDA_INLINE {
          if (i < written.first || i >= written.last) return;
          T* target = advance(dx + (y + i) * width + at + c, 0);
          taps[i].exclude(column.edges), column.write(target, taps[i], sums[i]),
              column.fetch(target + ahead, 0);
        });
      });
    };
    for (Index left = -before, output = 0; left < columns;) {
      if (left >= 0 && left + Side <= columns && written.count() == Stride && row < d.windows) {
        column.move_to(0, Side);
        for (; left + Side <= columns; left += Stride, output += channels)
          cell(left * channels, dy + output, {0, Stride});
      } else {
        column.move_to(left, columns);
        cell(left * channels, row < d.windows && output < d.outputs ? dy + output : nullptr, written);
        left += Stride, output += channels;
      }
    }
  }
  return total;
}

template <class T, int Side, int Stride, bool Narrow, bool Careful>
FC_NOINLINE Vec<T> walk_columns(const UnpoolingPlan& plan, const Descent& given, Index channels, const T* x,
                                const T* dy, T* dx, Vec<T>* carried) {
  const Descent descent = given;
  PixelColumn<T, Side, Stride, Narrow, Careful> column{{channels}};
  const Index each = descent.rows * (Side - Stride);
  __builtin_memset(carried, 0, each * ceil_div(channels, kLanes<T>) * kVectorBytes);
  Vec<T> total{};
  Index left = -plan.horizontal.before;
  for (const T* const end = dy + descent.outputs; dy < end; dy += channels, left += Stride) {
    column.move_to(left, plan.columns), column.carried = carried;
    column.vectors.for_each([&](Index c) FC_LAMBDA_INLINE {
      const Index at = left * channels + c;
      total += walk_down<T, Side, Stride, Careful>(descent, column, x + at, dy + c, dx + at);
      column.carried += each;
    });
  }
  // The columns past the last window's cell have only what was carried.
  for (Index j = max<Index>(-left, 0); left + j < plan.columns; ++j) {
    const Vec<T>* sums = carried + j;
    column.vectors.for_each([&](Index c) FC_LAMBDA_INLINE {
      const Index at = (left + j) * channels + c;
      for (Index y = max<Index>(descent.start, 0); y <= descent.lowest; ++y)
        total += column.vectors.read(x + y * descent.width + at);
      for (Index y = descent.top; y < descent.top + descent.rows; ++y, sums += Side - Stride)
        column.vectors.write(dx + y * descent.width + at, j < Side - Stride ? *sums : Vec<T>{});
    });
  }
  return total;
}

template <class T, int Side, int Stride, bool Narrow, bool Careful = false>
void walk_pixels(const UnpoolingPlan& plan, const Band& band, Index channels, const T* x, const T* dy, T* dx,
                 T* scratch) {
  auto walk = walk_columns<T, Side, Stride, Narrow, Careful>;
  if constexpr (Stride > 1) {
    if (plan.columns * channels * sizeof(T) > kLongRowBytes)
      walk = walk_across<T, Side, Stride, Narrow, Careful>;
  }
  const Vec<T> total =
      walk(plan, {plan, band, channels}, channels, x, dy, dx, reinterpret_cast<Vec<T>*>(scratch));
  if (!Careful && any_nan(total))
    walk_pixels<T, Side, Stride, Narrow, true>(plan, band, channels, x, dy, dx, scratch);
}

}  // namespace
}  // namespace fastconv
