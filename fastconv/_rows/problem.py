"""What a row kernel is asked to compute."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np

from fastconv._extension import kernels

Plan: TypeAlias = kernels.RowKernel

# In the order of the extension's enumerations.
_BOUNDARIES = ("constant", "wrap", "reflect", "mirror", "nearest")
_ACTIVATIONS = (None, "relu", "abs", "sigmoid", "tanh")
_DTYPES = ("b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8")

# Less work than this does not repay handing it to another thread.
_CYCLES_PER_THREAD = 60_000


class Problem(NamedTuple):
    """out[i] = activation(bias + sum over j of x[i * stride + j * dilation - before] * weight[j]).

    The tuples have one entry for each of one to three spatial axes. No size may be zero.
    """

    arithmetic: np.dtype  # float32 or float64; for direct sums also uint32 or uint64, which wrap
    size: tuple[int, ...]
    kernel: tuple[int, ...]
    out_size: tuple[int, ...]
    before: tuple[int, ...]
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    images: int = 1
    channels: int = 1  # of all groups together, as are the filters
    filters: int = 1
    groups: int = 1
    boundary: str = "constant"
    activation: str | None = None
    channels_last: bool = False
    pixel: int = 1  # how many elements along the width stay together when the boundary wraps or reflects

    @property
    def spatial(self) -> int:
        return len(self.kernel)

    @property
    def axes(self) -> list[tuple[int, int, int, int]]:
        """The kernel, stride, dilation and padding before, for depth, height and width."""
        columns = volume(self.kernel), volume(self.stride), volume(self.dilation), volume(self.before, 0)
        return list(zip(*columns, strict=True))

    @property
    def boundary_code(self) -> int:
        return _BOUNDARIES.index(self.boundary)

    @property
    def activation_code(self) -> int:
        return _ACTIVATIONS.index(self.activation)

    @property
    def arithmetic_code(self) -> int:
        return _DTYPES.index(self.arithmetic.str[1:])


def volume(values: tuple[int, ...], missing: int = 1) -> tuple[int, ...]:
    return (missing,) * (3 - len(values)) + values


def threads_worth(cycles: float) -> int:
    return int(min(max(cycles / _CYCLES_PER_THREAD, 1), 2**16))
