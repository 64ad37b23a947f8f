"""Max and mean pooling, with torch's arguments."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core import machine
from fastconv._core.arrays import Shape, as_array, check_out, check_result_size
from fastconv._core.checks import Padding, Sizes, are_plain, is_channels_last
from fastconv._core.dtypes import FLOAT32, check_real, float_type
from fastconv._core.machine import Machine
from fastconv._core.window import Window
from fastconv.pooling._options import PLANS_KEPT, Pooling, checked_divisor, options
from fastconv.pooling._reduce import Operation, Reducer
from fastconv.pooling._select import Selection, plan_selection
from fastconv.pooling._unpool import plan_search
from fastconv.runtime import thread_count

INT64 = np.dtype(np.int64)
WHOLE = Window(0)  # which the reducing kernel stretches over its axis


def _readable(x: ArrayLike) -> np.ndarray:
    x = as_array(x, "x")
    return x.astype(FLOAT32) if x.dtype.char == "e" else x


Mean = tuple[bool, int | None]  # count_include_pad and divisor_override


@lru_cache(PLANS_KEPT)
def _reducer(rank: int, dtype: np.dtype, pooling: Pooling, mean: Mean | None, on: Machine) -> Reducer:
    check_real(dtype, "x")
    if mean is None:
        operation = Operation("max", dtype.newbyteorder("="))
    else:
        operation = Operation("sum", float_type(dtype), divisor=mean[1], counts_padding=mean[0])
    return Reducer(pooling.all_windows(rank), dtype, operation, on)


@lru_cache(PLANS_KEPT)
def plan_pooling(
    shape: Shape, dtype: np.dtype, pooling: Pooling, mean: Mean | None, on: Machine
) -> tuple[Reducer, Shape]:
    pooling = pooling.fitted(shape)
    pooled = pooling.result_shape(shape)
    reducer = _reducer(len(shape), dtype, pooling, mean, on)
    check_result_size(pooled, reducer.dtype)
    return reducer, pooled


@lru_cache(PLANS_KEPT)
def _whole_maps(axes: int, layout: str) -> Pooling:
    return Pooling((WHOLE,) * axes, False, is_channels_last(layout), False)


@lru_cache(PLANS_KEPT, typed=True)
def _plan_whole_maps(
    shape: Shape, dtype: np.dtype, mean: Mean | None, on: Machine, *arguments: Any
) -> tuple[Reducer, Shape] | None:
    """A window as large as its map changes with each call's shape, so all such windows share a reducer."""
    axes, kernel_size, stride, padding, dilation, _, layout = arguments
    exact = float not in map(type, arguments)
    usual = exact and stride in (None, kernel_size) and type(padding) is type(dilation) is int
    if not (usual and (padding, dilation) == (0, 1) and dtype.kind == "f" and 0 < math.prod(shape) < 2**31):
        return None
    pooling = _whole_maps(axes, layout)
    stop = len(shape) - pooling.channels_last
    sizes = shape[stop - axes : stop]
    if not axes < len(shape) <= axes + 2 or sizes != (
        kernel_size if type(kernel_size) is tuple else (kernel_size,) * axes
    ):
        return None
    pooled = shape[: stop - axes] + (1,) * axes + shape[stop:]
    return _reducer(len(shape), dtype, pooling, mean, on), pooled


def _pool(
    x: ArrayLike, arguments: tuple[Any, ...], mean: Mean | None, out: np.ndarray | None, workers: int | None
) -> np.ndarray:
    """`arguments` are those of `options`."""
    x = x if type(x) is np.ndarray and x.itemsize > 2 else _readable(x)
    shape, side = x.shape, arguments[1]
    side = side[-1] if type(side) is tuple and side else side
    may_be_whole = type(side) is int and side in shape[-2:] and are_plain(arguments)
    whole = may_be_whole and _plan_whole_maps(shape, x.dtype, mean, machine.active, *arguments)
    reducer, shape = whole or plan_pooling(shape, x.dtype, options(*arguments), mean, machine.active)
    if out is not None:
        check_out(out, shape, reducer.dtype, x)
    return reducer.run(x, shape, out, workers)


def _max_pool_with_indices(
    x: ArrayLike, pooling: Pooling, out: np.ndarray | None, workers: int | None
) -> tuple[np.ndarray, np.ndarray]:
    x = _readable(x)
    check_real(x.dtype, "x")
    dtype = x.dtype.newbyteorder("=")
    # The kernel compares in a type that holds every value exactly.
    working = dtype if dtype.kind == "f" else FLOAT32 if dtype.itemsize <= 2 else INT64
    plan = plan_selection(Selection.largest, x.shape, x.strides, working, pooling, machine.active)
    if out is not None:
        check_out(out, plan.shape, dtype, x)
    top_bit = np.uint64(2**63) if dtype == np.uint64 else None  # flipping it orders them as signed
    values, indices = plan.empty(plan.shape, plan.dtype), plan.empty(plan.shape, INT64)
    x = plan.dense(x if top_bit is None else x ^ top_bit)
    if search := plan_search(x.shape, pooling, plan, thread_count(workers)):
        search.run(x, values, values, indices)
    else:
        plan.run(x, None, values, indices, workers)
    values = values.astype(dtype, copy=False)
    if top_bit is not None:
        values ^= top_bit
    if out is None:
        return values, indices
    out[...] = values
    return out, indices


