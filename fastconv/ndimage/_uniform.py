"""Means over boxes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core import machine
from fastconv._core.checks import integer
from fastconv.ndimage import _tiny
from fastconv.ndimage._arguments import for_each_axis, listed_axes, one_axis, placed_window
from fastconv.ndimage._separable import Form, Pass, Separable, Taps, along, apply


def _mean(axis: int, size: Any, mode: Any, origin: Any) -> Pass:
    size = integer(size, "size")
    return along(axis, Taps(None, Form.mean, size), mode, placed_window(size, origin).before)


@functools.lru_cache(maxsize=128, typed=True)
def _describe_1d(rank: int, axis: Any, size: Any, mode: Any, origin: Any) -> Separable:
    axis = one_axis(axis, rank)
    if size < 1:
        raise RuntimeError(f"incorrect filter size: {size}")
    return Separable((_mean(axis, size, mode, origin),))


@functools.lru_cache(maxsize=128, typed=True)
def _describe_nd(rank: int, axes: Any, size: Any, mode: Any, origin: Any) -> Separable:
    listed, given = listed_axes(axes, rank), {"size": size, "mode": mode, "origin": origin}
    rows = zip(
        listed, *[for_each_axis(value, len(listed), name) for name, value in given.items()], strict=True
    )
    return Separable(tuple([_mean(axis, int(s), m, o) for axis, s, m, o in rows if s > 1]), fuses=True)


def uniform_filter(
    input: ArrayLike,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    workers: int | None = None,
    exact: bool = True,
) -> np.ndarray:
    """The mean over a box, taken along each of `axes` (all by default) in turn.

    `size`, `mode` and `origin` are one value, or one for each axis. Other arguments are those of `correlate`.
    A NaN or a huge value changes only the windows that hold it.
    """
    if axes is None:
        tiny = _tiny.filter_tiny(
            _tiny.MEAN,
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
    arguments = axes, size, mode, origin
    return apply(_describe_nd, arguments, input, output, cval, workers, exact, True)


def uniform_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    workers: int | None = None,
    exact: bool = True,
) -> np.ndarray:
    """`uniform_filter` along one axis."""
    tiny = _tiny.filter_tiny(
        _tiny.MEAN, machine.active, input, size, axis, output, mode, cval, origin, workers, _tiny.ONE_AXIS
    )
    if tiny is not None:
        return tiny
    arguments = axis, size, mode, origin
    return apply(_describe_1d, arguments, input, output, cval, workers, exact, True)
