"""A resampling filter by direct sums, on (outer, time, inner) arrays.

Output m is the sum of taps[k] * upsampled[m * down + start - k]. Outputs that are a period apart use the same
taps on inputs a fixed stride apart: they are a phase, and one strided correlation for the row kernels. Where
the phases are many, or short, the polyphase kernel makes them all in one pass.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastconv._conv.rows import Problem, plan_direct
from fastconv._core import machine
from fastconv._core.arrays import Shape
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.size_classes import broad_class
from fastconv._core.window import BOUNDARIES, POINT, Window, ceil_div

_CALL_CYCLES = 25_000  # of a row kernel, from Python
_LONGEST_PHASE = 4096
_WIDE = 12  # from so many interleaved signals on, the lanes run across them


class Rate(NamedTuple):
    up: int = 1
    down: int = 1
    start: int = 0


@functools.lru_cache(maxsize=256)
def _row_kernel(
    lengths: Shape, stride: int, across: bool, dtype: np.dtype, boundary: str, on: Machine
) -> Callable[..., bool]:
    def placed(first: Any, time: Any, last: Any) -> tuple[Any, ...]:
        return (first, time, last) if across else (first, last, time)

    outer, count, inner, taps = lengths
    window = Window(taps, stride)
    sizes = placed(outer, window.reach(count), inner), placed(outer, count, inner)
    return (
        plan_direct(Problem(on, dtype, placed(POINT, window, POINT), *sizes, boundary=boundary))
        .build()
        .correlate
    )


def _sum_by_phase(
    x: np.ndarray, taps: np.ndarray, out: np.ndarray, rate: Rate, boundary: str, threads: int
) -> None:
    (up, down, start), (outer, count, inner) = rate, out.shape
    period, across = up // math.gcd(up, down), inner >= _WIDE
    lengths = broad_class((outer, ceil_div(count, period), inner, ceil_div(len(taps), up)), (1, 1, 1, 1))
    correlate = _row_kernel(lengths, period * down // up, across, out.dtype, boundary, machine.active)
    for phase in range(min(period, count)):
        last, tap = divmod(phase * down + start, up)  # the last input that it reads, and the tap for that
        weight, target = taps[tap::up][::-1], out[:, phase::period]
        before = len(weight) - 1 - last
        if not len(weight):
            target[...] = 0
        elif across:
            correlate(x, weight[None, :, None], target, threads, before=before, axis=1)
        else:
            correlate(x.swapaxes(1, 2), weight[None, None], target.swapaxes(1, 2), threads, before=before)


def direct_cycles(length: int, outputs: int, dtype: np.dtype) -> float:
    """Of a filter that keeps the rate."""
    return outputs * length * 0.55 * dtype.itemsize / machine.active.vector_bytes


def _suits_the_row_kernels(length: float, rate: Rate, out: np.ndarray, cycles: float, lanes: int) -> bool:
    """`length` is the taps of a phase, and `cycles` the polyphase kernel's time."""
    (up, down, _), (_, count, inner) = rate, out.shape
    if length > _LONGEST_PHASE:
        return True  # the other's table would be large
    if down >= up * max(length + 1, 16) and inner < _WIDE:
        return False  # the other skips the input between two windows
    if cycles < 2 * up * _CALL_CYCLES:
        return False
    # Each phase is a pass over the arrays, which gathers at its stride. A short one leaves lanes idle.
    few_passes = (up <= 8 and down <= 2) or (up == 1 and (down <= 4 or length < 2 * down))
    return inner >= _WIDE or (few_passes and count >= 2 * lanes * up)


def sum_directly(
    x: np.ndarray, taps: np.ndarray, out: np.ndarray, rate: Rate, boundary: str, threads: int
) -> None:
    """The arrays are real, and none is empty."""
    on = machine.active
    length, lanes = len(taps) / rate.up, on.vector_bytes // out.itemsize
    cycles = out.size * (4 + 1.2 * length / lanes + min(rate.down / rate.up, length + 32) / 2)
    if _suits_the_row_kernels(length, rate, out, cycles, lanes):
        return _sum_by_phase(x, taps, out, rate, boundary, threads)
    kernels.filter_polyphase(
        x.swapaxes(1, 2),
        taps,
        out.swapaxes(1, 2),
        rate,
        isa=on.isa,
        boundary=BOUNDARIES[boundary],
        threads=1 if cycles < _CALL_CYCLES else min(threads, on.threads_worth(cycles)),
    )


def sum_one_line(x: np.ndarray, taps: np.ndarray, out: np.ndarray, rate: Rate, boundary: str) -> np.ndarray:
    """For a signal so short that to choose a kernel would take longer than the sums."""
    kernels.filter_polyphase(
        x[None, None],
        taps,
        out[None, None],
        rate,
        isa=machine.active.isa,
        boundary=BOUNDARIES[boundary],
        threads=1,
    )
    return out
