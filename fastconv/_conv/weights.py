"""Which transforms the values of the filters allow. docs/accuracy.md has the terms and the reasons."""

from __future__ import annotations

import enum

import numpy as np

from fastconv._core import machine
from fastconv._core.arrays import Shape, dense
from fastconv._core.dtypes import FLOAT32, FLOAT64
from fastconv._core.extension import kernels


class Weights(enum.IntEnum):
    """Each rules out what those before it do, and more."""

    EVEN = 0
    FAIRLY_EVEN = 1  # the 6x6x6 Winograd tile
    UNEVEN = 2  # Winograd tiles with a depth
    PEAKED = 3  # the 6x6 tile
    REPEATED = 4  # Winograd
    NOT_FINITE = 5  # the FFT

    def allow(self, algorithm: str, tile: Shape) -> bool:
        if algorithm != "winograd":
            return algorithm == "direct" or self < Weights.NOT_FINITE
        if len(tile) == 3:
            return self <= (Weights.EVEN if tile == (6, 6, 6) else Weights.FAIRLY_EVEN)
        return self <= (Weights.UNEVEN if tile == (6, 6) else Weights.PEAKED)


_MOST_PEAKEDNESS = {Weights.EVEN: 0.1, Weights.FAIRLY_EVEN: 0.2, Weights.UNEVEN: 0.42, Weights.PEAKED: 4.0}
_MOST_REPETITION = 0.7


def classify(weight: np.ndarray) -> Weights:
    taps = dense(weight, FLOAT32 if weight.dtype == FLOAT32 else FLOAT64).reshape(*weight.shape[:2], -1)
    peakedness, repetition = kernels.weight_traits(machine.active.isa, taps)
    if repetition > _MOST_REPETITION:
        return Weights.REPEATED
    for weights, most in _MOST_PEAKEDNESS.items():
        if peakedness <= most:
            return weights
    return Weights.NOT_FINITE
