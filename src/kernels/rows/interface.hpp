// Convolution with the SIMD lanes along the image row, for one filter or a few.
#pragma once

#include "kernels/interface.hpp"

namespace fastconv {

struct RowProblem {
  Array x, out;      // (image, channel, depth, height, width); sums are cast to the type of `out`
  Array weight;      // (filter, channel of its group, depth, height, width)
  Array bias, fill;  // one for each filter, and one for all channels or for each; null means zero
  Window windows[3];
  Index groups;
  Boundary boundary;
  Activation activation;
  double activation_parameter;
  DType arithmetic;    // f32 or f64; for direct sums also u32 or u64, which wrap
  Index cached_bytes;  // a larger array is fetched ahead
  int threads;
  bool* finite_weights;  // receives whether they all are
};

// All but the first round as scipy.ndimage does: in f64, each product apart, the terms in a fixed order.
enum class Summation { fastest, nonzero_in_order, along_line };

struct DirectRows {
  RowProblem problem;
  Summation summation;
  Index block[4];   // the most outputs of one task: images, depth, height, width
  Index tile_rows;  // rows of outputs that share each load
  bool along_row;   // those "rows" are neighbouring vectors of one row, as the kernel has a single row
  bool one_line;    // the windows are points, and the blocks are for an image whose rows are joined
  Index pixel;      // see Source
  // Unless zero, a block is a long stretch of that line, and its sums take so many channels at a time.
  Index channels_at_once;
};

// Strides and dilations are one, and the fill is zero. Nothing is written unless the weights are finite.
struct SpectralRows {
  RowProblem problem;
  Index radices[3][5];  // of the complex tile's depth, height and width, each followed by zeros
  Index step[3];        // the outputs of one tile
  bool folded;          // whether a tile is one long line
  bool keep_spectra;    // whether a filter serves several tiles
  bool share_tiles;     // whether all threads work on one tile at a time
  char* tables;         // aligned to 64 bytes
  Index* table_bytes;
};

FC_DECLARE_KERNEL(correlate_rows_direct, DirectRows)
// Reports the size of the tables, and fills them unless they are null. It reads no array.
FC_DECLARE_KERNEL(prepare_rows_spectral, SpectralRows)
FC_DECLARE_KERNEL(correlate_rows_spectral, SpectralRows)

}  // namespace fastconv
