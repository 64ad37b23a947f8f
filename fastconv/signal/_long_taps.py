"""Long filters by FFT, for the outputs where that is as accurate as the direct sum that SciPy makes.

A transform's error follows the largest input, and a direct sum's follows sum(|taps * inputs|) of each output.
A second, coarse transform finds those sums. Where one is too small, as near a silence, the outputs are summed
directly.
"""

from __future__ import annotations

import functools

import numpy as np

from fastconv._core import machine
from fastconv._core.dtypes import FLOAT32, FLOAT64
from fastconv._core.machine import Machine
from fastconv._core.size_classes import fft_class
from fastconv._core.window import Window, even_part
from fastconv._dropin import routes
from fastconv._dropin.correlation import Axis, Correlation, Run
from fastconv.signal._phases import Rate, direct_cycles, sum_directly

_PIECE = 2**17  # outputs, unless the filter is longer still
_BLOCK = 256  # outputs that are judged together
_CYCLES_AN_OUTPUT, _CYCLES_A_PIECE = 22, 300_000
# The least sum(|taps * inputs|), as a share of sum(|taps|) * max(|inputs|). A float64 transform errs by 1e-15
# of the latter, where a direct sum may by 1e-13 of the former. For float32, the coarse one is the limit.
_LEAST_SHARE = {FLOAT64: 1e-2, FLOAT32: 1e-4}
_COARSE_RANGE = 1e-25, 1e25


@functools.lru_cache(maxsize=64)
def _transform(length: int, size: int, dtype: np.dtype, on: Machine) -> Run:
    axis = Axis(Window(length), size, size - length + 1)
    return routes.plan(Correlation(on, (axis,), dtype, dtype, dtype, method="transform")).run


def _whole_windows(length: int, size: int, count: int, start: int) -> range:
    return range(max(length - 1 - start, 0), min(size - start, count))


def repays_a_transform(length: int, size: int, count: int, start: int, dtype: np.dtype) -> bool:
    outputs = len(_whole_windows(length, size, count, start))
    return direct_cycles(length, outputs, dtype) > _CYCLES_AN_OUTPUT * (outputs + length) + _CYCLES_A_PIECE


def _transform_piece(x: np.ndarray, taps: np.ndarray, out: np.ndarray, threads: int) -> list[list[int]]:
    """Fill `out` from whole windows of `x`, and return the ranges that must be summed directly after all."""
    sizes = np.abs(x, dtype=x.dtype.char if x.dtype.kind == "f" else FLOAT32)
    peak, weights = float(sizes.max()), np.abs(taps[::-1], dtype=FLOAT64)
    if not (_COARSE_RANGE[0] < peak < _COARSE_RANGE[1] and 0 < (total := weights.sum()) < np.inf):
        return [[0, len(out)]]
    [size] = fft_class(x.shape, taps.shape, _CYCLES_A_PIECE)
    sums = np.empty(len(out), FLOAT32)
    _transform(len(taps), size, FLOAT32, machine.active)(sizes, weights / total, sums, threads, None)
    faint = np.minimum.reduceat(sums, np.arange(0, len(out), _BLOCK)) < _LEAST_SHARE[out.dtype] * peak
    edges = np.flatnonzero(np.diff(faint, prepend=False, append=False)) * _BLOCK
    if faint.mean() > 0.7:
        return [[0, len(out)]]
    _transform(len(taps), size, FLOAT64, machine.active)(x, taps[::-1], out, threads, None)
    return edges.clip(0, len(out)).reshape(-1, 2).tolist()


def filter_line(
    x: np.ndarray, taps: np.ndarray, out: np.ndarray, start: int, boundary: str, threads: int
) -> None:
    """out[m] is the sum of taps[k] * x[m + start - k]."""
    inside = _whole_windows(len(taps), len(x), len(out), start)
    direct = [(0, inside.start), (inside.stop, len(out))]
    step = even_part(len(inside), max(_PIECE, 8 * len(taps)))
    for first in inside[::step]:
        last = min(first + step, inside.stop)
        inputs = x[first + start - len(taps) + 1 : last + start]
        direct += [
            (first + a, first + b) for a, b in _transform_piece(inputs, taps, out[first:last], threads)
        ]
    for first, last in direct:
        if first < last:
            sums = np.empty((1, last - first, 1), out.dtype)
            sum_directly(x[None, :, None], taps, sums, Rate(start=start + first), boundary, threads)
            out[first:last] = sums.ravel()
