// Stand-alone pooling.
#pragma once

#include "kernels/interface.hpp"

namespace fastconv {

// A window reduces those of its positions that lie in [0, size).
struct PoolAxis : Window {
  Index size, outputs;
  Index counted_first, counted_last;  // the positions that count towards a mean's divisor
  Index input_step, output_step;      // in bytes
  Index tile;                         // outputs that are worked on together
};

enum class Divisor { constant, counted_positions, values_not_nan };

// For small windows: whether one pass does it all, and how much of a line each step of it loads.
enum class DirectPass { none, across, one_vector, two_vectors, sliding, byte_pairs };

// What is worked out. A mean is a sum with a divisor.
struct ReduceOperation {
  Reduction reduction;
  DType input_type, accumulator_type, output_type;
  bool swapped, skip_nan;
  Divisor divisor_kind;
  double divisor;
  bool filled;  // whether positions outside the array hold `fill`, an input element, instead of nothing
  unsigned char fill[8];
};

// How it is worked out.
struct ReduceMethod {
  Index shared_rows;  // if above 1, this many overlapping rows of windows share their common part
  Index piece;        // if not 0, a window's columns are stacked in pieces of this many
  DirectPass direct;
  Index windows_per_step;            // of the direct pass
  Index ahead_distance, ahead_rate;  // see ReadAhead
  Index tiles_per_task;
  Index tile_planes, tile_rows, tile_columns;  // at most
};

// Axes come in memory order. The last four are planes, rows, columns and channels (not pooled,
// and packed inside the columns). A tile spans those four and one output of each axis before them.
struct ReducePlan : ReduceOperation, ReduceMethod {
  static constexpr int kMaxAxes = 12;
  double reciprocal;  // 0 unless the divisor is a constant power of two
  Index rank;
  PoolAxis axes[kMaxAxes];
};

struct ReduceArguments {
  const ReducePlan* plan;
  char* input;
  char* output;
  int threads;
};

FC_DECLARE_KERNEL(reduce_windows, ReduceArguments)

// A mean_gradient needs whole windows, with no gaps or overlaps.
enum class Selection { largest, drawn, expected, largest_gradient, mean_gradient };

// For the operations that single out a place in each window. Every array is dense and native, as (plane,
// depth, row, column, channel).
struct SelectPlan {
  Selection selection;
  DType type;  // f32, f64, or i64 for `largest`
  Index planes, planes_per_band, channels;
  Index ahead;  // how many elements further on the input is fetched for later, or 0
  double divisor;
  PoolAxis axes[3];
};

struct SelectArguments {
  const SelectPlan* plan;
  char* input;
  char* given;    // one value a window: a uniform draw, or the gradient
  char* output;   // one value a window, or for a gradient one an input element
  char* indices;  // 64 bits a window; may be null
  int threads;
};

FC_DECLARE_KERNEL(select_in_windows, SelectArguments)

}  // namespace fastconv
