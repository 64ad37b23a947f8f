// The geometry of a convolution. There are always three spatial axes (depth, height, width); fewer
// are axes of length one.
#pragma once

#include "runtime/types.hpp"

namespace fastconv {

// What lies past the edge, by scipy.ndimage's names: reflect repeats the edge sample, mirror does not.
enum class Boundary { constant, wrap, reflect, mirror, nearest };

enum class Activation { none, relu, abs, sigmoid, tanh };

// y[i] = sum over j of x[i * stride + j * dilation - before] * w[j]
struct Axis {
  Index kernel, stride, dilation, before;
};

}  // namespace fastconv
