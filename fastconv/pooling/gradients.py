"""Gradients of max and mean pooling with respect to their input."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core import machine
from fastconv._core.arrays import Shape, as_array
from fastconv._core.checks import Padding, Sizes
from fastconv._core.dtypes import FLOAT64, check_real, float_type
from fastconv._core.machine import Machine
from fastconv._core.window import Window
from fastconv.pooling._options import PLANS_KEPT, Pooling, checked_divisor, options
from fastconv.pooling._reduce import Operation, Reducer
from fastconv.pooling._select import Selection, plan_selection
from fastconv.pooling._unpool import plan_unpooling
from fastconv.runtime import thread_count

_LANES = 16  # the most that a kernel loads at once


@lru_cache(PLANS_KEPT)
def _gradient_type(dy: np.dtype, x: np.dtype) -> np.dtype:
    check_real(dy, "dy")
    check_real(x, "x")
    return float_type(dy, x)


def _check_shape(dy: np.ndarray, x: np.ndarray, pooled: Shape) -> None:
    if dy.shape != pooled:
        raise ValueError(f"dy has shape {dy.shape}, but x of shape {x.shape} pools to shape {pooled}")


def max_pool2d_backward(
    dy: ArrayLike,
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    layout: str = "NCHW",
    workers: int | None = None,
) -> np.ndarray:
    """Return the gradient at `x`, given the gradient `dy` at `max_pool2d(x, ...)` with the same arguments.

    Each element of `dy` goes to the place that `return_indices` names.
    """
    dy, x = as_array(dy, "dy"), as_array(x, "x")
    dtype = _gradient_type(dy.dtype, x.dtype)
    pooling = options(2, kernel_size, stride, padding, dilation, ceil_mode, layout)
    working = dtype
    if x.dtype.kind != "f" and x.itemsize > 2:
        # Rounding could tie two integers that differ. Their ranks are exact.
        working = FLOAT64
        if x.itemsize == 8 and x.size and max(int(x.max()), -int(x.min())) > 2**53:
            x = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    plan = plan_selection(Selection.largest_gradient, x.shape, x.strides, working, pooling, machine.active)
    _check_shape(dy, x, plan.shape)
    dx = plan.empty(x.shape, plan.dtype)
    if found := plan_unpooling(True, x.shape, pooling, plan):
        found[0](plan.dense(x), plan.dense(dy), dx, None, thread_count(workers))
    else:
        plan.run(plan.dense(x), plan.dense(dy), dx, None, workers)
    return dx.astype(dtype, copy=False)


def avg_pool2d_backward(
    dy: ArrayLike,
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Sizes = 1,
    layout: str = "NCHW",
    workers: int | None = None,
) -> np.ndarray:
    """Return the gradient at `x`, given the gradient `dy` at `avg_pool2d(x, ...)` with the same arguments.

    Only the shape, type and memory order of `x` matter.
    """
    dy, x = as_array(dy, "dy"), as_array(x, "x")
    dtype, divisor = _gradient_type(dy.dtype, x.dtype), checked_divisor(divisor_override)
    pooling = options(2, kernel_size, stride, padding, dilation, ceil_mode, layout).fitted(x.shape)
    plan = plan_selection(
        Selection.mean_gradient, x.shape, x.strides, dtype, pooling, machine.active, divisor
    )
    _check_shape(dy, x, plan.shape)
    dx = plan.empty(x.shape, plan.dtype)
    if found := plan_unpooling(False, x.shape, pooling, plan):
        unpool, repeats = found
        counts = _divisors(x.shape, pooling, bool(count_include_pad), divisor, repeats, plan.dtype)
        unpool(None, plan.dense(dy), dx, counts, thread_count(workers))
        return dx.astype(dtype, copy=False)
    if plan.abutting or dx.size == 0:
        plan.run(None, plan.dense(dy), dx, None, workers)
        return dx.astype(dtype, copy=False)
    # With each window's share at the window's start, an element's gradient is a sum over a window too.
    spaced_shape, starts, divisors, windows = _spacing(x.shape, pooling, bool(count_include_pad), divisor)
    shares = plan.empty(spaced_shape, plan.dtype)
    if spaced_shape != dy.shape:
        shares.fill(0)
    np.divide(dy, divisors, out=shares[starts], dtype=plan.dtype)
    summation = _summation(windows, plan.dtype, machine.active)
    return summation.run(shares, dx.shape, dx, workers).astype(dtype, copy=False)


@lru_cache(PLANS_KEPT)
def _divisors(
    shape: Shape, pooling: Pooling, count_padding: bool, divisor: int | None, repeats: int, dtype: np.dtype
) -> np.ndarray:
    """One for each row of means, and then for each column. A mean is divided by the product of its two."""
    pooled, parts = pooling.result_shape(shape), []
    for axis, window, fixed in zip(pooling.spatial(len(shape)), pooling.windows, (divisor, 1), strict=True):
        counts = fixed if divisor else _counts(window, shape[axis], pooled[axis], count_padding)
        parts.append(np.full(pooled[axis], counts, dtype))
    return np.concatenate([parts[0], parts[1].repeat(repeats), np.ones(_LANES, dtype)])


def _drawn_together(window: Window, size: int, outputs: int) -> Window:
    """Windows over the same data with a stride no longer than it, whose starts need little room."""
    if window.stride <= size or window.dilation > 1:
        return window
    before = (outputs - 1) * size - max((outputs - 1) * window.stride - window.before, 0)
    return Window(min(window.kernel - window.before, size) + before, size, before=before)


def _counts(window: Window, size: int, outputs: int, count_padding: bool) -> Any:
    """The positions that count towards each mean along an axis: one number, if they all have as many."""
    first, last = (-window.before, size + window.after) if count_padding else (0, size)
    if first <= -window.before and window.reach(outputs) - window.before <= last:
        return float(window.kernel)
    start = np.arange(outputs) * window.stride - window.before
    taps_before = [np.clip(-((start - edge) // window.dilation), 0, window.kernel) for edge in (first, last)]
    return taps_before[1] - taps_before[0]


@lru_cache(16)  # few, because the divisors can be as large as a map
def _spacing(
    shape: Shape, pooling: Pooling, count_padding: bool, divisor: int | None
) -> tuple[Shape, tuple[slice, ...], Any, tuple[Window, ...]]:
    """The shape that has room for the windows' starts, the index that picks those, their divisors, and the
    windows that then sum them."""
    spaced, starts, sums = [], [], []
    divisors: Any = divisor or 1.0
    axes = zip(pooling.all_windows(len(shape)), shape, pooling.result_shape(shape), strict=True)
    for axis, (window, size, outputs) in enumerate(axes):
        if divisor is None:
            counts = _counts(window, size, outputs, count_padding)
            divisors = divisors * (
                counts if type(counts) is float else counts.reshape(-1, *[1] * (len(shape) - axis - 1))
            )
        window = _drawn_together(window, size, outputs)
        kernel, stride, dilation, before, _ = window
        end = (outputs - 1) * stride + 1
        spaced.append(max(end, size + before - window.span + 1, dilation))  # so that every sum has a term
        starts.append(slice(0, end, stride))
        sums.append(Window(kernel, 1, dilation, window.span - 1 - before))
    return tuple(spaced), tuple(starts), divisors, tuple(sums)


@lru_cache(PLANS_KEPT)
def _summation(windows: tuple[Window, ...], dtype: np.dtype, on: Machine) -> Reducer:
    return Reducer(windows, dtype, Operation("sum", dtype), on)
