// The fused layer: convolution, bias, activation and pooling, with one filter (or group, or image) in
// each lane. Python's planner fills in a LayerPlan; it suits any input of its size class.
//
//   unit    a box of pooling regions in one image, and the convolution outputs under it
//   wave    the units whose input is packed (or transformed) together
//   block   one vector of filters; a panel is the blocks that share a register tile
//   strip   a row of adjacent tiles in a unit; the direct algorithm's tiles are single pixels
//   batch   the strips that go through the matrix product together
//
// A task is one wave against one panel.
#pragma once

#include "kernels/interface.hpp"

namespace fastconv {

enum class Algorithm { direct, fft, winograd };
// Channels and mixed are only in place. The sweep's lanes hold outputs, as they lie in a channels-last row.
enum class Lanes { filters, groups, images, channels, mixed, outputs };
// What the sweep takes at once: rows; rows a dilation apart, which share their loads; stretches of one row;
// or several vectors of one pixel.
enum class SweepTile { rows, sharing_rows, folded_row, pixel };

// Pooling along one axis. Region i starts at i * stride + min(i, extra) and is `size` long, or one more
// if i < extra; that covers windows, np.array_split, and (with size 1) no pooling. Each is cut into
// `pieces`, which get an output each, for the caller to combine.
struct Regions {
  Index size, stride, extra, pieces;
  bool grid;     // the regions share out all the outputs, so the first three follow from the input's size
  Index span;    // outputs in a unit
  Index extent;  // the most convolution outputs under a unit
};

struct LayerPlan {
  Window windows[3];
  Regions regions[3];
  Index groups, channels, filters;  // the last two for each group
  DType dtype;
  Algorithm algorithm;
  Lanes lanes;
  SweepTile sweep_tile;
  Boundary boundary;
  Activation activation;
  double activation_parameter;
  Reduction reduction;
  bool split;           // also write activation(bias - z), after all the filters' activation(bias + z)
  bool compensated;     // regions are large enough for a plain sum to drift
  bool in_place;        // direct sums read whole pixels where they lie, and skip the padding
  bool joined_taps;     // in place, a row of the kernel is one tap; padding at the sides needs a copy
  bool mixed_tail;      // in place, the last filters are few, and take mixed lanes in a panel of their own
  bool prefetch;        // direct sums whose arrays are so large that it pays to fetch them ahead
  bool fused_product;   // few channels: the FFT's first pass makes the products as it needs them
  bool keep_spectra;    // transformed filters are stored, rather than remade by each task
  bool stream_filters;  // Winograd transforms them in the midst of its products; see streamed.hpp
  Index most_unpacked;  // values of an input that may stand in for its own patches
  Index columns;        // blocks in a panel
  Index wave;           // units
  Index strip, batch;   // tiles
  Index tile[2];        // transform sizes, down and across
  Index tile_depth;     // one, unless Winograd transforms that axis too
  Index radices[2][5];  // for each FFT size
};

enum class LayerStep { measure, prepare, run, prepare_and_run };

struct LayerCall {
  LayerStep step;
  const LayerPlan* plan;
  Array x, out;    // (image, channel, depth, height, width)
  Array scale;     // optional factor for each sum, (image, group, depth, height, width), of the plan's type
  Array residual;  // optional term for each sum, (image, filter, depth, height, width), of any type
  Array weight;    // contiguous, of the plan's type
  Array bias;      // contiguous, of the plan's type, one for each output channel
  char* prepared;  // packed filters, aligned to a vector; prepare_and_run keeps its own
  int threads;
  Index *prepared_bytes, *scratch_bytes;  // what measuring reports; the scratch is each thread's
};

// The largest of any filter. docs/accuracy.md defines them.
struct WeightTraits {
  double peakedness;  // infinite unless the weights are finite
  double repetition;
};

struct WeightQuery {
  Array weight;  // (filter, channel, tap), contiguous floats
  WeightTraits* traits;
};

FC_DECLARE_KERNEL(survey_weights, WeightQuery)
FC_DECLARE_KERNEL(direct_layer, LayerCall)
FC_DECLARE_KERNEL(tiled_layer, LayerCall)

}  // namespace fastconv
