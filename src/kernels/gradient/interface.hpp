// The gradients of a convolution, and of pooling with small windows.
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
  bool channels_last;    // in dy's memory; only by rows
  int threads;
};

struct SwappedFilters {
  Array weight;   // (filter, channel, depth, row, column), native floats with any strides
  Array swapped;  // dense, with the first two axes of each group exchanged
  Index groups;
  int threads;
};

// (image, channel, row, column) arrays, dense but for a phase's images.
// Phase 2 i + j has out[..., i::2, j::2], or no data for zeros.
struct MergedPhases {
  Array phases[4], out;
  int threads;
};

enum class ChannelOperation { filter, largest, mean };

// A task is a slice of bands in a block of channels. Bands are rows of the input, image after image.
struct ChannelGradientPlan {
  ChannelOperation operation;
  Window vertical, horizontal;  // with less padding than their span
  bool channels_last;           // otherwise a block is one vector
  Index band_rows, bands_per_slice, block_vectors;
};

struct ChannelGradient {
  ChannelGradientPlan plan;
  Array x, dy, dx;  // (image, channel, 1, row, column), dense and of one float type; a filter may have no dx
  Array factors;    // a filter's weights; or what divides each row of means, and then each column
  Array sums;       // as for a FilterGradient
  Index first_slice, slices;
  int threads;
};

constexpr int kMaxStripSide = 5, kMaxStripRows = 40;  // rows of windows, with those of the band before

// One vector's part of every row. All are counted in elements.
struct UnpooledStrip {
  Index input, inputs, written;  // where it starts, how many it reads, and how many of those it completes
  Index output, outputs;
};

// For dense (plane, row, column, channel) arrays, and undilated windows with no gaps between them.
struct UnpoolingPlan {
  DType type;
  Window vertical, horizontal;
  Index planes, rows, row_size, output_rows, output_row_size, strips;
  Index covers;                  // the most windows of a row that read one column
  Index band_planes, band_rows;  // rows of windows
  Index ahead;                   // how many elements further on to fetch for later
};

struct Unpooling {
  UnpoolingPlan plan;
  const UnpooledStrip* strips;
  const char* permutations;  // [strip][each tap, and then each window over a column]
  const char *x, *dy;        // no x for means
  char* dx;
  const char* divisors;  // of means: for each row, for each element of a row, and a vector of ones
  int threads;
};

FC_DECLARE_KERNEL(swap_channels, SwappedFilters)
FC_DECLARE_KERNEL(merge_phases, MergedPhases)
FC_DECLARE_KERNEL(unpool_strips, Unpooling)
FC_DECLARE_KERNEL(gather_shares, ChannelGradient)
FC_DECLARE_KERNEL(scatter_to_largest, ChannelGradient)
FC_DECLARE_KERNEL(filter_gradient, FilterGradient)
FC_DECLARE_KERNEL(input_gradient_by_images, InputGradient)
FC_DECLARE_KERNEL(input_gradient_by_rows, InputGradient)

}  // namespace fastconv
