"""Derivatives from three neighbouring values."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv.ndimage._arguments import for_each_axis, listed_axes, one_axis
from fastconv.ndimage._separable import Separable, along, apply, weighted

_FIRST, _SECOND = weighted([-1, 0, 1]), weighted([1, -2, 1])
_SMOOTHING = {"sobel": weighted([1, 2, 1]), "prewitt": weighted([1, 1, 1])}


@functools.lru_cache(maxsize=128, typed=True)
def _describe_edges(rank: int, name: str, axis: Any, mode: Any) -> Separable:
    axis, modes = one_axis(axis, rank), for_each_axis(mode, rank, "mode")
    others = [along(a, _SMOOTHING[name], modes[a]) for a in range(rank) if a != axis]
    return Separable((along(axis, _FIRST, modes[axis]), *others), fuses=True)


@functools.lru_cache(maxsize=128, typed=True)
def _describe_laplace(rank: int, axes: Any, mode: Any) -> Separable:
    listed = listed_axes(axes, rank)
    modes = for_each_axis(mode, len(listed), "mode")
    return Separable(*[(along(axis, _SECOND, modes[i]),) for i, axis in enumerate(listed)], fuses=True)


def sobel(
    input: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    *,
    workers: int | None = None,
    exact: bool = True,
) -> np.ndarray:
    """The difference [-1, 0, 1] along `axis`, smoothed by [1, 2, 1] along every other axis.

    `mode` may differ by axis. Other arguments are those of `correlate`: unsigned results wrap below zero.
    """
    return apply(_describe_edges, ("sobel", axis, mode), input, output, cval, workers, exact)


def prewitt(
    input: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    *,
    workers: int | None = None,
    exact: bool = True,
) -> np.ndarray:
    """As `sobel`, but smoothed by [1, 1, 1]."""
    return apply(_describe_edges, ("prewitt", axis, mode), input, output, cval, workers, exact)


def laplace(
    input: ArrayLike,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    *,
    axes: Any = None,
    workers: int | None = None,
    exact: bool = True,
) -> np.ndarray:
    """The sum of the differences [1, -2, 1] along `axes`. Other arguments are those of `sobel`."""
    return apply(_describe_laplace, (axes, mode), input, output, cval, workers, exact)
