// A resampling filter with the SIMD lanes along its taps, so that every output may have taps of its own.
#pragma once

#include "kernels/interface.hpp"

namespace fastconv {

// out[m] is the sum of taps[k] * upsampled[m * down + start - k], where `upsampled` has the input at every
// up-th place.
struct Polyphase {
  Array x, out;  // (1, 1, depth, height, time); `out` is f32 or f64, and sums run in its type
  Array taps;
  Index up, down, start;
  Boundary boundary;
  int threads;
};

FC_DECLARE_KERNEL(filter_polyphase, Polyphase)

}  // namespace fastconv
