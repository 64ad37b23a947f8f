"""scikit-image's block_reduce."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core import machine
from fastconv._core.arrays import Shape, as_array, check_out, check_result_size
from fastconv._core.checks import Sizes, is_sequence
from fastconv._core.dtypes import FLOAT32, FLOAT64, is_real
from fastconv._core.machine import Machine
from fastconv._core.window import Window, ceil_div
from fastconv._order.block_medians import median_of_blocks
from fastconv.pooling._any_function import reduce_with_numpy
from fastconv.pooling._options import PLANS_KEPT
from fastconv.pooling._reduce import MAX_AXES, Operation, Reducer
from fastconv.runtime import thread_count

MAX_BLOCK = 2**46  # elements: more than any machine holds, and few enough for exact sums
_EDGES = ("pad", "drop", "partial")

# By identity, since a callable need not be hashable: the reduction, and whether it skips NaN.
_COMPILED = {
    id(np.sum): ("sum", False),
    id(np.mean): ("mean", False),
    id(np.max): ("max", False),
    id(np.amax): ("max", False),
    id(np.min): ("min", False),
    id(np.amin): ("min", False),
    id(np.nansum): ("sum", True),
    id(np.nanmean): ("mean", True),
    id(np.nanmax): ("max", True),
    id(np.nanmin): ("min", True),
}


def block_reduce(
    image: ArrayLike,
    block_size: Sizes = 2,
    func: Callable[..., Any] = np.sum,
    cval: Any = 0,
    func_kwargs: Mapping[str, Any] | None = None,
    *,
    edge: str = "pad",
    keep_dtype: bool = False,
    out: np.ndarray | None = None,
    workers: int | None = None,
) -> np.ndarray:
    """Reduce each block of an N-dimensional array to one value, as `skimage.measure.block_reduce` does.

    Args:
        image: An array with any number of dimensions.
        block_size: One integer for every axis, channels included, or one for each axis.
        func: NumPy's `sum`, `mean`, `max`, `min` and their `nan` forms run compiled, and keep the
            memory order; `median` is compiled too. Any other function that takes a tuple `axis` is called
            on the blocks.
        cval: The value that `edge="pad"` pads with, cast to the image's type.
        func_kwargs: Passed on to `func`.
        edge: What becomes of a block that sticks out: `"pad"` fills it with `cval`, which takes part in the
            result; `"drop"` leaves it out; `"partial"` reduces the elements that it has.
        keep_dtype: Return the image's own type, rounding to the nearest integer (ties to even) if that is an
            integer type. A result that does not fit is an error.
        out: An array to fill, of the result's shape and type.
        workers: Threads for this call; None is the library's setting, and -1 every usable core.
    """
    image = as_array(image, "image")
    blocks = _block_shape(block_size, image.shape)
    if not isinstance(edge, str) or edge not in _EDGES:
        raise ValueError(f'edge must be "pad", "drop" or "partial", not {edge!r}')
    ragged = edge != "drop" and any(map(operator.mod, image.shape, blocks))
    fill = _padding_value(cval, image.dtype) if ragged and edge == "pad" else None
    compiled, plan = _COMPILED.get(id(func)), None
    if compiled and image.size and (not func_kwargs or func_kwargs.keys() == {"dtype"}):
        asked = func_kwargs["dtype"] if func_kwargs else None
        fitted = tuple(map(min, blocks, image.shape)) if edge == "partial" else blocks
        if (area := math.prod(fitted)) > MAX_BLOCK:
            raise ValueError(f"blocks of {fitted} are too large: the limit is {MAX_BLOCK} elements")
        if (
            image.ndim <= MAX_AXES
            or sum(max(pair) > 1 for pair in zip(image.shape, fitted, strict=True)) <= MAX_AXES
        ):
            plan = _reducer(
                image.dtype,
                fitted,
                area,
                compiled,
                None if asked is None else np.dtype(asked),
                bool(keep_dtype),
                edge == "partial" and any(map(operator.mod, image.shape, fitted)),
                None if fill is None else fill.tobytes(),
                machine.active,
            )
    if plan is None:
        if not callable(func):
            raise TypeError(f"func must be a function such as np.mean, not {func!r}")
        threads = thread_count(workers)
        if func is np.median and not func_kwargs:
            result = reduce_with_numpy(
                image, blocks, partial(median_of_blocks, threads=threads), edge, fill, False
            )
        else:
            result = reduce_with_numpy(image, blocks, partial(func, **(func_kwargs or {})), edge, fill)
    else:
        shape = tuple(map(operator.floordiv if edge == "drop" else ceil_div, image.shape, blocks))
        check_result_size(shape, plan.dtype)
        if not keep_dtype or plan.dtype == image.dtype.newbyteorder("="):
            if out is not None:
                check_out(out, shape, plan.dtype, image)
            return plan.run(image, shape, out, workers)
        result = plan.run(image, shape, None, workers)
    if keep_dtype:
        result = _as_own_type(np.asarray(result), image.dtype.newbyteorder("="))
    if out is None:
        return result
    check_out(out, np.shape(result), np.asarray(result).dtype, image)
    out[...] = result
    return out


def _as_own_type(result: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind in "biu" and result.size:
        result = np.rint(result) if result.dtype.kind == "f" else result
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        low, high = result.min().item(), result.max().item()
        if not least <= low <= high <= most:
            raise ValueError(f"keep_dtype cannot hold results from {low} to {high} in {dtype}")
    return result.astype(dtype, copy=False)


def _block_shape(block_size: Any, shape: Shape) -> Shape:
    given = block_size if is_sequence(block_size) else (block_size,) * len(shape)
    if len(given) != len(shape):
        raise ValueError(
            f"`block_size` must be a scalar or have the same length as `image.shape`, {shape}, "
            f"not {block_size!r}"
        )
    try:
        blocks = tuple(map(operator.index, given))
    except TypeError:
        if all(isinstance(size, (int, float)) for size in given) and min(given) < 1:
            raise ValueError(f"Down-sampling factors must be >= 1, not {block_size!r}") from None
        raise TypeError(f"block_size must hold integers, not {block_size!r}") from None
    if blocks and min(blocks) < 1:
        raise ValueError(f"Down-sampling factors must be >= 1, not {block_size!r}")
    return blocks


def _padding_value(cval: Any, dtype: np.dtype) -> np.ndarray:
    """Cast as np.pad casts: 1.7 is 1 for integers, and NaN is an error."""
    value = np.asarray(cval)
    if value.size != 1:
        raise ValueError(f"cval must be one value, not {cval!r}")
    fill = np.empty(1, dtype)
    try:
        fill[0] = value.ravel()[0]
    except (ValueError, OverflowError) as error:
        raise type(error)(f"cval {cval!r} cannot pad an image of {dtype}: {error}") from None
    return fill


def _result_type(dtype: np.dtype, reduction: str, asked: np.dtype | None, area: int) -> np.dtype | None:
    """NumPy's choice, or the caller's. None if the kernel cannot give that."""
    usual = dtype.newbyteorder("=")
    if dtype.kind != "f" and reduction in ("sum", "mean"):
        usual = FLOAT64 if reduction == "mean" else np.dtype(np.uint if dtype.kind == "u" else np.int_)
    if asked is None:
        return usual
    if reduction in ("sum", "mean"):
        small_sums = dtype.kind != "f" and area << 8 * dtype.itemsize <= 2**31
        if asked in (usual, FLOAT64) or (asked == FLOAT32 and small_sums):
            return asked
    return None


@lru_cache(PLANS_KEPT)
def _reducer(
    dtype: np.dtype,
    blocks: Shape,
    area: int,
    compiled: tuple[str, bool],
    asked: np.dtype | None,
    keep_dtype: bool,
    partial_blocks: bool,
    fill: bytes | None,
    on: Machine,
) -> Reducer | None:
    """None leaves the case to NumPy."""
    reduction, skip_nan = compiled
    result = _result_type(dtype, reduction, asked, area) if is_real(dtype) and dtype.char != "e" else None
    if result is None or not blocks:
        return None
    skip_nan = skip_nan and dtype.kind == "f"
    divisor: float | None = 1.0
    if reduction == "mean":
        reduction, divisor = "sum", None if skip_nan or partial_blocks else float(area)
        if keep_dtype and dtype.kind in "iu" and divisor is not None and area << 8 * dtype.itemsize <= 2**23:
            result = dtype.newbyteorder("=")  # float32 then rounds as exact arithmetic would
    if fill is not None and reduction == "sum" and divisor is not None and not any(fill):
        fill = None  # zeros add nothing
    operation = Operation(reduction, result, divisor, skip_nan=skip_nan, fill=fill)
    return Reducer(list(map(Window, blocks, blocks)), dtype, operation, on)
