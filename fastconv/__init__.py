"""Fast fused convolution and pooling for NumPy arrays."""
