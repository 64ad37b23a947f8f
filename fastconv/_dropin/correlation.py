"""The description of a correlation, and the arrays that it accepts."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastconv._conv.rows import Summation
from fastconv._core.arrays import unmasked
from fastconv._core.machine import Machine
from fastconv._core.window import Window

# run(x, weight, out, threads, fill) fills `out`, and returns whether the weights are finite.
Run: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray, int, "np.ndarray | None"], bool]

# Results of this many elements come straight from the system, and repay `empty_result`'s alignment.
LARGE_RESULT = 2**22


class Route(NamedTuple):
    run: Run
    cycles: float = 0.0
    transforms: bool = False  # whether it prefers an FFT


class Axis(NamedTuple):
    """A window over an axis. The lengths are the largest that a route will be given."""

    window: Window
    size: int
    outputs: int
    paired: bool = False  # instead, out[i] takes weight[i] with x[i], or with x[0] if that is all

    @property
    def is_batch(self) -> bool:
        return self.window.kernel == 1 and self.window.before == 0 and self.outputs == self.size

    @property
    def slides(self) -> bool:
        return not (self.paired or self.is_batch)


class Correlation(NamedTuple):
    machine: Machine
    axes: tuple[Axis, ...]
    x_type: np.dtype
    weight_type: np.dtype
    sum_type: np.dtype
    boundary: str = "constant"
    filled: bool = False  # whether calls pass a fill value: an array of one element, of the sum's type
    method: str = "direct"  # "direct" or "termwise" sums; "fastest"; or "transform" wherever one can run
    summation: Summation = Summation.fastest


def operand(value: Any) -> np.ndarray:
    if type(value) is np.ndarray:
        return value
    array, dropped_a_mask = unmasked(value, "an input")
    if dropped_a_mask:
        message = "the mask is ignored, as in SciPy: pass array.filled(value) to choose what lies under it"
        warnings.warn(message, stacklevel=4)
    return array
