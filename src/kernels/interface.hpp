// What every family of kernels is told in the same terms. There are always three spatial axes (depth,
// height, width); fewer are axes of length one.
#pragma once

#include "kernels/boundary.hpp"
#include "runtime/cpu.hpp"

namespace fastconv {

// Output i reads the inputs i * stride + j * dilation - before, for j below kernel.
struct Window {
  Index kernel, stride, dilation, before, after;
};

enum class Reduction { none, sum, mean, max, min };

// A place in the table of math/activation.hpp.
enum class Activation : int {};

struct ActivationTraits {
  const char* name;
  bool monotone;        // it may wait until after a maximum
  bool homogeneous;     // f(a z) is a f(z) for positive a
  bool differentiable;  // its derivative follows from its output
  bool costly;          // it takes a dozen operations, rather than one or two
};

struct ActivationQuery {
  Activation activation;
  ActivationTraits* traits;  // left as it is past the end of the table
};

FC_DECLARE_KERNEL(describe_activation, ActivationQuery)

}  // namespace fastconv