def max_pool2d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: str = "NCHW",
    out: np.ndarray | None = None,
    workers: int | None = None,
) -> Any:
    """Return the largest value in each window, in the type of `x`. A NaN in a window gives NaN.

    Args:
        x: `(N, C, H, W)`, `(C, H, W)` or `(H, W)`, of any real type and any strides.
        kernel_size: The window: one integer, or one for each axis.
        stride: The step between windows; by default, the window.
        padding: An integer, one for each axis, `(before, after)` for each axis, `"valid"` or `"same"`. It is
            less than the dilated window, and never wins.
        dilation: The step between the elements of a window.
        ceil_mode: Keep a last window that sticks out, if it starts in the data.
        return_indices: Also return where each maximum lies, as a flat index into its `H x W` map. The first
            of equal values wins.
        layout: `"NCHW"`, or `"NHWC"` for channels last. The result follows.
        out: An array to fill, of the result's shape and type.
        workers: Threads for this call; None is the library's setting, and -1 every usable core.
    """
    arguments = 2, kernel_size, stride, padding, dilation, ceil_mode, layout
    return (
        _max_pool_with_indices(x, options(*arguments), out, workers)
        if return_indices
        else _pool(x, arguments, None, out, workers)
    )


def max_pool1d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: str = "NCL",
    out: np.ndarray | None = None,
    workers: int | None = None,
) -> Any:
    """As `max_pool2d`, on `(N, C, L)`, or with `layout="NLC"` on `(N, L, C)`."""
    arguments = 1, kernel_size, stride, padding, dilation, ceil_mode, layout
    return (
        _max_pool_with_indices(x, options(*arguments), out, workers)
        if return_indices
        else _pool(x, arguments, None, out, workers)
    )


def max_pool3d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    layout: str = "NCDHW",
    out: np.ndarray | None = None,
    workers: int | None = None,
) -> Any:
    """As `max_pool2d`, on `(N, C, D, H, W)`, or with `layout="NDHWC"` on `(N, D, H, W, C)`."""
    arguments = 3, kernel_size, stride, padding, dilation, ceil_mode, layout
    return (
        _max_pool_with_indices(x, options(*arguments), out, workers)
        if return_indices
        else _pool(x, arguments, None, out, workers)
    )


def avg_pool2d(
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
    out: np.ndarray | None = None,
    workers: int | None = None,
) -> np.ndarray:
    """Return the mean of each window, in the float type of `x`, or float64 for integers.

    Args:
        x: `(N, C, H, W)`, `(C, H, W)` or `(H, W)`, of any real type and any strides.
        kernel_size: The window: one integer, or one for each axis.
        stride: The step between windows; by default, the window.
        padding: As for `max_pool2d`. It holds zeros.
        ceil_mode: Keep a last window that sticks out, if it starts in the data.
        count_include_pad: Whether the padding counts towards the divisor.
        divisor_override: Divide every sum by this instead; 1 gives sums.
        dilation: The step between the elements of a window.
        layout: `"NCHW"`, or `"NHWC"` for channels last. The result follows.
        out: An array to fill, of the result's shape and type.
        workers: Threads for this call; None is the library's setting, and -1 every usable core.
    """
    arguments = 2, kernel_size, stride, padding, dilation, ceil_mode, layout
    return _pool(x, arguments, (bool(count_include_pad), checked_divisor(divisor_override)), out, workers)


def avg_pool1d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Sizes = 1,
    layout: str = "NCL",
    out: np.ndarray | None = None,
    workers: int | None = None,
) -> np.ndarray:
    """As `avg_pool2d`, on `(N, C, L)`, or with `layout="NLC"` on `(N, L, C)`."""
    arguments = 1, kernel_size, stride, padding, dilation, ceil_mode, layout
    return _pool(x, arguments, (bool(count_include_pad), checked_divisor(divisor_override)), out, workers)


def avg_pool3d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Sizes = 1,
    layout: str = "NCDHW",
    out: np.ndarray | None = None,
    workers: int | None = None,
) -> np.ndarray:
    """As `avg_pool2d`, on `(N, C, D, H, W)`, or with `layout="NDHWC"` on `(N, D, H, W, C)`."""
    arguments = 3, kernel_size, stride, padding, dilation, ceil_mode, layout
    return _pool(x, arguments, (bool(count_include_pad), checked_divisor(divisor_override)), out, workers)
