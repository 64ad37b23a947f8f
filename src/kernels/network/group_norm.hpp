// Group norm with an activation. Instance norm has a group for each channel.
#pragma once

#include "kernels/interface.hpp"

namespace fastconv {

// The arrays are aligned, of one float type, and dense along the channels.
struct GroupNorm {
  Array x, out;        // (image, pixel, channel); they may be the same
  Array weight, bias;  // (channel), or null
  Index groups;
  double epsilon;
  Activation activation;
  double activation_parameter;
  int threads;
};

FC_DECLARE_KERNEL(group_norm, GroupNorm)

}  // namespace fastconv
