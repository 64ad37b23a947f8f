// The gradients of a convolution, and of pooling.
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
  Array dy;    // likewise, of the result's type, and dense with its channels first or last
  Array sums;  // contiguous (slice, every weight and then every bias)
  Index first_slice;
  int threads;
};

enum class InputMethod { by_images, by_rows, by_phases, by_channels };

struct InputGradient {
  Window vertical, horizontal;
  Index groups;
  // In channels by images, in strides of rows by phases, and otherwise in rows of dx. By channels, those may
  // be the rows of several images.
  Index task_size;
  Index channel_parts;   // by phases or channels, the tasks that share a band
  Array dy, weight, dx;  // 4-D, aligned, of one float type, and dense but for dx by rows
  Array packed;          // by phases, room for the weights
  bool channels_last;    // in memory: by rows of dy, and by channels of both arrays
  Array bias;            // by channels, as are the next two; it may have no data
  Activation activation;
  double activation_parameter;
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

// A task is a slice of bands in a block of channels. Bands are rows of the input, image after image.
struct ChannelGradientPlan {
  Window vertical, horizontal;  // with less padding than their span
  bool channels_last;           // otherwise a block is one vector
  Index band_rows, bands_per_slice, block_vectors;
};

struct ChannelGradient {
  const Array& input() const { return x.data ? x : dx; }

  ChannelGradientPlan plan;
  Array x, dy, dx;     // (image, channel, 1, row, column), dense and of one float type; there may be no dx
  Array weight, bias;  // dx starts from the bias, if there is one and no x
  Array sums;  // as for a FilterGradient; without x there are none, which only the general kernel allows
  Index first_slice, slices;
  int threads;
};

enum class UnpoolingMethod { blocks, strips, pixels, maps };

// For dense (plane, row, column, channel) arrays. gradient/unpool.hpp explains cells.
struct UnpoolingPlan {
  DType type;
  Window vertical, horizontal;
  Index planes, channels, rows, columns, output_rows, output_columns;
  Index band_planes, band_rows, bands_per_task;  // rows of cells; a band of several planes has them whole
  bool scatters;                                 // maxima must, unless unpool_walk.hpp has their window
  Index row_divisors;                            // how many are given; later rows have the last
  Index windows_per_step;                        // by strips of maxima, and by maps
  Index ahead;                                   // how many elements further on to fetch for later
};

struct Unpooling {
  UnpoolingPlan plan;
  const char *x, *dy;  // no x for means
  char* dx;
  // Of means: for each row, then for each column (by strips, each element of a row), and a vector of ones.
  const char* divisors;
  char* indices;  // if given, the search by strips only pools: into these, and the maxima into dx
  int threads;
};

// For dense (plane, pixel, channel) arrays. Each index, of 64 bits, names a pixel of its own plane.
struct IndexedUnpooling {
  DType type;
  Index planes, channels, pixels, outputs;
  Index task_planes;
  bool compensated;
  int threads;
  const char *dy, *indices;
  char* dx;
  int* strayed;  // is set if one does not
};

FC_DECLARE_KERNEL(swap_channels, SwappedFilters)
FC_DECLARE_KERNEL(merge_phases, MergedPhases)
FC_DECLARE_KERNEL(unpool_blocks, Unpooling)
FC_DECLARE_KERNEL(unpool_strips, Unpooling)
FC_DECLARE_KERNEL(unpool_pixels, Unpooling)
FC_DECLARE_KERNEL(unpool_maps, Unpooling)
FC_DECLARE_KERNEL(unpool_indices, IndexedUnpooling)
FC_DECLARE_KERNEL(depthwise_gradients, ChannelGradient)
FC_DECLARE_KERNEL(depthwise_gradients_3x3, ChannelGradient)  // strides of 1 or 2, and padding of 0 or 1
FC_DECLARE_KERNEL(filter_gradient, FilterGradient)
FC_DECLARE_KERNEL(input_gradient_by_images, InputGradient)
FC_DECLARE_KERNEL(input_gradient_by_channels, InputGradient)
FC_DECLARE_KERNEL(input_gradient_by_rows, InputGradient)
FC_DECLARE_KERNEL(input_gradient_by_phases, InputGradient)

}  // namespace fastconv
