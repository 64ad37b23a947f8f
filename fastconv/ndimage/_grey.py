"""Grey morphology. Flat footprints are compiled, and a `structure` of heights is left to SciPy."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._dropin.originals import hand_back
from fastconv.ndimage._extremes import describe_nd, extreme


def _flat(
    operation: str,
    input: ArrayLike,
    footprint: Any,
    structure: Any,
    output: Any,
    cval: Any,
    placing: tuple[Any, ...],
    workers: int | None,
) -> np.ndarray | None:
    if structure is not None:
        return None
    if footprint is None and placing[0] is None:
        raise ValueError("size, footprint, or structure must be specified")
    return extreme(describe_nd, operation, input, footprint, output, cval, placing, workers)


def _size_unless_ignored(size: Any, footprint: Any) -> Any:
    if size is None or footprint is None:
        return size
    warnings.warn("ignoring size because footprint is set", UserWarning, stacklevel=3)
    return None


def grey_erosion(
    input: ArrayLike,
    size: Any = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    workers: int | None = None,
) -> np.ndarray:
    """The same as `minimum_filter`."""
    result = _flat("minimum", input, footprint, structure, output, cval, (size, mode, origin, axes), workers)
    if result is None:
        return hand_back(
            "ndimage.grey_erosion", input, size, footprint, structure, output, mode, cval, origin, axes=axes
        )
    return result


def grey_dilation(
    input: ArrayLike,
    size: Any = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    workers: int | None = None,
) -> np.ndarray:
    """The same as `maximum_filter`, with the window reflected through its origin."""
    result = _flat("dilation", input, footprint, structure, output, cval, (size, mode, origin, axes), workers)
    if result is None:
        return hand_back(
            "ndimage.grey_dilation", input, size, footprint, structure, output, mode, cval, origin, axes=axes
        )
    return result


def grey_opening(
    input: ArrayLike,
    size: Any = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    workers: int | None = None,
) -> np.ndarray:
    """An erosion and then a dilation, which removes bright details smaller than the window."""
    window = _size_unless_ignored(size, footprint), footprint, structure
    first = grey_erosion(input, *window, None, mode, cval, origin, axes=axes, workers=workers)
    return grey_dilation(first, *window, output, mode, cval, origin, axes=axes, workers=workers)


def grey_closing(
    input: ArrayLike,
    size: Any = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    workers: int | None = None,
) -> np.ndarray:
    """A dilation and then an erosion, which removes dark details smaller than the window."""
    window = _size_unless_ignored(size, footprint), footprint, structure
    first = grey_dilation(input, *window, None, mode, cval, origin, axes=axes, workers=workers)
    return grey_erosion(first, *window, output, mode, cval, origin, axes=axes, workers=workers)
