"""The gradients of a convolution."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._conv.backward.depthwise import depthwise_gradients
from fastconv._conv.backward.filters import filter_gradient
from fastconv._conv.backward.transposed import Transposed
from fastconv._conv.options import connection_table, parse_options, result_shape
from fastconv._conv.plan import Filters
from fastconv._core import machine
from fastconv._core.arrays import as_array, empty_result
from fastconv._core.checks import Sizes, are_plain
from fastconv._core.dtypes import check_real, float_type
from fastconv.conv import Padding
from fastconv.runtime import thread_count

_cached_options = functools.lru_cache(maxsize=256, typed=True)(parse_options)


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
    for array, name in (dy, "dy"), (x, "x"), (weight, "weight"):
        check_real(array.dtype, name)
    parse = _cached_options if are_plain((stride, padding, dilation, groups, layout)) else parse_options
    options = parse(weight.shape, 2, stride, padding, dilation, groups, layout=layout)
    options = options.for_input(x.shape)
    if dy.shape != (out_shape := result_shape(x.shape, options)[0]):
        raise ValueError(
            f"dy has shape {dy.shape}, but x of shape {x.shape} and a weight of shape {weight.shape} "
            f"give an output of shape {out_shape}"
        )
    dtype, channels_last, on = (
        float_type(dy.dtype, x.dtype, weight.dtype),
        options.channels_last,
        machine.active,
    )
    threads = thread_count(workers)
    table = None if connections is None else connection_table(connections, weight.shape)
    dx = empty_result(x.shape, dtype) if need_dx else None
    if not dy.size:
        return dx, np.zeros(weight.shape, dtype), np.zeros(len(weight), dtype)

    dy = dy.astype(dtype, copy=False)
    if table is None and options.groups == len(weight) and weight.shape[1] == 1:
        batches = _as_batch(dy, channels_last), _as_batch(x, channels_last)
        target = None if dx is None else _as_batch(dx, channels_last)
        if found := depthwise_gradients(
            *batches, weight, target, options.windows, channels_last, on, threads
        ):
            return dx, *found
    if dx is not None:
        transposed = Transposed(Filters(weight.astype(dtype, copy=False), None, table), options, reused=False)
        batch = np.s_[:] if dx.ndim == 4 else np.newaxis
        transposed.run(dy[batch], dx[batch], threads)
    dy, x = _as_batch(dy, channels_last), _as_batch(x, channels_last)
    dweight, dbias = filter_gradient(dy, x, options.windows, options.groups, on, threads)
    if table is not None:
        dweight[~table] = 0
    return dx, dweight, dbias
