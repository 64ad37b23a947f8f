"""Gradients of max and mean pooling with respect to their input."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core import machine
from fastconv._core.arrays import Shape, as_array, image_chunks
from fastconv._core.checks import Padding, Sizes
from fastconv._core.dtypes import FLOAT64, check_real, float_type
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import Window
from fastconv.pooling._options import PLANS_KEPT, Pooling, checked_divisor, options
from fastconv.pooling._reduce import Operation, Reducer
from fastconv.pooling._select import Selection, Selector, plan_selection
from fastconv.pooling._unpool import maps_of, plan_indexed, plan_unpooling
from fastconv.pooling.forward import INT64, Mean, plan_pooling
from fastconv.runtime import thread_count

_MOST_TAPS = 50  # of maxima, for each input element; past that, the axes are quicker one at a time

Layout = tuple[Shape, Shape, np.dtype]  # an array's shape, strides and type


class _Plan(NamedTuple):
    selector: Selector  # it lays the arrays out, and its kernel takes any window
    kernel: kernels.UnpoolingKernel | None
    pooling: Pooling
    dtype: np.dtype  # of the result
    as_given: bool  # whether the kernel takes the arrays as they are, and gives the result's type


def _overlaps_much(pooling: Pooling) -> bool:
    taps = [window.kernel / window.stride for window in pooling.windows]
    return min(taps) > 1 and math.prod(taps) > _MOST_TAPS


def _check_pooled(name: str, given: Shape, shape: Shape, selector: Selector) -> None:
    if given != selector.shape:
        raise ValueError(f"{name} has shape {given}, but x of shape {shape} pools to shape {selector.shape}")


@lru_cache(PLANS_KEPT)
def _plan(dy: Layout, x: Layout, pooling: Pooling, mean: Mean | None, on: Machine, threads: int) -> _Plan:
    shape, strides, given = x
    check_real(dy[2], "dy")
    check_real(given, "x")
    dtype = working = float_type(dy[2], given)
    if mean is None and given.kind != "f" and given.itemsize > 2:
        working = FLOAT64  # rounding could tie two integers that differ
    selection, pooling = (
        Selection.mean_gradient if mean else Selection.largest_gradient,
        pooling.fitted(shape),
    )
    selector = plan_selection(selection, shape, strides, working, pooling, on, mean[1] if mean else None)
    _check_pooled("dy", dy[0], shape, selector)
    kernel = None
    # With stride 1 the means' gradient is a pool too, whose cost hardly grows with the window.
    sliding = selector.channels == 1 and all(w.stride == 1 and w.kernel > 3 for w in pooling.windows)
    if 0 not in shape and not (sliding if mean else _overlaps_much(pooling)):
        maps = maps_of(shape, pooling, selector)
        divisors = _divisors(pooling.windows, maps.sizes, maps.outputs, *mean) if mean else None
        kernel = plan_unpooling(maps._replace(divisors=divisors), on, threads)
    as_given = dtype == selector.dtype and selector.is_dense(*dy) and (bool(mean) or selector.is_dense(*x))
    return _Plan(selector, kernel, pooling, dtype, as_given)


def _chunks(array: np.ndarray) -> list[slice]:
    """For the methods that need more arrays like this one."""
    return image_chunks(len(array), array.nbytes) if array.ndim == 4 else [slice(None)]


def _plan_for(dy: np.ndarray, x: np.ndarray, pooling: Pooling, mean: Mean | None, threads: int) -> _Plan:
    return _plan(
        (dy.shape, dy.strides, dy.dtype),
        (x.shape, x.strides, x.dtype),
        pooling,
        mean,
        machine.active,
        threads,
    )


def _by_axes(dy: np.ndarray, x: np.ndarray, pooling: Pooling, selector: Selector, threads: int) -> np.ndarray:
    """The winner is in the first row that holds the maximum, so each axis can be a pool of its own."""
    down, across = pooling.each_axis()
    reducer, shape = plan_pooling(x.shape, x.dtype, across, None, machine.active)
    shares = _to_largest(dy, reducer.run(x, shape, selector.empty(shape, x.dtype), threads), down, threads)
    return _to_largest(shares, x, across, threads)


def _to_largest(dy: np.ndarray, x: np.ndarray, pooling: Pooling, threads: int) -> np.ndarray:
    selector, kernel, pooling, dtype, as_given = _plan_for(dy, x, pooling, None, threads)
    if kernel and as_given:
        dx = selector.empty(x.shape, dtype)
        kernel.run(x, dy, dx)
        return dx
    if x.dtype.kind != "f" and x.itemsize == 8 and x.size and max(int(x.max()), -int(x.min())) > 2**53:
        x = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # ranks are exact in float64
    x, dy = selector.dense(x), selector.dense(dy)
    if _overlaps_much(pooling) and x.size:
        if len(chunks := _chunks(x)) == 1:
            return _by_axes(dy, x, pooling, selector, threads).astype(dtype, copy=False)
        dx = selector.empty(x.shape, dtype)
        for chunk in chunks:
            dx[chunk] = _by_axes(dy[chunk], x[chunk], pooling, selector, threads)
        return dx
    dx = selector.empty(x.shape, selector.dtype)
    if kernel:
        kernel.run(x, dy, dx)
    else:
        selector.run(x, dy, dx, None, threads)
    return dx.astype(dtype, copy=False)


@lru_cache(PLANS_KEPT)
def _plan_indexed(
    dy: Layout, x: Layout, indices: Layout, pooling: Pooling, on: Machine, threads: int
) -> tuple[Selector, tuple[int, ...] | None, np.dtype, bool]:
    """As `_Plan`, with the kernel's arguments in place of a kernel."""
    shape, strides, given = x
    check_real(dy[2], "dy")
    check_real(given, "x")
    if indices[2].kind not in "iu":
        raise TypeError(f"indices must be integers, not {indices[2]}")
    dtype = float_type(dy[2], given)
    selector = plan_selection(Selection.largest_gradient, shape, strides, dtype, pooling, on)
    _check_pooled("dy", dy[0], shape, selector)
    _check_pooled("indices", indices[0], shape, selector)
    arguments = None if 0 in shape else plan_indexed(maps_of(shape, pooling, selector), on, threads)
    return selector, arguments, dtype, selector.is_dense(*dy) and selector.is_dense(*indices, INT64)


