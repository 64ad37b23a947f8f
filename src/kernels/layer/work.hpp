// How a layer's filters and outputs are divided. interface.hpp defines the terms.
#pragma once

#include "kernels/layer/interface.hpp"
#include "kernels/math/epilogue.hpp"
#include "kernels/simd/interleave.hpp"
#include "kernels/simd/tile.hpp"
#include "kernels/window.hpp"

namespace fastconv {
namespace {

struct Range {
  Index start, stop;
};

FC_INLINE Range whole_region(const Regions& regions, Index i) {
  const Index start = i * regions.stride + min(i, regions.extra);
  return {start, start + regions.size + (i < regions.extra)};
}

// The convolution outputs under output i.
FC_INLINE Range region(const Regions& regions, Index i) {
  if (regions.pieces == 1) return whole_region(regions, i);
  const auto [start, stop] = whole_region(regions, i / regions.pieces);
  const Index piece = i % regions.pieces, length = (stop - start) / regions.pieces;
  const Index longer = (stop - start) % regions.pieces;
  return {start + piece * length + min(piece, longer), start + (piece + 1) * length + min(piece + 1, longer)};
}

// A plan is made for the largest input of a size class. This is the same plan, cut to the input at hand.
LayerPlan fitted(LayerPlan plan, const Array& x, const Array& out) {
  for (int a = 0; a < 3; ++a) {
    Regions& regions = plan.regions[a];
    const Window& window = plan.windows[a];
    const Index length = out.shape[2 + a];
    if (regions.grid) {
      const Index outputs =
          (x.shape[2 + a] + window.before + window.after - reach(window)) / window.stride + 1;
      const Index number = length / regions.pieces;
      regions.size = regions.stride = outputs / number, regions.extra = outputs % number;
    }
    regions.span =
        plan.algorithm == Algorithm::direct ? even_part(length, regions.span) : min(length, regions.span);
    regions.extent = min(regions.extent, region(regions, regions.span - 1).stop);
  }
  return plan;
}

struct Unit {
  Index image, images;        // several, if they lie in the lanes
  Index first[3], count[3];   // outputs
  Index start[3], extent[3];  // convolution outputs
  bool overflowed;            // a mean's total did, perhaps
};

struct Strip {
  Unit* unit;
  Index z, y, x;  // within the unit
  Index depth, rows, width, tiles;
};

// The outputs that a tile yields along the depth.
FC_INLINE Index strip_depth(const LayerPlan& plan) {
  return plan.tile_depth > 1 ? plan.tile_depth - plan.windows[0].kernel + 1 : 1;
}

// Convolution outputs before the bias: some rows of a strip.
template <class T>
using Sums = VectorRows<T>;

// Lines of vectors: element j of line i is at data[i * next + j * step].
template <class V>
struct Lines {
  V* data;
  Index step, next;
};

constexpr Index kMostFusedPlanes = 8;

// The products of some tiles with one block of filters, summed over few planes, for a transform to make
// as it needs them. Both operands are [plane][point][part], with planes the given steps apart.
template <class T>
struct FusedProduct {
  const T* const* sites;
  Index tiles, planes, data_step;
  const Vec<T>* weights;
  Index weight_step;
};

// Whether a tap may be the first to read a position, as the window moves along.
FC_INLINE bool reads_first(const Window& window, Index tap) {
  return (window.kernel - 1 - tap) * window.dilation < window.stride;
}

FC_INLINE Index tap_channels(const LayerPlan& plan) {
  return plan.channels * (plan.joined_taps ? plan.windows[2].kernel : 1);
}

// Mixed lanes hold so many channels of each of a few filters, and a block is as many vectors.
template <class T>
constexpr int kMixed = min(kMaxColumns, kLanes<T>);

// A set is what shares its input: one group or, if groups lie in the lanes, one vector of groups. A sweep
// takes all the filters as one block.
struct Panel {
  Index set, index, first_block, columns;
};

// The filters in a block's lanes: first, first + step, and so on.
struct BlockFilters {
  Index first, step, count;
};

template <class T>
struct FilterLayout {
  static constexpr Index L = kLanes<T>;

  explicit FilterLayout(const LayerPlan& plan)
      : plan(plan),
        taps(plan.channels * plan.windows[0].kernel * plan.windows[1].kernel * plan.windows[2].kernel),
        one_set(plan.lanes == Lanes::outputs),
        adjacent(plan.lanes != Lanes::groups && plan.lanes != Lanes::images),
        set_filters(one_set ? plan.groups * plan.filters : plan.filters),
        sets(one_set                       ? 1
             : plan.lanes == Lanes::groups ? ceil_div(plan.groups, L)
                                           : plan.groups),
        blocks(one_set    ? 1
               : adjacent ? ceil_div(set_filters, L)
                          : plan.filters),
        panels(ceil_div(blocks - plan.mixed_tail, plan.columns) + plan.mixed_tail),
        block_size(plan.in_place + taps / tap_channels(plan) * tap_vectors(plan)) {}

  static Index tap_vectors(const LayerPlan& plan) {
    if (plan.lanes == Lanes::outputs) return plan.channels * (ceil_div(plan.groups * plan.filters, L) + 1);
    if (plan.lanes == Lanes::channels) return ceil_div(plan.channels, L) * min(L, plan.filters);
    return round_up(tap_channels(plan), plan.lanes == Lanes::mixed || plan.mixed_tail ? kMixed<T> : 1);
  }

  // Panels are of nearly equal width, because a narrow one multiplies slowly.
  Panel panel(Index set, Index index) const {
    const Index full = panels - plan.mixed_tail;
    if (index == full) return {set, index, blocks - 1, 1};
    const Index narrow = (blocks - plan.mixed_tail) / full, wider = (blocks - plan.mixed_tail) % full;
    return {set, index, index * narrow + min(index, wider), narrow + (index < wider)};
  }

  bool is_tail(const Panel& panel) const { return panel.index == panels - plan.mixed_tail; }

  BlockFilters filters(Index set, Index block) const {
    if (adjacent) return {set * set_filters + block * L, 1, min(L, set_filters - block * L)};
    if (plan.lanes == Lanes::images) return {set * plan.filters + block, 0, L};
    return {set * L * plan.filters + block, plan.filters, min(L, plan.groups - set * L)};
  }

  // Packs a panel's weights as [tap][column].
  void pack(const Panel& panel, const T* weight, Vec<T>* packed) const {
    for (Index column = 0; column < panel.columns; ++column) {
      const auto [first, step, count] = filters(panel.set, panel.first_block + column);
      interleave<T>(reinterpret_cast<const char*>(weight + first * taps), step * taps * sizeof(T), count,
                    taps, {packed + column, panel.columns});
    }
  }

  // In vectors.
  Index packed_offset(const Panel& panel) const {
    return (panel.set * blocks + panel.first_block) * block_size;
  }
  Index packed_size() const { return sets * blocks * block_size; }

  const LayerPlan& plan;
  const Index taps;
  const bool one_set, adjacent;  // the second: a block holds consecutive filters
  const Index set_filters, sets, blocks, panels, block_size;
};

// Strides of an odd number of cache lines spread a walk over all of the cache's sets.
constexpr Index odd_lines(Index vectors) {
  constexpr Index kPerLine = 64 / kVectorBytes;
  return (ceil_div(vectors, kPerLine) | 1) * kPerLine;
}

}  // namespace
}  // namespace fastconv
