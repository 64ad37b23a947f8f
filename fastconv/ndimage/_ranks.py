"""Median, rank and percentile filters."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core import machine
from fastconv._core.dtypes import FLOAT64
from fastconv._core.machine import Machine
from fastconv._dropin.correlation import operand
from fastconv._dropin.originals import hand_back
from fastconv._order.program import Footprint
from fastconv._order.routes import Filter
from fastconv._order.selection import Selection
from fastconv.ndimage._arguments import (
    boundary_name,
    cacheable,
    for_each_axis,
    listed_axes,
    make_output,
)
from fastconv.ndimage._order import apply, footprint_key, footprint_of, is_compiled, misleads_scipy, placed


def _position(operation: str, value: Any, count: int) -> int:
    if operation == "median":
        value = count // 2
    elif operation == "percentile":
        if not 0 <= (percentile := value + 100.0 if value < 0 else value) <= 100:
            raise (RuntimeError if value == value else ValueError)(f"invalid percentile: {value}")
        value = count - 1 if percentile == 100 else int(float(count) * percentile / 100.0)
    if not -count <= value < count:
        raise RuntimeError(f"rank not within filter footprint size: {value} of {count}")
    return int(value % count)


@functools.lru_cache(maxsize=128, typed=True)
def _describe(
    operation: str,
    key: Any,
    dtype: np.dtype,
    rank: int,
    on: Machine,
    value: Any,
    size: Any,
    mode: Any,
    origin: Any,
    axes: Any,
) -> Filter | None:
    if not is_compiled(dtype, rank) or not isinstance(mode, str):
        return None
    listed = listed_axes(axes, rank)
    if key is not None:
        footprint = footprint_of(key)
    elif size is None:
        raise RuntimeError("no footprint or filter size provided")
    else:
        footprint = Footprint(tuple(map(operator.index, for_each_axis(size, len(listed), "size"))))
        if min(footprint.shape, default=0) < 0:
            raise ValueError(f"negative dimensions are not allowed: size is {size!r}")
    footprint, before = placed(footprint, listed, origin, rank)
    position = _position(operation, value, footprint.size)
    return Filter(Selection(footprint, before, position, boundary_name(mode), dtype, on))


def _suits_a_heap(signal: np.ndarray, selection: Selection, cval: Any) -> bool:
    """Whether SciPy's running heap is both right and quicker than to plan and run so large a network."""
    [width], flags = selection.footprint
    if selection.is_extreme or width <= 16 or (width <= 256 and len(signal) >= 400 * width):
        return False
    plain = flags is None and width <= len(signal) and signal.dtype.char not in "LQ"
    return plain and cval == cval and not misleads_scipy(signal)


def _ranked(
    operation: str,
    input: ArrayLike,
    footprint: Any,
    output: Any,
    cval: Any,
    placing: tuple[Any, ...],
    workers: int | None,
) -> np.ndarray | None:
    """`placing` is the rank or percentile, the size, the mode, the origin and the axes."""
    x = operand(input)
    describe, placing = cacheable(_describe, placing)
    own = describe(operation, footprint_key(footprint), x.dtype, x.ndim, machine.active, *placing)
    if own is None or cval is None:
        return None
    ignores_size = footprint is not None and placing[1] is not None
    fill = cval if own.selection.boundary == "constant" else None
    if x.ndim > 1:
        return apply(own.run, x, output, fill, ignores_size, workers)
    if output is None or (out := make_output(output, x)).dtype == x.dtype:
        heap = _suits_a_heap(x, own.selection, cval)
        return None if heap else apply(own.run, x, output, fill, ignores_size, workers)
    # For a line, SciPy would write the input's type into this output, and past its end.
    if (ranks := apply(own.run, x, None, fill, ignores_size, workers)) is None:
        wide = describe(operation, footprint_key(footprint), FLOAT64, 1, machine.active, *placing)
        ranks = apply(wide.run, x.astype(FLOAT64), None, float(cval), ignores_size, workers)
    with np.errstate(all="ignore"):
        out[...] = ranks
    return out


def median_filter(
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
    """The median of a window around each element, or NaN if the window holds one.

    Of an even number of values it is the higher of the middle two. The arguments are those of
    `maximum_filter`, with one `mode` for all axes.
    """
    result = _ranked("median", input, footprint, output, cval, (0, size, mode, origin, axes), workers)
    if result is None:
        return hand_back(
            "ndimage.median_filter", input, size, footprint, output, mode, cval, origin, axes=axes
        )
    return result


def rank_filter(
    input: ArrayLike,
    rank: int,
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
    """As `median_filter`, for the value at place `rank` in each sorted window; -1 is the greatest."""
    result = _ranked(
        "rank", input, footprint, output, cval, (operator.index(rank), size, mode, origin, axes), workers
    )
    if result is None:
        return hand_back(
            "ndimage.rank_filter", input, rank, size, footprint, output, mode, cval, origin, axes=axes
        )
    return result


def percentile_filter(
    input: ArrayLike,
    percentile: float,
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
    """As `median_filter`, for a percentile of each window; a negative one counts down from 100."""
    result = _ranked(
        "percentile", input, footprint, output, cval, (percentile, size, mode, origin, axes), workers
    )
    if result is None:
        return hand_back(
            "ndimage.percentile_filter",
            input,
            percentile,
            size,
            footprint,
            output,
            mode,
            cval,
            origin,
            axes=axes,
        )
    return result
