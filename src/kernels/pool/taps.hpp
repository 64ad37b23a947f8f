// Which input positions the windows of a tile read.
#pragma once

#include "kernels/io/convert.hpp"
#include "kernels/pool/interface.hpp"
#include "kernels/window.hpp"

namespace fastconv {
namespace {

// Hides how a loop variable changes. GCC would otherwise keep a counter of its own for every address made
// from it, and run out of registers.
template <class T>
FC_INLINE void keep_in_register(T& value) {
  asm("" : "+r"(value));
}

// A stack of planes of rows, with steps in bytes.
struct Grid {
  char* data;
  Index plane, row;
  FC_INLINE char* line(Index p, Index r) const { return data + p * plane + r * row; }
  FC_INLINE Grid at(Index bytes) const { return {data + bytes, plane, row}; }
  FC_INLINE Grid from(Index p, Index r) const { return {line(p, r), plane, row}; }
};

struct Extent {
  Index planes, rows, width;
};

// Consecutive outputs along an axis whose windows are cut by the edges in the same way.
struct Run {
  Index output, count;
  Index start, taps;  // the first window's first position inside the array, and how many it has there
};

FC_INLINE Run run_from(const PoolAxis& axis, Index output, Index limit) {
  const Index start = output * axis.stride - axis.before, end = start + reach(axis, 1);
  if (start >= 0 && start + reach(axis, limit - output) <= axis.size) {
    return {output, limit - output, start, axis.kernel};
  }
  if (start >= 0 && end <= axis.size)
    return {output, (axis.size - end) / axis.stride + 1, start, axis.kernel};
  const auto [first, last] = inside({start, axis.dilation, axis.kernel}, axis.size);
  return {output, 1, start + first * axis.dilation, last - first};
}

template <class Visit>
FC_INLINE void for_each_run(const PoolAxis& axis, Index first, Index count, Visit visit) {
  for (Index output = first; output < first + count;) {
    const Run run = run_from(axis, output, first + count);
    visit(run);
    output += run.count;
  }
}

// Processors do not foresee loads that alternate between lines, which from memory makes them up to four times
// slower. So with each load, at byte x of a line, `rate * x + distance + tap.ahead` is fetched for later. A
// rate above 1 sweeps that many long rows in order, as one stream, while the ones before them are read side
// by side.
struct ReadAhead {
  Index distance, rate;  // a distance of 0 fetches nothing
};

// One line of a window: bytes from the first, and its counterpart in what is fetched ahead.
struct Tap {
  Index offset, ahead;
};

// The lines of a window, as nested loops.
class Taps {
 public:
  // Adds an innermost loop.
  Taps times(Index count, Index step) const { return times(count, Tap{step, step}); }
  Taps times(Index count, Tap step) const {
    Taps more;
    more.outer_ = count_ > 1 ? this : outer_;
    more.count_ = count, more.step_ = step, more.total_ = total_ * count;
    return more;
  }

  Index total() const { return total_; }

  void list(Index first, Index count, Tap* taps) const {
    Index turn = first < count_ ? 0 : first / count_, i = first - turn * count_;
    for (; count > 0; ++turn, i = 0) {
      Tap base{};
      if (outer_) outer_->list(turn, 1, &base);
      for (; i < count_ && count > 0; ++i, --count) {
        *taps++ = {base.offset + i * step_.offset, base.ahead + i * step_.ahead};
      }
    }
  }

 private:
  const Taps* outer_ = nullptr;  // must outlive this
  Index count_ = 1, total_ = 1;
  Tap step_{};
};

// A block of outputs: one along each outer axis, and a range of planes, rows and columns.
struct Tile {
  char* input;  // at the first tap of each outer axis, and position 0 of the others
  Taps outer;
  Index first_plane, planes, first_row, rows, first_column, columns;
  ReadAhead ahead;
};

// Splits a tile's lines into parts whose windows have the same taps, and calls visit(source, taps, run of
// planes, run of rows) for each.
template <class Visit>
FC_INLINE void for_each_part(const Tile& tile, const PoolAxis& planes, const PoolAxis& rows, Index first_row,
                             Index row_count, Visit visit) {
  const Index down_step = rows.dilation * rows.input_step;
  const Tap row_step{down_step, tile.ahead.rate > 1 ? 64 * tile.ahead.rate / rows.kernel : down_step};
  for_each_run(planes, tile.first_plane, tile.planes, [&](const Run& deep) FC_LAMBDA_INLINE {
    const Taps plane_taps = tile.outer.times(deep.taps, planes.dilation * planes.input_step);
    for_each_run(rows, first_row, row_count, [&](const Run& down) FC_LAMBDA_INLINE {
      const Grid source{tile.input + deep.start * planes.input_step + down.start * rows.input_step,
                        planes.stride * planes.input_step, rows.stride * rows.input_step};
      visit(source, plane_taps.times(down.taps, row_step), deep, down);
    });
  });
}

}  // namespace
}  // namespace fastconv
