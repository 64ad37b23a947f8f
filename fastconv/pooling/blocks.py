"""scikit-image's block_reduce."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._arrays import FLOAT32, FLOAT64, MAX_EXTENT, as_array, check_result_size, is_sequence
from fastconv._extension import kernels
from fastconv.pooling._reduce import MAX_AXES, Operation, Plan, is_compiled, plan_reduction
from fastconv.pooling._windows import PLANS_KEPT, Shape, Sizes, Window
from fastconv.runtime import thread_count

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
    workers: int | None = None,
) -> np.ndarray:
    """Reduce each block of an N-dimensional array to one value, as `skimage.measure.block_reduce` does.

    Args:
        image: An array with any number of dimensions.
        block_size: One integer for every axis, channels included, or one for each axis.
        func: NumPy's `sum`, `mean`, `max`, `min` and their `nan` forms run compiled, and keep the
            memory order. Any other function that takes a tuple `axis` is called on the blocks.
        cval: The value that `edge="pad"` pads with, cast to the image's type.
        func_kwargs: Passed on to `func`.
        edge: What becomes of a block that sticks out: `"pad"` fills it with `cval`, which takes part in the
            result; `"drop"` leaves it out; `"partial"` reduces the elements that it has.
        workers: Threads for this call; None is the library's setting, and -1 every usable core.
    """
    image = as_array(image, "image")
    blocks = _block_shape(block_size, image.shape)
    if not isinstance(edge, str) or edge not in _EDGES:
        raise ValueError(f'edge must be "pad", "drop" or "partial", not {edge!r}')
    fill = None
    if edge == "pad" and any(map(operator.mod, image.shape, blocks)):
        fill = _padding_value(cval, image.dtype)
    compiled = _COMPILED.get(id(func))
    if compiled and image.size and (not func_kwargs or func_kwargs.keys() == {"dtype"}):
        asked = func_kwargs["dtype"] if func_kwargs else None
        plan = _plan(
            image.shape,
            image.strides,
            image.dtype,
            blocks,
            *compiled,
            None if asked is None else np.dtype(asked),
            edge,
            None if fill is None else fill.tobytes(),
            kernels.get_isa(),
        )
        if plan is not None:
            return plan.run(image, None, workers)
    if not callable(func):
        raise TypeError(f"func must be a function such as np.mean, not {func!r}")
    thread_count(workers)
    return _reduce_with_numpy(
        image, blocks, lambda view, axis: func(view, axis=axis, **(func_kwargs or {})), edge, fill
    )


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
def _plan(
    shape: Shape,
    strides: Shape,
    dtype: np.dtype,
    blocks: Shape,
    reduction: str,
    skip_nan: bool,
    asked: np.dtype | None,
    edge: str,
    fill: bytes | None,
    isa: int,
) -> Plan | None:
    """None leaves the case to NumPy."""
    if edge == "partial":
        blocks = tuple(map(min, blocks, shape))
    area = math.prod(blocks)
    if area >= 2**62 or any(block > max(size, MAX_EXTENT) for block, size in zip(blocks, shape, strict=True)):
        raise ValueError(f"blocks of {blocks} are too large for an image of shape {shape}")
    result = _result_type(dtype, reduction, asked, area) if is_compiled(dtype) else None
    if (
        result is None
        or not shape
        or sum(max(pair) > 1 for pair in zip(shape, blocks, strict=True)) > MAX_AXES
    ):
        return None
    windows = [
        Window(size, size // block if edge == "drop" else -(-size // block), block, block, counted_last=size)
        for size, block in zip(shape, blocks, strict=True)
    ]
    check_result_size(tuple(window.outputs for window in windows), result)
    skip_nan = skip_nan and dtype.kind == "f"
    divisor: float | None = 1.0
    if reduction == "mean":
        ragged = edge == "partial" and not all(window.counts_fully for window in windows)
        reduction, divisor = "sum", None if skip_nan or ragged else float(area)
    if fill is not None and reduction == "sum" and divisor is not None and not any(fill):
        fill = None  # zeros add nothing
    return plan_reduction(
        windows, strides, dtype, Operation(reduction, result, divisor, skip_nan, fill), None, isa
    )


def _reduce_whole_blocks(image: np.ndarray, blocks: Shape, reduce: Callable[..., Any]) -> np.ndarray:
    counts = [size // block for size, block in zip(image.shape, blocks, strict=True)]
    steps = [stride * block for stride, block in zip(image.strides, blocks, strict=True)]
    view = np.lib.stride_tricks.as_strided(image, (*counts, *blocks), (*steps, *image.strides))
    return reduce(view, tuple(range(image.ndim, 2 * image.ndim)))


def _reduce_with_numpy(
    image: np.ndarray, blocks: Shape, reduce: Callable[..., Any], edge: str, fill: np.ndarray | None
) -> np.ndarray:
    """Each call of `reduce` gets a copy, which a function such as median(overwrite_input=True) may spoil."""
    rests = [size % block for size, block in zip(image.shape, blocks, strict=True)]
    if fill is not None:
        shape = tuple(size + -size % block for size, block in zip(image.shape, blocks, strict=True))
        check_result_size(shape, image.dtype)
        padded = np.empty(shape, image.dtype)
        padded[...] = fill
        padded[tuple(map(slice, image.shape))] = image
        return _reduce_whole_blocks(padded, blocks, reduce)
    if edge == "drop" or not any(rests):
        return _reduce_whole_blocks(image.copy("A"), blocks, reduce)
    # Along each axis there are whole blocks and perhaps a shorter one, and each combination is one call.
    sections = [
        [(0, size - rest, block)] * (size >= block or size == 0) + [(size - rest, size, rest)] * (rest > 0)
        for size, block, rest in zip(image.shape, blocks, rests, strict=True)
    ]
    parts = [
        _reduce_whole_blocks(
            image[tuple(slice(start, stop) for start, stop, _ in section)].copy("A"),
            tuple(block for _, _, block in section),
            reduce,
        )
        for section in itertools.product(*sections)
    ]
    for axis in reversed(range(image.ndim)):
        count = len(sections[axis])
        parts = [np.concatenate(parts[i : i + count], axis) for i in range(0, len(parts), count)]
    return parts[0]
