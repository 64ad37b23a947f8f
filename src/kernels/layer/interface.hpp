// The fused layer: convolution, bias, activation and pooling, with one filter (or group, or image) in
// each lane. Python's planner fills in a LayerPlan; the kernels decide nothing.
//
//   unit    a box of pooling regions in one image, and the convolution outputs under it
//   wave    the units whose input is packed (or transformed) together
//   block   one vector of filters; a panel is the blocks that share a register tile
//   strip   a row of adjacent tiles in a unit; the direct algorithm's tiles are single pixels
//   batch   the strips that go through the matrix product together
//
// A task is one wave against one panel.
#pragma once

#include "kernels/geometry.hpp"
#include "runtime/cpu.hpp"

namespace fastconv {

enum class Algorithm { direct, fft, winograd };
enum class Lanes { filters, groups, images };
enum class Reduction { none, sum, mean, max };

// Pooling along one axis. Region i starts at i * stride + min(i, extra) and is `size` long, or one more
// if i < extra; that covers windows, np.array_split, and (with size 1) no pooling. Each is cut into
// `pieces`, which get an output each, for the caller to combine.
struct Regions {
  Index size, stride, extra, pieces;
  Index span;    // outputs in a unit
  Index extent;  // the most convolution outputs under a unit
};

struct LayerPlan {
  Axis axes[3];
  Regions regions[3];
  Index groups, channels, filters;  // the last two for each group
  DType dtype;
  Algorithm algorithm;
  Lanes lanes;
  Activation activation;
  Reduction reduction;
  bool split;           // also write activation(bias - z), after all the filters' activation(bias + z)
  bool compensated;     // regions are large enough for a plain sum to drift
  bool fused_product;   // few channels: the FFT's first pass makes the products as it needs them
  bool keep_spectra;    // transformed filters are stored, rather than remade by each task
  Index columns;        // blocks in a panel
  Index wave;           // units
  Index strip, batch;   // tiles
  Index tile[2];        // transform sizes, down and across
  Index radices[2][5];  // for each FFT size
};

struct LayerCall {
  const LayerPlan* plan;
  Array x, out;    // (image, channel, depth, height, width); with no x, only prepare the filters
  Array scale;     // optional factor for each sum, (image, group, depth, height, width), of the plan's type
  Array weight;    // contiguous, of the plan's type; if absent, `prepared` is ready
  Array bias;      // contiguous, of the plan's type, one for each output channel
  char* prepared;  // packed filters, aligned to a vector; null to keep them only for this call
  int threads;
  Index* sizes;  // if set, do nothing but report the bytes of `prepared` and of each thread's scratch
};

FC_DECLARE_KERNEL(direct_layer, LayerCall)
FC_DECLARE_KERNEL(tiled_layer, LayerCall)

}  // namespace fastconv
