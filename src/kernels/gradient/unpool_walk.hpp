// The gradient of max pooling for the commonest windows that overlap, in one pass and one axis at a time.
//
// A window's winner is in the first of its rows that holds the maximum. So a walk down some columns takes
// the maximum of each row once, hands each share to a row, and, when no later window reaches that row, hands
// the row's sum to its winning column. A tap over the padding repeats the nearest row or column, which
// changes no maximum.
#pragma once

#include "kernels/gradient/unpool.hpp"

namespace fastconv {
namespace {

// Which taps of the windows along a row lie in the data.
template <class T, int Side>
struct Edges {
  FC_INLINE void set(Place lowest, Place last) {
    highest = last;
    repeat<Side / 2>(0, [&](int j) FC_LAMBDA_INLINE {
      padding[j] = same<T>(lowest > j, Place{}) ? Vec<T>{} : broadcast(T(__builtin_nan("")));
    });
  }

  Vec<T> padding[Side / 2];  // added to a tap before the row, so that it equals no maximum
  Place highest;
};

// A window along one axis, in each lane.
template <class T, int Side, bool Careful>
struct Taps {
  FC_INLINE void find_largest() {
    largest = values[0];
    repeat<Side, 1>(0, [&](int i) FC_LAMBDA_INLINE {
      largest = Careful ? max_keeping_nan(values[i], largest) : max(values[i], largest);
    });
  }

  FC_INLINE void exclude(const Edges<T, Side>& edges) {
    repeat<Side / 2>(0, [&](int i) FC_LAMBDA_INLINE { values[i] += edges.padding[i]; });
  }

  // Adds the share to the winner's sum, of which only the first Kept exist so far. The first of equal values
  // wins, or the last NaN up to tap `highest`.
  template <int Kept>
  FC_INLINE void hand_out(Vec<T> share, Place highest, Vec<T> (&sums)[Side]) const {
    const Vec<T> none =
        in_register(Vec<T>{});  // given a constant, GCC compares again for the other way round
    Place last_nan = broadcast(-1);
    repeat<Side>(0, [&](int i) FC_LAMBDA_INLINE {
      last_nan =
          choose<T>((values[i] != values[i]) & (largest != largest), min(broadcast(i), highest), last_nan);
    });
    repeat<Side - 1>(0, [&](int i) FC_LAMBDA_INLINE {
      const auto wins =
          Careful ? (values[i] == largest) | same<T>(last_nan, broadcast(i)) : values[i] == largest;
      sums[i] = i >= Kept ? (wins ? share : Vec<T>{}) : wins ? sums[i] + share : sums[i];
      share = wins ? none : share;
    });
    sums[Side - 1] = share;
  }

  Vec<T> values[Side], largest;
};

// The rows of a band, and of the windows that reach it.
struct Descent {
  Descent(const UnpoolingPlan& plan, const Band& band, Index channels)
      : width(plan.columns * channels), outputs(plan.output_columns * channels), ahead(plan.ahead) {
    const Window& down = plan.vertical;
    first = max<Index>(band.first - covers(down) + 1, 0), windows = min(band.last, plan.output_rows) - first;
    start = input_position(down, first), top = max<Index>(input_position(down, band.first), 0);
    rows = max<Index>(min(input_position(down, band.last), plan.rows) - top, 0);
    lowest = min(plan.rows, start + reach(down, windows)) - 1;
  }

  Index width, outputs, ahead;  // in elements
  Index first, windows;         // rows of them
  Index start, lowest;          // the rows of x where the first starts, and the last that any reads
  Index top, rows;              // of dx, that are written
};

// Lanes is a PixelColumn or a StripColumn. Each array is given at row 0. Returns the sum of the values, which
// shows whether there may be a NaN.
template <class T, int Side, int Stride, bool Careful, class Lanes>
FC_INLINE Vec<T> walk_down(const Descent& d, Lanes lanes, const T* x, const T* dy, T* dx) {
  constexpr int kKept = Side - Stride;
  const Index width = d.width, outputs = d.outputs, ahead = d.ahead;
  Taps<T, Side, Careful> rows[Side], down;
  Vec<T> sums[Side] = {}, total{};
  const auto search = [&](int i, const T* row) FC_LAMBDA_INLINE {
    total += lanes.read(row, rows[i].values), rows[i].find_largest(), lanes.fetch(row + ahead, kKept);
  };
  repeat<kKept>(
      0, [&](int i) FC_LAMBDA_INLINE { search(i, x + min(max<Index>(d.start + i, 0), d.lowest) * width); });
  const T* const last = x + d.lowest * width;
  x += (d.start + kKept) * width, dy += d.first * outputs, dx += d.start * width;
  const T* finished = x - kKept * width;
  Index y = d.start - d.top;
  const auto finish = [&](int i) FC_LAMBDA_INLINE {
    if (__builtin_expect(std::uint64_t(y) < std::uint64_t(d.rows), true)) {
      if (Side > 3) lanes.read(min(finished, last), rows[i].values);  // registers cannot hold so many
      rows[i].exclude(lanes.edges);
      lanes.write(dx, rows[i], sums[i]), lanes.fetch(dx + ahead, 0);
    } else if (y + d.top < 0) {
      sums[i + 1] += sums[i];  // it stood in for row 0
    }
    dx = advance(dx + width, 0), finished += width, ++y;
  };
  for (Index left = d.windows; left > 0; --left, dy = advance(dy + outputs, 0)) {
    repeat<Side, kKept>(0,
                        [&](int i) FC_LAMBDA_INLINE { search(i, min(x, last)), x = advance(x + width, 0); });
    repeat<Side>(0, [&](int i) FC_LAMBDA_INLINE { down.values[i] = rows[i].largest; });
    down.find_largest();
    down.template hand_out<kKept>(lanes.share(dy), broadcast(int(d.lowest - d.top - y)), sums);
    __builtin_prefetch(dy + ahead / (Stride * Stride));
    repeat<Stride>(0, finish);
    repeat<kKept>(0, [&](int i) FC_LAMBDA_INLINE { rows[i] = rows[i + Stride], sums[i] = sums[i + Stride]; });
  }
  while (y < d.rows) {
    finish(0);
    repeat<kKept>(0, [&](int i) FC_LAMBDA_INLINE {
      rows[i] = rows[min(i + 1, kKept - 1)], sums[i] = i + 1 < kKept ? sums[i + 1] : Vec<T>{};
    });
  }
  return total;
}

}  // namespace
}  // namespace fastconv
