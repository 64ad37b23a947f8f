"""The gradients of a convolution."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastconv._arrays import FLOAT32, are_plain, as_array, check_real, empty_result, float_type
from fastconv._engine.geometry import Shape, describe, parse_options
from fastconv._engine.layer import connection_table
from fastconv._filter_gradient import Axis, filter_gradient
from fastconv._input_gradient import input_gradient
from fastconv.conv import Padding, Sizes
from fastconv.runtime import thread_count


class _Problem(NamedTuple):
    axes: tuple[Axis, Axis]
    groups: int
    channels_last: bool
    dtype: np.dtype


@functools.lru_cache(maxsize=256, typed=True)
def _check(shapes: tuple[Shape, ...], dtypes: tuple[np.dtype, ...], layout: str, *geometry: Any) -> _Problem:
    dy_shape, x_shape, weight_shape = shapes
    for dtype, name in zip(dtypes, ("dy", "x", "weight"), strict=True):
        check_real(dtype, name)
    stride, padding, dilation, groups = geometry
    options = parse_options(weight_shape, 2, stride, padding, dilation, groups, layout=layout)
    forward = describe(x_shape, weight_shape, options)
    if dy_shape != forward.out_shape:
        raise ValueError(
            f"dy has shape {dy_shape}, but x of shape {x_shape} and a weight of shape {weight_shape} "
            f"give an output of shape {forward.out_shape}"
        )
    down, across = ((axis.kernel, axis.stride, axis.dilation, axis.before) for axis in forward.axes[1:])
    return _Problem((down, across), options.groups, options.channels_last, float_type(*dtypes))


def _as_batch(array: np.ndarray, channels_last: bool) -> np.ndarray:
    batch = array if array.ndim == 4 else array[None]
    return batch.transpose(0, 3, 1, 2) if channels_last else batch


def conv2d_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    connections: ArrayLike | None = None,
    layout: str = "NCHW",
    need_dx: bool = True,
    workers: int | None = None,
) -> tuple[Any, np.ndarray, np.ndarray]:
    """Return (dx, dweight, dbias), given the gradient `dy` at the output of `conv2d(x, weight, bias, ...)`.

    The options mean what they do in conv2d. `dy` is the gradient before any activation or pooling.
    A weight that `connections` leaves out has gradient zero. With `need_dx=False`, as for a network's
    first layer, dx is None and takes no time.
    """
    dy, x, weight = as_array(dy, "dy"), as_array(x, "x"), as_array(weight, "weight")
    key = (
        (dy.shape, x.shape, weight.shape),
        (dy.dtype, x.dtype, weight.dtype),
        layout,
        stride,
        padding,
        dilation,
        groups,
    )
    axes, groups, channels_last, dtype = (_check if are_plain(key[2:]) else _check.__wrapped__)(*key)
    threads = thread_count(workers)
    table = None if connections is None else connection_table(connections, weight.shape)
    dx = empty_result(x.shape, dtype) if need_dx else None
    if not dy.size:
        return dx, np.zeros(weight.shape, dtype), np.zeros(len(weight), dtype)

    dy, x = _as_batch(dy.astype(dtype, copy=False), channels_last), _as_batch(x, channels_last)
    if dx is not None:
        weight = weight.astype(dtype, copy=False)
        input_gradient(dy, weight, _as_batch(dx, channels_last), axes, groups, table, threads)
    dweight, dbias = filter_gradient(
        dy, x.astype(FLOAT32) if x.dtype.char == "e" else x, axes, groups, threads
    )
    if table is not None:
        dweight[~table] = 0
    return dx, dweight, dbias
