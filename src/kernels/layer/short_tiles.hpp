// A 6x6 Winograd tile at the far edge of a map yields fewer than four outputs along an axis. shorten() then
// makes its last points vanish, and they need no products: a 13x13 map takes 21x21 points, not 24x24.
#pragma once

#include "kernels/layer/planes.hpp"
#include "kernels/layer/product.hpp"
#include "kernels/layer/winograd_points.hpp"

namespace fastconv {
namespace {

// The outputs of a strip along each axis, and across those of its last tile. Four for an axis that is left
// as it is.
struct EdgeOutputs {
  Index deep = kSquareOutputs, down = kSquareOutputs, across = kSquareOutputs;
};

template <class T>
class ShortTiles {
  static constexpr Index N = kSquareInputs, M = kSquareOutputs;

 public:
  // A vector of planes must lie in one strip, and a sum must need no spill.
  ShortTiles(const LayerPlan& plan, bool squares, Arena& arena)
      : depth_(plan.tile_depth),
        shortens_(squares && plane_count(plan) % kLanes<T> == 0 &&
                  plane_count(plan) <= kChunk * kChunksInBundle),
        shortens_depth_(depth_ == N && strip_depth(plan) == M),
        tiles_(arena.take<EdgeOutputs>(shortens_ ? plan.batch : 0)),
        sites_(arena.take<const T*>(shortens_ ? plan.batch : 0)),
        places_(arena.take<Index>(shortens_ ? plan.batch : 0)) {}

  EdgeOutputs edge(const Strip& strip) const {
    if (!shortens_) return {};
    return {shortens_depth_ ? strip.depth : M, strip.rows, (strip.width - 1) % M + 1};
  }

  // Takes the strips whose tiles are the rows of the next products. With none, all tiles count as whole.
  void select(const Strip* strips, Index count) {
    ends_[0] = ends_[1] = ends_[2] = 0;
    EdgeOutputs* tile = tiles_;
    for (const Strip* strip = strips; shortens_ && strip < strips + count; ++strip) {
      const auto [deep, down, across] = edge(*strip);
      for (Index i = 1; i <= strip->tiles; ++i) *tile++ = {deep, down, i < strip->tiles ? M : across};
      ends_[0] |= end_bit(deep), ends_[1] |= end_bit(down), ends_[2] |= end_bit(across);
    }
  }

  // The product's points are `first`, `first + step` and so on, of a tile's [column][row][slice].
  void multiply_needed(const Product<T>& whole, Index first, Index step) const {
    if (!(ends_[0] | ends_[1] | ends_[2])) return multiply<Operand::scalar, false>(whole);
    const auto point = [&](Index i) {
      const int index = first + i * step, depth = depth_;
      return Point{index % depth, index / depth % N, index / depth / N};
    };
    for (Index start = 0, stop = 1; start < whole.points; start = stop++) {
      const Point own = point(start);
      while (stop < whole.points && ended_by(point(stop)) == ended_by(own)) ++stop;
      multiply_run(whole, {start, stop}, own);
    }
  }

 private:
  struct Point {
    Index slice, row, column;
  };

  static Index points_for(Index outputs) { return outputs + N - M; }
  static unsigned end_bit(Index outputs) { return outputs < M ? 1u << points_for(outputs) : 0; }

  // The same for two points if the same tiles need them.
  unsigned ended_by(Point point) const {
    const auto ended = [&](int axis, Index at) { return (ends_[axis] & ((2u << at) - 1)) << N * axis; };
    return ended(0, point.slice) | ended(1, point.row) | ended(2, point.column);
  }

  void multiply_run(const Product<T>& whole, Range run, Point point) const {
    Product<T> part = whole;
    part.sites = sites_, part.places = places_, part.rows = 0, part.points = run.stop - run.start;
    part.shift += run.start * whole.site_point_step, part.weights += run.start * whole.weight_point_step;
    part.out += run.start * whole.out_point_step;
    for (Index row = 0; row < whole.rows; ++row) {
      const auto [deep, down, across] = tiles_[row];
      if (point.slice < points_for(deep) && point.row < points_for(down) &&
          point.column < points_for(across)) {
        sites_[part.rows] = whole.sites[row], places_[part.rows++] = row;
      } else if (!whole.add) {
        clear(part, row);
      }
    }
    if (part.rows == 0) return;
    if (whole.upcoming.line) {  // fewer rows fetch the same bytes
      const Index rows = rows_for(whole.columns), pace = whole.upcoming.stride * ceil_div(whole.rows, rows);
      part.upcoming = {whole.upcoming.line + run.start * whole.depth * pace,
                       ceil_div(pace, ceil_div(part.rows, rows))};
    }
    multiply<Operand::scalar, false>(part);
  }

  static void clear(const Product<T>& p, Index row) {
    for (Index column = 0; column < p.columns; ++column) {
      Vec<T>* out = p.out + row * p.row_step + column * p.column_step;
      for (Index i = p.points; i > 0; --i, out = advance(out, p.out_point_step)) *out = Vec<T>{};
    }
  }

  const Index depth_;
  const bool shortens_, shortens_depth_;
  EdgeOutputs* const tiles_;
  const T** const sites_;
  Index* const places_;
  unsigned ends_[3];  // for each axis, a bit at each point that is the first that some tile goes without
};

}  // namespace
}  // namespace fastconv
