"""A convolution's gradients: at its `filters` and bias, and at its input, which is the `transposed` layer."""
