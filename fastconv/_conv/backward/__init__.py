"""Plans for a convolution's gradients: at its `filters` and bias, and at its `inputs`."""
