"""What the extremes and the ranks share: footprints, fill values and outputs, as SciPy understands them."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import numpy as np

from fastconv._core.arrays import Shape
from fastconv._order.program import Footprint
from fastconv._order.selection import MAX_RANK, Run
from fastconv.ndimage._arguments import for_each_axis, make_output, placed_window, safe_target
from fastconv.runtime import thread_count

_REAL_NUMBERS = (int, float, np.integer, np.floating, np.bool_)


def footprint_key(footprint: Any) -> tuple[Shape, bytes] | None:
    if footprint is None:
        return None
    mask = np.asarray(footprint, dtype=bool)
    return mask.shape, mask.tobytes()


def footprint_of(key: tuple[Shape, bytes]) -> Footprint:
    return Footprint.of_bytes(*key)


def is_compiled(dtype: np.dtype, rank: int) -> bool:
    if dtype.kind == "c":
        raise TypeError(f"Complex type not supported: the input holds {dtype}")
    return (dtype.kind in "biu" or dtype.char in "fd") and 0 < rank <= MAX_RANK


def placed(footprint: Footprint, axes: list[int], origin: Any, rank: int) -> tuple[Footprint, Shape]:
    """The footprint in the input's rank, and the taps before its centre.

    As in SciPy, the footprint follows the axes of the array, and the origins follow a partial list.
    """
    if len(footprint.shape) != len(axes) or 0 in footprint.shape:
        raise RuntimeError(
            f"footprint.ndim ({len(footprint.shape)}) must match len(axes) ({len(axes)}), with no empty axis"
        )
    if len(axes) == rank and type(origin) is int and origin == 0:
        return footprint, tuple([size // 2 for size in footprint.shape])
    sizes = dict(zip(sorted(axes), footprint.shape, strict=True))
    listed = axes if len(axes) < rank else range(rank)
    origins = dict(zip(listed, for_each_axis(origin, len(axes), "origin"), strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(rank))
    before = tuple(placed_window(size, origins.get(axis, 0)).before for axis, size in enumerate(shape))
    return footprint._replace(shape=shape), before


@functools.lru_cache(maxsize=64, typed=True)
def _fill(cval: Any, dtype: np.dtype, may_round: bool) -> np.ndarray | None:
    """None if the type cannot hold the value: SciPy's casts then differ from pass to pass."""
    value = cval.item() if isinstance(cval, np.generic) else cval
    try:
        with np.errstate(all="ignore"):
            fill = np.array([value], dtype.char)
    except (OverflowError, ValueError):
        return None
    return fill if fill.item() == value or (dtype.kind == "f" and (may_round or value != value)) else None


def misleads_scipy(x: np.ndarray) -> bool:
    """Whether it holds a NaN, which SciPy may lose, or an integer that a double would round."""
    if x.dtype.kind == "f":
        return bool(np.isnan(x.max(initial=0)))
    return x.itemsize == 8 and max(int(x.max(initial=0)), -int(x.min(initial=0))) > 2**53


def _nearest_fill(cval: Any, dtype: np.dtype) -> np.ndarray | None:
    if dtype.kind == "f":
        return _fill(cval, dtype, True)
    limits = np.iinfo(dtype)
    return _fill(int(max(limits.min, min(float(cval), limits.max))), dtype, False) if cval == cval else None


def _keeps_order(x: np.ndarray, fill: np.ndarray | None, dtype: np.dtype) -> bool:
    """Whether a cast to this type wraps no value around, so that it may as well come last."""
    if dtype.kind in "fc" or np.can_cast(x.dtype, dtype):
        return dtype.kind != "c"
    if dtype.kind == "b":
        return False
    count = 1 << 8 * dtype.itemsize
    least = -count // 2 if dtype.kind == "i" else 0
    values = x.min().item(), x.max().item(), 0 if fill is None else fill.item()
    return all([least <= value < least + count for value in values])


def apply(
    run: Run, x: np.ndarray, output: Any, cval: Any, ignores_size: bool, workers: int | None
) -> np.ndarray | None:
    """The filtered array, or None for a call that is left to SciPy. `cval` is None where it plays no part."""
    out, fill = make_output(output, x), None
    same_type = output is None or out.dtype.char == x.dtype.char
    if cval is not None and (type(cval) is not float or cval):
        if not isinstance(cval, _REAL_NUMBERS):
            return None
        if (fill := _fill(cval, x.dtype, same_type)) is None and misleads_scipy(x):
            fill = _nearest_fill(cval, x.dtype)
        if fill is None:
            return None
    if not same_type and x.size and not _keeps_order(x, fill, out.dtype):
        return None
    if ignores_size:
        warnings.warn("ignoring size because footprint is set", UserWarning, stacklevel=4)
    threads, target = thread_count(workers), out
    if output is not None:
        target = safe_target(out, x) if same_type else np.empty(x.shape, x.dtype.char)
    if x.size:
        run(x, target, fill, threads)
    if target is not out:
        with np.errstate(over="ignore"):
            out[...] = target
    return out
