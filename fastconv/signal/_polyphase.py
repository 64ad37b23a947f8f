"""The one FIR filter behind the public functions: any axis, type, rate and margins."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fastconv._core.arrays import empty_result
from fastconv._core.window import ceil_div
from fastconv._dropin.correlation import LARGE_RESULT
from fastconv.signal._long_taps import filter_lines, repays_a_transform
from fastconv.signal._phases import Rate, sum_directly, sum_one_line

_PARTS = {np.dtype(whole): np.dtype(whole.lower()) for whole in "fdFD"}
_SHORTEST_TRANSFORMED = 96  # taps
_TINY_CYCLES = 20_000


def is_whole(value: Any, least: int) -> bool:
    """Whether an argument is an integer that the kernels can take."""
    return isinstance(value, (int, np.integer)) and least <= int(value) < 2**31


def _is_numeric(array: np.ndarray) -> bool:
    return array.size > 0 and (array.dtype.kind in "biu" or array.dtype.char in "fdFD")


def suits_signal(x: np.ndarray, axis: Any) -> bool:
    """What does not, whether it is rare or wrong, is SciPy's to compute or to refuse."""
    return _is_numeric(x) and is_whole(axis, -x.ndim) and axis < x.ndim


def suits_taps(taps: np.ndarray) -> bool:
    return taps.ndim == 1 and _is_numeric(taps) and np.count_nonzero(np.isfinite(taps)) == len(taps)


def along(axis: int, start: int | None, stop: int | None, step: int | None = None) -> tuple[slice, ...]:
    return (slice(None),) * axis + (slice(start, stop, step),)


def _filter_real(
    x: np.ndarray, taps: np.ndarray, out: np.ndarray, axis: int, rate: Rate, boundary: str, threads: int
) -> None:
    outer, size, count = math.prod(x.shape[:axis]), x.shape[axis], out.shape[axis]
    x, out = x.reshape(outer, size, -1), out.reshape(outer, count, -1)
    if (
        len(taps) >= _SHORTEST_TRANSFORMED
        and rate.up == rate.down == 1
        and repays_a_transform(len(taps), size, count, rate.start, out.dtype)
    ):
        if outer < x.shape[2]:
            x, out = x.T, out.T
        for i in range(x.shape[2]):
            filter_lines(x[..., i], taps, out[..., i], rate.start, boundary, threads)
    else:
        sum_directly(x, taps, out, rate, boundary, threads)


def _as_pairs(array: np.ndarray) -> np.ndarray:
    return array[..., None].view(array.real.dtype)


def polyphase(
    x: np.ndarray,
    taps: np.ndarray,
    dtype: np.dtype,
    axis: int,
    count: int,
    rate: Rate,
    threads: int,
    boundary: str = "constant",
) -> np.ndarray:
    """`count` outputs along `axis`, which is not negative. `dtype` is complex if either operand is."""
    if x.ndim == 1 and dtype.kind == "f" and 0 < count * (4 + len(taps) + rate.down) < _TINY_CYCLES:
        return sum_one_line(x, taps, np.empty(count, dtype), rate, boundary)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    out = np.empty(shape, dtype) if math.prod(shape) < LARGE_RESULT else empty_result(shape, dtype)
    if count == 0:
        return out
    if dtype.kind != "c":
        _filter_real(x, taps, out, axis, rate, boundary, threads)
        return out
    if x.dtype.kind != "c":
        out.real, out.imag = (
            polyphase(x, part, _PARTS[dtype], axis, count, rate, threads, boundary)
            for part in (taps.real, taps.imag)
        )
        return out
    _filter_real(_as_pairs(x), taps.real, _as_pairs(out), axis, rate, boundary, threads)
    if taps.dtype.kind == "c" and taps.imag.any():
        turned = polyphase(x, taps.imag, dtype, axis, count, rate, threads, boundary)
        with np.errstate(all="ignore"):
            out.real -= turned.imag
            out.imag += turned.real
    return out


def add_margins(
    out: np.ndarray,
    margins: tuple[np.ndarray, np.ndarray],
    size: int,
    taps: np.ndarray,
    axis: int,
    rate: Rate,
    threads: int,
) -> None:
    """Add what the samples before and after a signal of `size` contribute to its zero-padded result."""
    up, down, start = rate
    for margin, position in zip(margins, (-margins[0].shape[axis], size), strict=True):
        first = max(ceil_div(position * up - start, down), 0)
        last = ceil_div((position + margin.shape[axis] - 1) * up + len(taps) - start, down)
        if first < (last := min(last, out.shape[axis])):
            own = Rate(up, down, start + first * down - position * up)
            with np.errstate(all="ignore"):
                out[along(axis, first, last)] += polyphase(
                    margin, taps, out.dtype, axis, last - first, own, threads
                )
