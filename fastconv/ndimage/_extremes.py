"""Maximum and minimum filters."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core import machine
from fastconv._core.arrays import Shape
from fastconv._core.machine import Machine
from fastconv._dropin.correlation import operand
from fastconv._dropin.originals import hand_back
from fastconv._order.program import Footprint
from fastconv._order.routes import Filter, in_turn
from fastconv._order.selection import Run, Selection
from fastconv.ndimage import _tiny
from fastconv.ndimage._arguments import (
    boundary_name,
    cacheable,
    for_each_axis,
    listed_axes,
    one_axis,
    placed_window,
)
from fastconv.ndimage._order import apply, footprint_key, footprint_of, is_compiled, placed

_Described = tuple[Run, bool] | None  # and whether `cval` plays a part; None is left to SciPy


def _box(lines: list[tuple[Any, ...]], greatest: bool, dtype: np.dtype, rank: int, on: Machine) -> _Described:
    """Each line is an axis, with its size, origin and mode. Axes of one mode are filtered together."""
    boxes: dict[str, tuple[list[int], list[int]]] = {}
    for axis, size, origin, mode in lines:
        shape, before = boxes.setdefault(boundary_name(mode), ([1] * rank, [0] * rank))
        shape[axis], before[axis] = size, placed_window(size, origin).before
    runs = []
    for boundary, (shape, before) in (boxes or {"nearest": ([1] * rank, [0] * rank)}).items():
        box = Footprint(tuple(shape))
        runs.append(Filter(Selection(box, tuple(before), greatest * (box.size - 1), boundary, dtype, on)).run)
    return in_turn(runs), "constant" in boxes


def reflected(footprint: Footprint, origin: Any) -> tuple[Footprint, Shape]:
    """The footprint and origins of a dilation, as those of a maximum filter."""
    origins = for_each_axis(origin, len(footprint.shape), "origin")
    moved = tuple(-origin - 1 + size % 2 for origin, size in zip(origins, footprint.shape, strict=True))
    return footprint._replace(flags=footprint.flags and footprint.flags[::-1]), moved


@functools.lru_cache(maxsize=128, typed=True)
def describe_nd(
    operation: str,
    key: Any,
    dtype: np.dtype,
    rank: int,
    on: Machine,
    size: Any,
    mode: Any,
    origin: Any,
    axes: Any,
) -> _Described:
    if key is None and size is None:
        raise RuntimeError("no footprint provided: give size or footprint")
    if key is not None and not any(key[1]):
        raise ValueError("All-zero footprint is not supported.")
    if not is_compiled(dtype, rank):
        return None
    listed, greatest = listed_axes(axes, rank), operation != "minimum"
    footprint = Footprint(for_each_axis(size, len(listed), "size")) if key is None else footprint_of(key)
    if len(footprint.shape) != len(listed) or not all(type(k) is int for k in footprint.shape):
        return None
    if operation == "dilation":
        footprint, origin = reflected(footprint, origin)
    if footprint.flags is None:
        origins, modes = (
            for_each_axis(origin, len(listed), "origin"),
            for_each_axis(mode, len(listed), "mode"),
        )
        lines = zip(listed, footprint.shape, origins, modes, strict=True)
        return _box([line for line in lines if line[1] > 1], greatest, dtype, rank, on)
    footprint, before = placed(footprint, listed, origin, rank)
    if not isinstance(mode, str) and np.iterable(mode):
        raise RuntimeError("A sequence of modes is not supported for non-separable footprints")
    boundary = boundary_name(mode)
    selection = Selection(footprint, before, greatest * (footprint.size - 1), boundary, dtype, on)
    return Filter(selection).run, boundary == "constant"


@functools.lru_cache(maxsize=128, typed=True)
def _describe_1d(
    operation: str,
    key: None,
    dtype: np.dtype,
    rank: int,
    on: Machine,
    size: Any,
    mode: Any,
    origin: Any,
    axis: Any,
) -> _Described:
    if not is_compiled(dtype, rank):
        return None
    axis = one_axis(axis, rank)
    if size < 1:
        raise RuntimeError(f"incorrect filter size: {size}")
    return _box([(axis, operator.index(size), origin, mode)], operation == "maximum", dtype, rank, on)


def extreme(
    describe: Any,
    operation: str,
    input: ArrayLike,
    footprint: Any,
    output: Any,
    cval: Any,
    placing: tuple[Any, ...],
    workers: int | None,
) -> np.ndarray | None:
    """`placing` is the size, the mode, the origin, and the axis or axes."""
    x = operand(input)
    describe, placing = cacheable(describe, placing)
    described = describe(operation, footprint_key(footprint), x.dtype, x.ndim, machine.active, *placing)
    if described is None or cval is None:
        return None
    ignores_size = footprint is not None and placing[0] is not None
    return apply(described[0], x, output, cval if described[1] else None, ignores_size, workers)


def maximum_filter(
    input: ArrayLike,
    size: Any = None,
    footprint: ArrayLike | None = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    workers: int | None = None,
) -> np.ndarray:
    """The greatest value in a window around each element, or NaN if the window holds one.

    The window is a box of `size`, or the true places of `footprint`. A box takes a `mode` for each axis.
    Other arguments are those of `correlate`.
    """
    if footprint is None and axes is None:
        tiny = _tiny.filter_tiny(
            _tiny.MAXIMUM,
            machine.active,
            input,
            size,
            _tiny.EACH,
            output,
            mode,
            cval,
            origin,
            workers,
            _tiny.ALL_AXES,
        )
        if tiny is not None:
            return tiny
    result = extreme(
        describe_nd, "maximum", input, footprint, output, cval, (size, mode, origin, axes), workers
    )
    if result is None:
        return hand_back(
            "ndimage.maximum_filter", input, size, footprint, output, mode, cval, origin, axes=axes
        )
    return result


def minimum_filter(
    input: ArrayLike,
    size: Any = None,
    footprint: ArrayLike | None = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    workers: int | None = None,
) -> np.ndarray:
    """The least value in a window around each element. The arguments are those of `maximum_filter`."""
    if footprint is None and axes is None:
        tiny = _tiny.filter_tiny(
            _tiny.MINIMUM,
            machine.active,
            input,
            size,
            _tiny.EACH,
            output,
            mode,
            cval,
            origin,
            workers,
            _tiny.ALL_AXES,
        )
        if tiny is not None:
            return tiny
    result = extreme(
        describe_nd, "minimum", input, footprint, output, cval, (size, mode, origin, axes), workers
    )
    if result is None:
        return hand_back(
            "ndimage.minimum_filter", input, size, footprint, output, mode, cval, origin, axes=axes
        )
    return result


def maximum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    workers: int | None = None,
) -> np.ndarray:
    """The greatest of `size` values along `axis`. Other arguments are those of `maximum_filter`."""
    tiny = _tiny.filter_tiny(
        _tiny.MAXIMUM, machine.active, input, size, axis, output, mode, cval, origin, workers, _tiny.ONE_AXIS
    )
    if tiny is not None:
        return tiny
    result = extreme(_describe_1d, "maximum", input, None, output, cval, (size, mode, origin, axis), workers)
    if result is None:
        return hand_back("ndimage.maximum_filter1d", input, size, axis, output, mode, cval, origin)
    return result


def minimum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    workers: int | None = None,
) -> np.ndarray:
    """The least of `size` values along `axis`. Other arguments are those of `maximum_filter`."""
    tiny = _tiny.filter_tiny(
        _tiny.MINIMUM, machine.active, input, size, axis, output, mode, cval, origin, workers, _tiny.ONE_AXIS
    )
    if tiny is not None:
        return tiny
    result = extreme(_describe_1d, "minimum", input, None, output, cval, (size, mode, origin, axis), workers)
    if result is None:
        return hand_back("ndimage.minimum_filter1d", input, size, axis, output, mode, cval, origin)
    return result
