"""What a row kernel is asked to compute."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastconv._core.activations import ACTIVATIONS
from fastconv._core.arrays import Shape
from fastconv._core.dtypes import kernel_type
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import BOUNDARIES, POINT, Window, volume


class Problem(NamedTuple):
    """out[i] = activation(bias + the sum over a window of x * weight), on one to three spatial axes.

    The sizes are the largest that the kernel will be given, and none may be zero.
    """

    machine: Machine
    arithmetic: np.dtype  # float32 or float64; for direct sums also uint32 or uint64, which wrap
    windows: tuple[Window, ...]
    sizes: Shape
    outputs: Shape
    images: int = 1
    channels: int = 1  # of all groups together, as are the filters
    filters: int = 1
    groups: int = 1
    boundary: str = "constant"
    activation: str | None = None
    negative_slope: float = 0.0
    channels_last: bool = False
    pixel: int = 1  # how many elements along the width stay together when the boundary wraps or reflects

    @property
    def lanes(self) -> int:
        return self.machine.vector_bytes // self.arithmetic.itemsize

    def inputs_per_thread(self, cycles: float) -> float:
        return self.machine.inputs_per_thread(self.images * self.channels * math.prod(self.sizes), cycles)

    # What the binding reads, beside the fields.

    @property
    def volume_windows(self) -> tuple[Window, ...]:
        return volume(self.windows, POINT)

    @property
    def boundary_code(self) -> int:
        return BOUNDARIES[self.boundary]

    @property
    def activation_code(self) -> int:
        return ACTIVATIONS[self.activation].code

    @property
    def arithmetic_code(self) -> kernels.DType:
        return kernel_type(self.arithmetic)


class PricedKernel(NamedTuple):
    """A built kernel's `correlate` may be called from any thread.

    Its arrays must fit the problem, which nothing checks, and `out` must be in native byte order. Their
    leading axes of length one may be left out.
    """

    cycles: float  # on one core
    scratch_bytes: int  # for each thread
    tile: Shape
    build: Callable[[], kernels.RowKernel]
