"""Gradients of max and mean pooling with respect to their input."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._arrays import FLOAT64, as_array, check_real, float_type
from fastconv._extension import kernels
from fastconv.pooling._reduce import Operation, Plan, plan_reduction
from fastconv.pooling._select import LARGEST_GRADIENT, MEAN_GRADIENT, plan_selection
from fastconv.pooling._windows import (
    PLANS_KEPT,
    Geometry,
    Shape,
    Sizes,
    Window,
    checked_divisor,
    locate,
    options,
)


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
    padding: Sizes = 0,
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
    key = options(2, kernel_size, stride, padding, dilation, ceil_mode, layout)
    working = dtype
    if x.dtype.kind != "f" and x.itemsize > 2:
        # Rounding could tie two integers that differ. Their ranks are exact.
        working = FLOAT64
        if x.itemsize == 8 and x.size and max(int(x.max()), -int(x.min())) > 2**53:
            x = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    plan = plan_selection(LARGEST_GRADIENT, x.shape, x.strides, working, key)
    _check_shape(dy, x, plan.shape)
    dx = plan.empty(x.shape, plan.dtype)
    plan.run(plan.dense(x), plan.dense(dy), dx, None, workers)
    return dx.astype(dtype, copy=False)


def avg_pool2d_backward(
    dy: ArrayLike,
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    layout: str = "NCHW",
    workers: int | None = None,
) -> np.ndarray:
    """Return the gradient at `x`, given the gradient `dy` at `avg_pool2d(x, ...)` with the same arguments.

    Only the shape, type and memory order of `x` matter.
    """
    dy, x = as_array(dy, "dy"), as_array(x, "x")
    dtype, divisor = _gradient_type(dy.dtype, x.dtype), checked_divisor(divisor_override)
    key = options(2, kernel_size, stride, padding, 1, ceil_mode, layout)
    plan = plan_selection(MEAN_GRADIENT, x.shape, x.strides, dtype, key, divisor)
    _check_shape(dy, x, plan.shape)
    dx = plan.empty(x.shape, plan.dtype)
    if plan.abutting or dx.size == 0:
        plan.run(None, plan.dense(dy), dx, None, workers)
        return dx.astype(dtype, copy=False)
    # With each window's share at the window's start, an element's gradient is a sum over a window too.
    spaced_shape, starts, divisors = _spacing(x.shape, key, bool(count_include_pad), divisor)
    shares = plan.empty(spaced_shape, plan.dtype)
    if spaced_shape != dy.shape:
        shares.fill(0)
    np.divide(dy, divisors, out=shares[starts], dtype=plan.dtype)
    summation = _plan_sums(
        plan.geometry, shares.shape, shares.strides, plan.dtype, dx.strides, kernels.get_isa()
    )
    return summation.run(shares, dx, workers).astype(dtype, copy=False)


def _drawn_together(window: Window) -> Window:
    """Windows over the same data with a stride no longer than it, whose starts need little room."""
    if window.stride <= window.size:
        return window
    last_start = max((window.outputs - 1) * window.stride - window.before, 0)
    before = (window.outputs - 1) * window.size - last_start
    kernel = min(window.kernel - window.before, window.size) + before
    return window._replace(kernel=kernel, stride=window.size, before=before)


@lru_cache(16)  # few, because the divisors can be as large as a map
def _spacing(
    shape: Shape, key: tuple[Any, ...], count_padding: bool, divisor: int | None
) -> tuple[Shape, tuple[slice, ...], Any]:
    """The shape that has room for the windows' starts, the index that picks those, and their divisors."""
    geometry = locate(shape, key, count_padding)
    windows = [_drawn_together(window) for window in geometry.windows]
    ends = [(w.outputs - 1) * w.stride + 1 for w in windows]
    spaced = tuple(max(end, w.size + w.before - w.kernel + 1) for end, w in zip(ends, windows, strict=True))
    divisors: Any = divisor or geometry.divisor
    if divisors is None:
        divisors = 1.0
        for axis in geometry.spatial:
            w = geometry.windows[axis]
            start = np.arange(w.outputs) * w.stride - w.before
            counts = np.minimum(start + w.kernel, w.counted_last) - np.maximum(start, w.counted_first)
            divisors = divisors * counts.reshape(-1, *[1] * (len(shape) - axis - 1))
    return spaced, tuple(slice(0, end, w.stride) for end, w in zip(ends, windows, strict=True)), divisors


@lru_cache(PLANS_KEPT)
def _plan_sums(
    geometry: Geometry, shape: Shape, strides: Shape, dtype: np.dtype, out_strides: Shape, isa: int
) -> Plan:
    windows = [
        Window(size, w.size, w.kernel, before=w.kernel - 1 - w.before)
        for size, w in zip(shape, map(_drawn_together, geometry.windows), strict=True)
    ]
    return plan_reduction(windows, strides, dtype, Operation("sum", dtype), out_strides, isa)
