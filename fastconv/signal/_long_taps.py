"""Long filters by FFT, for the outputs where that is as accurate as the direct sum that SciPy makes.

A transform's error follows the largest input, and a direct sum's follows sum(|taps * inputs|) of each output.
A second, coarse transform finds those sums. Where one is too small, as near a silence, the outputs are summed
directly.
"""

from __future__ import annotations

import functools
from itertools import product

import numpy as np

from fastconv._core import machine
from fastconv._core.arrays import Shape
from fastconv._core.dtypes import FLOAT32, FLOAT64
from fastconv._core.machine import Machine
from fastconv._core.size_classes import fft_class
from fastconv._core.window import POINT, Window, even_part
from fastconv._dropin import routes
from fastconv._dropin.correlation import Axis, Correlation, Run
from fastconv.signal._phases import Rate, direct_cycles, sum_directly

_PIECE = 2**18  # outputs, unless the filter is longer still
_BLOCK = 2048  # outputs that are judged together: enough to repay a call that sums them directly
_CYCLES_AN_OUTPUT, _CYCLES_A_PIECE = 22, 300_000
# The least sum(|taps * inputs|), as a share of sum(|taps|) * max(|inputs|). A float64 transform errs by 1e-15
# of the latter, where a direct sum may by 1e-13 of the former. For float32, the coarse one is the limit.
_LEAST_SHARE = {FLOAT64: 1e-2, FLOAT32: 1e-4}
_MOST_FAINT = 0.7  # of the blocks, for the transform to be worth making
_COARSE_RANGE = 1e-25, 1e25


@functools.lru_cache(maxsize=64)
def _transform(length: int, shape: Shape, dtype: np.dtype, on: Machine) -> Run:
    lines, size = shape
    axes = Axis(POINT, lines, lines), Axis(Window(length), size, size - length + 1)
    return routes.plan(Correlation(on, axes, dtype, dtype, dtype, method="transform")).run


def _whole_windows(length: int, size: int, count: int, start: int) -> range:
    return range(max(length - 1 - start, 0), min(size - start, count))


def repays_a_transform(length: int, size: int, count: int, start: int, dtype: np.dtype) -> bool:
    outputs = len(_whole_windows(length, size, count, start))
    return direct_cycles(length, outputs, dtype) > _CYCLES_AN_OUTPUT * (outputs + length) + _CYCLES_A_PIECE


def _transform_piece(x: np.ndarray, taps: np.ndarray, out: np.ndarray, threads: int) -> np.ndarray:
    """Fill `out` from whole windows of the lines `x`. Return the blocks that must be summed directly."""
    sizes, weights = (
        np.abs(x, dtype=x.dtype.char if x.dtype.kind == "f" else FLOAT32),
        np.abs(taps, dtype=FLOAT64),
    )
    peaks, starts = sizes.max(axis=1, keepdims=True).astype(FLOAT64), np.arange(0, out.shape[1], _BLOCK)
    usable = (_COARSE_RANGE[0] < peaks) & (peaks < _COARSE_RANGE[1])
    if not (usable.any() and 0 < (total := weights.sum()) < np.inf):
        return np.ones((len(out), len(starts)), bool)
    sizes[~usable[:, 0]] = 0
    shape, sums = fft_class(x.shape, (1, len(taps)), _CYCLES_A_PIECE), np.empty(out.shape, FLOAT32)
    _transform(len(taps), shape, FLOAT32, machine.active)(
        sizes, weights[None, ::-1] / total, sums, threads, None
    )
    faint = ~usable | (np.minimum.reduceat(sums, starts, axis=1) < _LEAST_SHARE[out.dtype] * peaks)
    if faint.mean() > _MOST_FAINT:
        return np.ones_like(faint)
    _transform(len(taps), shape, FLOAT64, machine.active)(x, taps[None, ::-1], out, threads, None)
    return faint


def filter_lines(
    x: np.ndarray, taps: np.ndarray, out: np.ndarray, start: int, boundary: str, threads: int
) -> None:
    """out[i, m] is the sum of taps[k] * x[i, m + start - k]."""

    def sum_part(lines: slice, first: int, last: int) -> None:
        if first < last:
            target, rate = out[lines, first:last, None], Rate(start=start + first)
            sum_directly(x[lines, :, None], taps, target, rate, boundary, threads)

    inside = _whole_windows(len(taps), x.shape[1], out.shape[1], start)
    sum_part(slice(None), 0, inside.start)
    sum_part(slice(None), inside.stop, out.shape[1])
    step = even_part(len(inside), max(_PIECE, 8 * len(taps)))
    together = even_part(len(x), max(_PIECE // step, 1))
    for line, first in product(range(0, len(x), together), inside[::step]):
        lines, last = slice(line, line + together), min(first + step, inside.stop)
        inputs = x[lines, first + start - len(taps) + 1 : last + start]
        faint = _transform_piece(inputs, taps, out[lines, first:last], threads)
        if faint.any():
            edges = np.argwhere(np.diff(faint, prepend=False, append=False)).tolist()
            for (i, begin), (_, end) in zip(edges[::2], edges[1::2], strict=True):
                sum_part(
                    slice(line + i, line + i + 1), first + begin * _BLOCK, min(first + end * _BLOCK, last)
                )
