"""What the planners of extremes and ranks are given, and what they hand to the kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastconv._core.arrays import Shape
from fastconv._core.extension import kernels

_AS_FLAGS = bytes([0] + [1] * 255)


class Footprint(NamedTuple):
    """The taps of a window, in a form that can key a cache."""

    shape: Shape
    flags: bytes | None = None  # one for each place, in C order; None is a whole box

    @classmethod
    def of(cls, mask: np.ndarray) -> Footprint:
        return cls.of_bytes(mask.shape, (mask != 0).tobytes())

    @classmethod
    def of_bytes(cls, shape: Shape, flags: bytes) -> Footprint:
        """Any byte but zero is a tap."""
        return cls(shape, flags.translate(_AS_FLAGS) if 0 in flags else None)

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.flags is None else self.flags.count(1)

    @property
    def mask(self) -> np.ndarray:
        if self.flags is None:
            return np.ones(self.shape, bool)
        return np.frombuffer(self.flags, bool).reshape(self.shape)

    def transposed(self, order: Sequence[int]) -> Footprint:
        flags = self.flags and self.mask.transpose(order).tobytes()
        return Footprint(tuple(self.shape[axis] for axis in order), flags)


class Program(NamedTuple):
    """src/kernels/filter/order_interface.hpp explains the fields."""

    method: kernels.OrderMethod
    steps: np.ndarray
    taps: np.ndarray
    cycles: float  # for one vector of results
    window_taps: int = 0
    tile_rows: int = 1
    network_vectors: int = 0
    packed_rows: int = 1
    row_run: int = 0
