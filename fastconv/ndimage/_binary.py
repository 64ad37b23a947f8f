"""Binary morphology, as maxima and minima of booleans."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core import machine
from fastconv._core.machine import Machine
from fastconv._dropin.correlation import operand
from fastconv._dropin.originals import hand_back
from fastconv._order.program import Footprint
from fastconv._order.routes import Filter
from fastconv._order.selection import Selection
from fastconv.ndimage._arguments import (
    cacheable,
    listed_axes,
    make_output,
    safe_target,
)
from fastconv.ndimage._extremes import reflected
from fastconv.ndimage._order import footprint_key, footprint_of, is_compiled, placed
from fastconv.runtime import thread_count

_TRUE = np.ones(1, bool)
# SciPy's later iterations visit only the elements that changed, while each of ours is a whole pass.
_MOST_ITERATIONS, _ELEMENTS_AN_ITERATION = 24, 1024


@functools.lru_cache(maxsize=128, typed=True)
def _describe(
    dilate: bool, key: Any, dtype: np.dtype, rank: int, on: Machine, origin: Any, axes: Any
) -> Filter | None:
    if not is_compiled(dtype, rank) or not (listed := listed_axes(axes, rank)):
        return None
    if key is None:
        footprint = Footprint.of(np.abs(np.indices((3,) * len(listed)) - 1).sum(axis=0) <= 1)
    else:
        footprint = footprint_of(key)
    if len(footprint.shape) != len(listed) or footprint.size == 0:
        return None
    if dilate:
        footprint, origin = reflected(footprint, origin)
    try:
        footprint, before = placed(footprint, listed, origin, rank)
    except ValueError:  # SciPy allows some origins outside the structure
        return None
    return Filter(Selection(footprint, before, dilate * (footprint.size - 1), "constant", _TRUE.dtype, on))


def _iterate(
    dilate: bool,
    input: ArrayLike,
    structure: Any,
    iterations: Any,
    mask: Any,
    output: Any,
    border_value: Any,
    placing: tuple[Any, Any],
    workers: int | None,
) -> np.ndarray | None:
    """`placing` is the origin and the axes. None leaves the call to SciPy."""
    try:
        iterations = operator.index(iterations)
    except TypeError:
        raise TypeError(f"iterations parameter should be an integer, not {iterations!r}") from None
    x = operand(input)
    describe, placing = cacheable(_describe, placing)
    own = describe(dilate, footprint_key(structure), x.dtype, x.ndim, machine.active, *placing)
    if (
        own is None
        or not x.size
        or not 0 < iterations <= min(4 + x.size // _ELEMENTS_AN_ITERATION, _MOST_ITERATIONS)
    ):
        return None
    if mask is not None:
        mask = np.asarray(mask)
        if mask.shape != x.shape:
            raise RuntimeError(f"mask and input must have equal sizes, not {mask.shape} and {x.shape}")
        if mask.dtype.kind not in "biu" and mask.dtype.char not in "fd":
            return None
        mask = mask != 0
    fill = _TRUE if operator.index(border_value) else None
    x = x.view(bool) if x.itemsize == 1 else x != 0
    if isinstance(output, np.ndarray):
        if output.dtype.kind == "c":
            raise TypeError("Complex output type not supported")
        out = make_output(output, x)
        last = safe_target(out, x) if out.dtype.kind == "b" else make_output(None, x)
    else:
        out = last = make_output(None, x)
    targets, threads = (last, np.empty_like(last) if iterations > 1 else last), thread_count(workers)
    for left in reversed(range(iterations)):
        target = targets[left % 2]
        own.run(x, target, fill, threads)
        if mask is not None:  # undoes the changes outside it, far quicker than a masked copy
            target ^= x
            target &= mask
            target ^= x
        x = target
    if last is not out:
        out[...] = last
    return out


def binary_erosion(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    mask: ArrayLike | None = None,
    output: Any = None,
    border_value: int = 0,
    origin: Any = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
    workers: int | None = None,
) -> np.ndarray:
    """True where the input is non-zero at every true place of `structure`, which is a cross by default.

    It is repeated `iterations` times, or until nothing changes if that is below one. Only elements where
    `mask` is true can change, and `border_value` lies outside the array.
    """
    result = _iterate(
        False, input, structure, iterations, mask, output, border_value, (origin, axes), workers
    )
    if result is None:
        return hand_back(
            "ndimage.binary_erosion",
            input,
            structure,
            iterations,
            mask,
            output,
            border_value,
            origin,
            brute_force,
            axes=axes,
        )
    return result


def binary_dilation(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    mask: ArrayLike | None = None,
    output: Any = None,
    border_value: int = 0,
    origin: Any = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
    workers: int | None = None,
) -> np.ndarray:
    """Stamp `structure` on each non-zero element. The arguments are those of `binary_erosion`."""
    result = _iterate(True, input, structure, iterations, mask, output, border_value, (origin, axes), workers)
    if result is None:
        return hand_back(
            "ndimage.binary_dilation",
            input,
            structure,
            iterations,
            mask,
            output,
            border_value,
            origin,
            brute_force,
            axes=axes,
        )
    return result


def binary_opening(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    output: Any = None,
    origin: Any = 0,
    mask: ArrayLike | None = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
    workers: int | None = None,
) -> np.ndarray:
    """An erosion and then a dilation, which removes objects smaller than `structure`."""
    how, edges = (structure, iterations, mask), (border_value, origin, brute_force)
    first = binary_erosion(input, *how, None, *edges, axes=axes, workers=workers)
    return binary_dilation(first, *how, output, *edges, axes=axes, workers=workers)


def binary_closing(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    output: Any = None,
    origin: Any = 0,
    mask: ArrayLike | None = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
    workers: int | None = None,
) -> np.ndarray:
    """A dilation and then an erosion, which fills holes smaller than `structure`."""
    how, edges = (structure, iterations, mask), (border_value, origin, brute_force)
    first = binary_dilation(input, *how, None, *edges, axes=axes, workers=workers)
    return binary_erosion(first, *how, output, *edges, axes=axes, workers=workers)
