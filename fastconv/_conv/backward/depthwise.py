"""All three gradients of a convolution with one filter for each channel, in one pass over the arrays."""

from __future__ import annotations

import functools

import numpy as np

from fastconv._conv.backward.filters import split_sums, sum_slices
from fastconv._core.arrays import dense
from fastconv._core.channel_gradient import Operation, plan_by_channels
from fastconv._core.machine import Machine
from fastconv._core.window import Window

_plan = functools.lru_cache(maxsize=256)(plan_by_channels)


def depthwise_gradients(
    dy: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    dx: np.ndarray | None,
    windows: tuple[Window, ...],
    channels_last: bool,
    machine: Machine,
    threads: int,
) -> tuple[np.ndarray, np.ndarray] | None:
    """Fill dx and return dweight and dbias, or return None. The arrays are (N, C, H, W) and not empty.

    `channels_last` says how dx lies in memory.
    """
    dtype = dy.dtype
    plan = _plan(Operation.filter, x.shape, windows, channels_last, dtype.itemsize, machine)
    # The kernel multiplies by its margins of zeros, which would spread a value that is not finite.
    if plan is None or not np.isfinite(weight).all():
        return None
    order, back = ((0, 2, 3, 1), (0, 3, 1, 2)) if channels_last else ((0, 1, 2, 3),) * 2
    x, dy = (dense(array.transpose(order), dtype).transpose(back) for array in (x, dy))
    weight, threads = dense(weight, dtype), min(threads, plan.useful_threads)

    def run(sums: np.ndarray, first: int) -> None:
        plan.kernel.run(x, dy, dx, weight, sums, first, len(sums), threads)

    sums = sum_slices(run, plan.slices, weight.size + len(weight), dtype)
    return split_sums(sums, len(weight), windows) if np.isfinite(sums).all() else None
