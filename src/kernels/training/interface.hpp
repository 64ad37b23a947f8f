// The elementwise passes of a training step, each of which would take NumPy several.
#pragma once

#include "kernels/geometry.hpp"
#include "runtime/cpu.hpp"

namespace fastconv {

// All arrays here are flat, contiguous, and of one length and float type.

// For y = gain * activation(slope * z), turns the gradient at y into that at z, in place.
struct ActivationGradient {
  Array gradient, y;
  Activation activation;
  double gain, slope;
  int threads;
};

// mean = momentum * mean + mean_rate * gradient, and square likewise from the squared gradient;
// value = keep * value - rate * mean / (sqrt(square) + epsilon), with no division if square is null.
struct DescentStep {
  Array value, gradient, mean, square;
  double rate, keep, momentum, mean_rate, square_momentum, epsilon;
};

FC_DECLARE_KERNEL(activation_gradient, ActivationGradient)
FC_DECLARE_KERNEL(descend, DescentStep)

}  // namespace fastconv
