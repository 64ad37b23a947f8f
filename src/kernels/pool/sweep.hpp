// Walks the windows of dense planes, a vector at a time, for the operations in select.cpp.
//
// A vector covers a stretch of an input row, and each lane works on the window that would start there. One
// permutation then picks the lanes at which windows really start, so any stride and channel count is one
// code.
#pragma once

#include "kernels/pool/taps.hpp"

namespace fastconv {
namespace {

// The taps of a window. A position is a pixel's number within its plane.
struct Footprint {
  Index taps[3], steps[3];

  // Visits the position at which each row of taps starts, relative to the first, in order.
  template <class Visit>
  FC_INLINE void for_each_row(Visit visit) const {
    for (Index z = 0; z < taps[0]; ++z) {
      for (Index y = 0; y < taps[1]; ++y) visit(z * steps[0] + y * steps[1]);
    }
  }

  template <class Visit>
  FC_INLINE void for_each(Visit visit) const {
    for_each_row([&](Index row) FC_LAMBDA_INLINE {
      for (Index x = 0; x < taps[2]; ++x) visit(row + x * steps[2]);
    });
  }
};

// Some rows of windows at one depth, in some planes. Its input is meant to fit in L1.
struct Band {
  Index first_plane, planes, first_row, rows;
  Run depth;
};

FC_INLINE Index bands_per_plane(const SelectPlan& plan) {
  return plan.axes[0].outputs * ceil_div(plan.axes[1].outputs, plan.axes[1].tile);
}

FC_INLINE Band band_of(const SelectPlan& plan, Index number) {
  const PoolAxis& rows = plan.axes[1];
  const Index per_depth = ceil_div(rows.outputs, rows.tile), band = number % bands_per_plane(plan);
  const Index plane = number / bands_per_plane(plan) * plan.planes_per_band,
              row = band % per_depth * rows.tile;
  return {plane, min(plan.planes_per_band, plan.planes - plane), row, min(rows.tile, rows.outputs - row),
          run_from(plan.axes[0], band / per_depth, band / per_depth + 1)};
}

// The windows that one vector serves.
struct Chunk {
  Index input, output, position;  // of the first; input and output are in elements
  Index windows, channels;
};

// So many chunks, each this far from the last.
struct Series {
  Index count, input, output, position;
  FC_INLINE void advance(Chunk& chunk) const {
    chunk.input += input, chunk.output += output, chunk.position += position;
  }
};

// Chunks of one shape: down the planes and rows of a band, or along a row's pixels and their channels. They
// are the innermost loops, so that the masks for their shape are worked out once.
struct Strip {
  Footprint window;
  Chunk first;
  Series outer, inner;
};

class Sweep {
 public:
  Sweep(const SelectPlan& plan, Index lanes)
      : channels(plan.channels),
        stride(plan.axes[2].stride),
        at_once(max<Index>(lanes / (stride * channels), 1)),
        plan_(&plan),
        lanes_(lanes),
        row_positions_(plan.axes[1].stride * plan.axes[2].size),
        row_outputs_(plan.axes[2].outputs * channels),
        plane_inputs_(plan.axes[0].size * plan.axes[1].size * plan.axes[2].size * channels),
        plane_outputs_(plan.axes[0].outputs * plan.axes[1].outputs * row_outputs_) {}

  // With `singly`, each chunk is one window.
  template <class Visit>
  FC_INLINE void for_each_strip(const Band& band, bool singly, Visit visit) const {
    const PoolAxis &depth = plan_->axes[0], &rows = plan_->axes[1], &columns = plan_->axes[2];
    const Index most = singly ? 1 : at_once;
    for_each_run(rows, band.first_row, band.rows, [&](const Run& down) {
      for_each_run(columns, 0, columns.outputs, [&](const Run& along) {
        const Footprint window{
            {band.depth.taps, down.taps, along.taps},
            {depth.dilation * rows.size * columns.size, rows.dilation * columns.size, columns.dilation}};
        const Index start = (band.depth.start * rows.size + down.start) * columns.size + along.start;
        const Index output = band.first_plane * plane_outputs_ +
                             (band.depth.output * rows.outputs + down.output) * row_outputs_ +
                             along.output * channels;
        const auto chunk_at = [&](Index x, Index c) FC_LAMBDA_INLINE {
          const Index position = start + x * stride;
          return Chunk{band.first_plane * plane_inputs_ + position * channels + c, output + x * channels + c,
                       position, min(most, along.count - x), min(lanes_, channels - c)};
        };
        const Series planes{band.planes, plane_inputs_, plane_outputs_, 0};
        const Series lines{down.count, row_positions_ * channels, row_outputs_, row_positions_};
        // Scattering works out its channels once for each strip.
        if (most == 1 && channels > 1 && plan_->selection != Selection::largest_gradient &&
            along.count * ceil_div(channels, lanes_) > planes.count * lines.count) {
          return along_rows(window, chunk_at(0, 0), planes, lines, along.count, visit);
        }
        for (Index x = 0; x < along.count; x += most) {
          for (Index c = 0; c < channels; c += lanes_) visit(Strip{window, chunk_at(x, c), planes, lines});
        }
      });
    });
  }

  // Calls visit(window, chunk). Square windows with sides up to `Unrolled` get code of their own.
  template <int Unrolled, class Visit>
  FC_INLINE void for_each_chunk(const Strip& strip, Visit visit) const {
    Footprint window = strip.window;
    if constexpr (Unrolled >= 2) {
      if (window.taps[0] != 1 || window.taps[1] != Unrolled || window.taps[2] != Unrolled) {
        return for_each_chunk<Unrolled - 1>(strip, visit);
      }
      window = {{1, Unrolled, Unrolled}, {0, window.steps[1], window.steps[2]}};
    }
    const Series outer = strip.outer, inner = strip.inner;
    Chunk first = strip.first;
    for (Index i = outer.count; i > 0; --i, outer.advance(first)) {
      Chunk chunk = first;
      for (Index j = inner.count; j > 0; --j, inner.advance(chunk)) {
        keep_in_register(chunk.input);
        visit(window, chunk);
      }
    }
  }

  const Index channels, stride, at_once;

 private:
  // Each row is a strip of whole vectors of channels, and another of the channels that those leave.
  template <class Visit>
  FC_INLINE void along_rows(const Footprint& window, Chunk first, const Series& planes, const Series& lines,
                            Index columns, Visit visit) const {
    const Series pixels{columns, stride * channels, channels, stride};
    const Index whole = channels / lanes_ * lanes_;
    for (Index p = 0; p < planes.count; ++p, planes.advance(first)) {
      Chunk row = first;
      for (Index y = 0; y < lines.count; ++y, lines.advance(row)) {
        const Chunk rest{row.input + whole, row.output + whole, row.position, 1, channels - whole};
        if (whole) visit(Strip{window, row, pixels, {whole / lanes_, lanes_, lanes_, 0}});
        if (rest.channels) visit(Strip{window, rest, {1, 0, 0, 0}, pixels});
      }
    }
  }

  const SelectPlan* const plan_;
  const Index lanes_, row_positions_, row_outputs_, plane_inputs_, plane_outputs_;
};

}  // namespace
}  // namespace fastconv
