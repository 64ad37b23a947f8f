// The gradients of a convolution.
#pragma once

#include "kernels/interface.hpp"

namespace fastconv {

// A block of output pixels, which is one run of each image's map: whole rows, or a part of one row.
struct Panel {
  Index images, rows, columns;
};

// The sum over pixels is cut into panels, each summed in registers, and consecutive panels form a slice.
// A tap is one weight of a filter: (channel, row, column).
struct FilterGradientPlan {
  Window vertical, horizontal;
  Index groups;
  bool lanes_hold_filters;  // otherwise they run along the rows of the maps
  Panel panel;
  Index panels_per_slice;
  Index tile_columns, tiles_per_task, taps_per_task;
};

struct FilterGradient {
  FilterGradientPlan plan;
  Array x;     // (image, channel, 1, row, column), of any type
  Array dy;    // likewise, of the result's type, with contiguous maps or, if lanes hold them, filters
  Array sums;  // contiguous (slice, every weight and then every bias)
  Index first_slice;
  int threads;
};

struct InputGradient {
  Window vertical, horizontal;
  Index groups;
  Index task_size;       // in channels by images, in rows of dx by rows
  Array dy, weight, dx;  // 4-D, aligned, of one float type, and contiguous but for dx by rows
  int threads;
};

FC_DECLARE_KERNEL(filter_gradient, FilterGradient)
FC_DECLARE_KERNEL(input_gradient_by_images, InputGradient)
FC_DECLARE_KERNEL(input_gradient_by_rows, InputGradient)

}  // namespace fastconv
