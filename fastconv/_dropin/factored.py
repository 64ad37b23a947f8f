"""A kernel that is a column times a row, on an image that falls through many ranges.

A transform needs a pass for each range. Two direct sums along single axes take the same time on any data.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from fastconv._conv.rows import Problem, plan_direct
from fastconv._core.dtypes import FLOAT64
from fastconv._core.window import POINT
from fastconv._dropin.correlation import Run

_LEAST_CYCLES = 2e6  # of a transform; a shorter one does not repay the look at its data
_OCTAVES_IN_A_PASS, _LEAST_RANGES = 14, 3
_SAMPLES, _BAND_ROWS = 24, 128
_SAFE_GAINS = 1e-30, 1e30


def _ranges(x: np.ndarray) -> int:
    """How many passes a transform of the whole image would need, by a sample."""
    sample = x[:: max(len(x) // _SAMPLES, 1), :: max(x.shape[1] // _SAMPLES, 1)]
    octaves = np.frexp(sample[sample != 0])[1]
    return int(np.count_nonzero(np.bincount((octaves.max(initial=0) - octaves) // _OCTAVES_IN_A_PASS)))


def _factors(weight: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray] | None:
    """A column and a row whose product is the kernel, up to its round-off."""
    weight = weight.astype(FLOAT64)
    with np.errstate(all="ignore"):
        sizes = np.abs(weight)
        y, x = np.unravel_index(sizes.argmax(), sizes.shape)
        column, row, gain = weight[:, x], weight[y] / weight[y, x], sizes.sum()
        error = np.abs(weight - np.outer(column, row)).sum()
    if not (_SAFE_GAINS[0] < gain < _SAFE_GAINS[1] and error <= 4 * np.finfo(dtype).eps * gain):
        return None
    # The first pass takes any growth and the second any shrinking, so that no digits are lost between them.
    shift = 2.0 ** np.frexp(np.abs(row).sum() / min(gain, 1))[1]
    return (column * shift).astype(dtype), (row / shift).astype(dtype)


def _is_safe(x: np.ndarray, column: np.ndarray) -> bool:
    """Whether the first pass stays finite. An infinity would meet other zeros than the kernel's."""
    most = float(np.finfo(column.dtype).max) / (2 + 2 * float(np.abs(column).sum()))
    return -most < float(x.min()) and float(x.max()) < most


def with_factors(transform: Run, cycles: float, problem: Problem) -> Callable[..., bool]:
    """`transform` takes so many cycles on ordinary data."""
    is_one_image = len(problem.windows) == 2 and problem.images == problem.channels == problem.filters == 1
    if cycles < _LEAST_CYCLES or not is_one_image or 1 in [window.kernel for window in problem.windows]:
        return transform
    (down, across), (height, width), dtype = problem.windows, problem.outputs, problem.arithmetic
    between = min(height, _BAND_ROWS), problem.sizes[1]

    @functools.cache
    def passes() -> tuple[float, list[Callable[..., bool]]]:
        plans = (
            plan_direct(problem._replace(windows=(down, POINT), outputs=between)),
            plan_direct(
                problem._replace(windows=(POINT, across), sizes=between, outputs=(between[0], width))
            ),
        )
        return sum(plan.cycles for plan in plans) * height / between[0], [
            plan.build().correlate for plan in plans
        ]

    def run(
        x: np.ndarray, weight: np.ndarray, out: np.ndarray, threads: int, fill: np.ndarray | None = None
    ) -> bool:
        ranges = _ranges(x) if x.ndim == weight.ndim == 2 and x.dtype.kind == "f" else 0
        factors = _factors(weight, dtype) if ranges >= _LEAST_RANGES else None
        if not factors or passes()[0] > 1.3 * cycles * ranges or not _is_safe(x, factors[0]):
            return transform(x, weight, out, threads, fill)
        (column, row), (sum_down, sum_across) = factors, passes()[1]
        band = np.empty((between[0], x.shape[1]), dtype)
        for top in range(0, len(out), len(band)):
            rows = band[: len(out) - top]
            sum_down(x, column[:, None], rows, threads, before=down.before - top, axis=1)
            sum_across(rows, row[None], out[top : top + len(rows)], threads)
        return True

    return run