def _to_indices(
    dy: np.ndarray, x: np.ndarray, indices: np.ndarray, pooling: Pooling, threads: int
) -> np.ndarray:
    selector, arguments, dtype, as_given = _plan_indexed(
        (dy.shape, dy.strides, dy.dtype),
        (x.shape, x.strides, x.dtype),
        (indices.shape, indices.strides, indices.dtype),
        pooling,
        machine.active,
        threads,
    )
    dx = selector.empty(x.shape, selector.dtype)
    arrays = (dy, indices) if as_given else (selector.dense(dy), selector.dense(indices, INT64))
    if arguments and not kernels.unpool_indices(*arrays, dx, *arguments):
        rows, columns = (x.shape[axis] for axis in pooling.spatial(x.ndim))
        strays = (indices < 0) | (indices >= rows * columns)
        where = tuple(map(int, np.unravel_index(strays.argmax(), strays.shape)))
        raise ValueError(
            f"indices has {indices[where]} at {where}, but those of a {rows}x{columns} map "
            f"run from 0 to {rows * columns - 1}"
        )
    return dx.astype(dtype, copy=False)


def max_pool2d_backward(
    dy: ArrayLike,
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    indices: ArrayLike | None = None,
    layout: str = "NCHW",
    workers: int | None = None,
) -> np.ndarray:
    """Return the gradient at `x`, given the gradient `dy` at `max_pool2d(x, ...)` with the same arguments.

    Each element of `dy` goes to the place that `return_indices` names. Given those `indices`, it does not
    look for the maxima again, and only the shape, type and memory order of `x` matter.
    """
    pooling = options(2, kernel_size, stride, padding, dilation, ceil_mode, layout)
    dy, x, threads = as_array(dy, "dy"), as_array(x, "x"), thread_count(workers)
    if indices is None:
        return _to_largest(dy, x, pooling, threads)
    return _to_indices(dy, x, as_array(indices, "indices"), pooling, threads)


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
    mean = bool(count_include_pad), checked_divisor(divisor_override)
    threads = thread_count(workers)
    pooling = options(2, kernel_size, stride, padding, dilation, ceil_mode, layout)
    selector, kernel, pooling, dtype, as_given = _plan_for(dy, x, pooling, mean, threads)
    dx = selector.empty(x.shape, selector.dtype)
    if kernel:
        kernel.run(None, dy if as_given else selector.dense(dy), dx)
    elif selector.abutting or dx.size == 0:
        selector.run(None, selector.dense(dy), dx, None, threads)
    else:
        for chunk in _chunks(dx):
            _sum_shares(dy[chunk], dx[chunk], pooling, mean, selector, threads)
    return dx if as_given else dx.astype(dtype, copy=False)


def _sum_shares(
    dy: np.ndarray, dx: np.ndarray, pooling: Pooling, mean: Mean, selector: Selector, threads: int
) -> None:
    """With each window's share at the window's start, an element's gradient is a sum over a window too."""
    spaced_shape, starts, divisors, windows = _spacing(dx.shape, pooling, *mean)
    shares = selector.empty(spaced_shape, dx.dtype)
    if spaced_shape != dy.shape:
        shares.fill(0)
    np.divide(dy, divisors, out=shares[starts], dtype=dx.dtype)
    _summation(windows, dx.dtype, machine.active).run(shares, dx.shape, dx, threads)


def _divisors(
    windows: tuple[Window, ...], sizes: Shape, outputs: Shape, count_padding: bool, divisor: int | None
) -> tuple[np.ndarray, ...]:
    """For each row of means, and for each column. A mean is divided by the product of its two."""
    return tuple(
        np.broadcast_to(fixed if divisor else _counts(window, size, count, count_padding), count)
        for window, size, count, fixed in zip(windows, sizes, outputs, (divisor or 1, 1), strict=True)
    )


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
