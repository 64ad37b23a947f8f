"""The description of a correlation, and the arrays that it accepts."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastconv._rows import Summation

# run(x, weight, out, threads, fill) fills `out`, and returns whether the weights are finite.
Run: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray, int, "np.ndarray | None"], bool]

# Results of this many elements come straight from the system, and repay `empty_result`'s alignment.
LARGE_RESULT = 2**22


class Route(NamedTuple):
    run: Run
    cycles: float = 0.0
    transforms: bool = False  # whether it prefers an FFT


class Span(NamedTuple):
    """One axis of out[i] = sum over j of x[i + j - before] * weight[j]."""

    size: int
    kernel: int
    outputs: int
    before: int = 0
    paired: bool = False  # instead, out[i] takes weight[i] with x[i], or with x[0] if that is all

    @property
    def is_batch(self) -> bool:
        return self.kernel == 1 and self.before == 0 and self.outputs == self.size

    @property
    def is_window(self) -> bool:
        return not (self.paired or self.is_batch)


class Job(NamedTuple):
    spans: tuple[Span, ...]
    x_type: np.dtype
    weight_type: np.dtype
    sum_type: np.dtype
    boundary: str = "constant"
    filled: bool = False  # whether calls pass a fill value: an array of one element, of the sum's type
    method: str = "direct"  # or "fastest", or "transform" wherever one can run
    summation: Summation = Summation.FASTEST


def operand(value: Any) -> np.ndarray:
    if type(value) is np.ndarray:
        return value
    masked = sys.modules.get("numpy.ma")
    if masked and masked.is_masked(value):
        message = "the mask is ignored, as in SciPy: pass array.filled(value) to choose what lies under it"
        warnings.warn(message, stacklevel=4)
    return np.asarray(value)
