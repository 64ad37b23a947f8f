"""Tiny arrays with plain arguments go straight to a kernel that needs no plan. It returns None for others."""

from fastconv._core.extension import kernels

filter_tiny = kernels.filter_tiny
CORRELATE, CONVOLVE, MEAN, MINIMUM, MAXIMUM = map(int, kernels.TinyOperation)
EACH = kernels.EACH_AXIS

# The most elements, along one axis and along all. From there on, a planned kernel is quicker than SciPy.
ONE_AXIS, ALL_AXES = 2800, 128
