// Linear filters that are a chain of passes, each along its own axis.
#pragma once

#include "kernels/interface.hpp"

namespace fastconv {

// How a pass adds its terms. In float64, all but a mean round as scipy.ndimage does.
enum class LineForm { in_order, symmetric, antisymmetric, mean };

// Output i reads `size` inputs from i - before on.
struct LinePass {
  int axis;
  Index size, before;
  Boundary boundary;
  LineForm form;
  const double* weights;  // a mean has none
};

// What becomes of the chain's result, in the arithmetic of the output's type.
enum class Merge { store, add, square, add_square, add_square_and_root };

struct SeparableFilter {
  Array x, out;  // of one shape, not empty; apart in memory, or the very same view if the result is stored
  LinePass passes[kMaxRank];  // each one's result is rounded to the type of `out`
  int pass_count;
  double fill;       // lies past a constant boundary, anew in each pass
  DType arithmetic;  // f32 or f64
  Merge merge;
  Index l1_bytes, l2_bytes;
  double cycles_worth_a_thread, longest_task_cycles;
  int threads;
};

FC_DECLARE_KERNEL(filter_separable, SeparableFilter)

}  // namespace fastconv
