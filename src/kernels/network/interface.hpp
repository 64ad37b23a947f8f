// What networks need besides convolution and pooling: the elementwise passes of a training step, an
// autoencoder's cost, and a whole small network in one call.
#pragma once

#include "kernels/interface.hpp"

namespace fastconv {

// The arrays of an elementwise pass are flat, contiguous, and of one length and float type.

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

// One pass over some rows. It encodes if there is no `backward`, and otherwise decodes and finds gradients.
// Arrays are dense and of one float type. All but x and the weights have rows of whole vectors, padded with
// zeros. Sums and gradients are added to.
struct AutoencoderPass {
  Array x, hidden;
  Array weight, bias;  // of the pass's layer, as (inputs, outputs)
  Array backward;      // the decoder's weight, transposed
  Array slope;         // of the sparsity penalty
  bool squashes;       // the decoder ends in a sigmoid
  Array hidden_sums;   // of the activations, or in the second pass of the gradients at their inputs
  Array visible_sums, encoder_gradient, decoder_gradient;
  double* squares;  // of the errors
};

// A layer with one site hides the latency of its sums by making this many vectors of them together.
constexpr int kDenseColumns = 4;

// One layer. Its sums, [site][block] vectors, are bias + the sum over taps of input[site + tap] * weight.
// After the activation, each pixel's window of sums is pooled into the next layer's input.
struct ChainLink {
  Index zeros;                // input values to clear first, where there is padding
  const void *weight, *bias;  // [panel][tap][column] vectors, with two columns or kDenseColumns
  Index blocks, filters;
  const Index *sites, *taps;
  Index site_count, tap_count;
  Index own_taps;  // of two columns, the second skips this many first taps, and the first as many last ones
  Activation activation;
  const Index *sources, *targets;  // [pixel][window] in the sums, and [pixel] in the next input
  Index pixel_count, window_size;
  bool largest;  // otherwise windows are summed
  double factor;
};

struct Chain {
  const ChainLink* links;
  Index length;
  Index top, left, height, width;  // of the first layer's padding, and of its padded input
  Index buffer_size;               // values in any layer's input or sums; a whole number of vectors
  Array x;                         // (image, channel, 1, row, column), of any type
  Array scores;                    // contiguous (image, output)
  int* finite;
};

FC_DECLARE_KERNEL(autoencoder_pass, AutoencoderPass)
FC_DECLARE_KERNEL(run_chain, Chain)
FC_DECLARE_KERNEL(activation_gradient, ActivationGradient)
FC_DECLARE_KERNEL(descend, DescentStep)

}  // namespace fastconv
