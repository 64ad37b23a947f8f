// Filters along the axes of an array so small that to plan would take longer than the work.
#pragma once

#include "kernels/filter/separable.hpp"

namespace fastconv {

constexpr Index kMostTiny = 2800, kMostTinyTaps = 512;

enum class TinyOperation { correlate, convolve, mean, minimum, maximum };

struct TinyFilter {
  TinyOperation operation;
  Array x, out, weights;  // the first two have one shape, are not empty, and may overlap
  int first_axis, last_axis;
  LinePass passes[kMaxRank];  // for each of those axes, by its number; only their windows are read
  double fill;
  bool* done;  // false, with nothing written, for values that only the general kernels treat rightly
};

FC_DECLARE_KERNEL(filter_tiny, TinyFilter)

}  // namespace fastconv
