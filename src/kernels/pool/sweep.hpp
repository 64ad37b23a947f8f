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

// Chunks of one shape, down the rows and planes of a band. They are the innermost loop, so that the masks for
// their shape are worked out once.
struct Strip {
  Footprint window;
  Chunk first;
  Index planes, rows;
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
        for (Index x = 0; x < along.count; x += most) {
          for (Index c = 0; c < channels; c += lanes_) {
            const Index position = start + x * stride;
            const Chunk first{band.first_plane * plane_inputs_ + position * channels + c,
                              output + x * channels + c, position, min(most, along.count - x),
                              min(lanes_, channels - c)};
            visit(Strip{window, first, band.planes, down.count});
          }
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
    const Chunk first = strip.first;
    for (Index p = 0, planes = strip.planes, rows = strip.rows; p < planes; ++p) {
      Chunk chunk = first;
      chunk.input += p * plane_inputs_, chunk.output += p * plane_outputs_;
      for (Index r = rows; r > 0; --r) {
        keep_in_register(chunk.input);
        visit(window, chunk);
        chunk.input += row_positions_ * channels, chunk.output += row_outputs_,
            chunk.position += row_positions_;
      }
    }
  }

  const Index channels, stride, at_once;

 private:
  const SelectPlan* const plan_;
  const Index lanes_, row_positions_, row_outputs_, plane_inputs_, plane_outputs_;
};

}  // namespace
}  // namespace fastconv
