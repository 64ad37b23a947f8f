"""The arguments that the filters of `scipy.ndimage` share. Bad ones raise what SciPy raises."""

from __future__ import annotations

import operator
import warnings
from typing import Any

import numpy as np

from fastconv._core.arrays import empty_result
from fastconv._core.checks import are_plain, plain_values
from fastconv._core.overlap import overlaps
from fastconv._core.window import BOUNDARIES, Window
from fastconv._dropin.correlation import LARGE_RESULT

_BOUNDARIES = {
    **{name: name for name in BOUNDARIES},
    "grid-mirror": "reflect",
    "grid-constant": "constant",
    "grid-wrap": "wrap",
}


def cacheable(describe: Any, arguments: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Plain values for a function with a typed `lru_cache`, which is bypassed if they cannot key it."""
    if are_plain(arguments):
        return describe, arguments
    arguments = plain_values(arguments)
    return describe if are_plain(arguments) else describe.__wrapped__, arguments


def check_type(dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "biu" and dtype.char not in "fdFD":
        raise RuntimeError(f"data type not supported: the {name} holds {dtype}")


def fits_single(dtype: np.dtype) -> bool:
    """Whether float32 holds every value of the type, or of its real and imaginary parts."""
    return dtype.char in "?bBhHfF"


def boundary_name(mode: Any) -> str:
    """The key in `BOUNDARIES` for one of SciPy's modes."""
    if not isinstance(mode, str) or mode not in _BOUNDARIES:
        raise RuntimeError(f"boundary mode not supported: {mode!r} is none of {', '.join(_BOUNDARIES)}")
    return _BOUNDARIES[mode]


def for_each_axis(value: Any, count: int, name: str) -> tuple[Any, ...]:
    """A mode, origin, size or the like for each of `count` axes, from one for all or a sequence."""
    if value is None or isinstance(value, (int, float, str)) or not np.iterable(value):
        return (value,) * count
    values = tuple(value)
    if len(values) != count:
        raise RuntimeError(f"sequence argument must have length equal to input rank: {name} is {value!r}")
    return values


def one_axis(axis: Any, rank: int) -> int:
    if not -rank <= (axis := operator.index(axis)) < rank:
        raise np.exceptions.AxisError(axis, rank)
    return int(axis % rank)


def listed_axes(axes: Any, rank: int) -> list[int]:
    """Counted from zero, in the order given. None is all of them."""
    if axes is None:
        return list(range(rank))
    given: Any = [axes] if np.isscalar(axes) else axes
    if not np.iterable(given):
        raise ValueError(f"axes must be an integer, iterable of integers, or None, not {axes!r}")
    listed = [operator.index(a) for a in given]
    if not all(-rank <= a < rank for a in listed):
        raise ValueError(f"specified axis is out of range: {listed} for {rank} dimensions")
    if len({a % rank for a in listed}) < len(listed):
        raise ValueError(f"axes must be unique, not {listed}")
    return [a % rank for a in listed]


def placed_window(size: int, origin: Any, mirrored: bool = False) -> Window:
    """A window that keeps the length of its axis. A convolution's is `mirrored`."""
    origin = operator.index(origin)
    before = (size - 1) // 2 - origin if mirrored else size // 2 + origin
    if not 0 <= before < size:
        raise ValueError(
            f"Invalid origin {origin}: a size of {size} allows {-(size // 2)} to {(size - 1) // 2}"
        )
    return Window(size, before=before, after=size - 1 - before)


def make_output(output: Any, x: np.ndarray, is_complex: bool = False) -> np.ndarray:
    """The array to return: `output` itself, or a new one of that type or of the input's."""
    if output is None:
        dtype = np.promote_types(x.dtype, np.complex64 if is_complex else x.dtype)
        return np.empty(x.shape, dtype) if x.size < LARGE_RESULT else empty_result(x.shape, dtype)
    if (
        type(output) is np.ndarray
        and output.dtype is x.dtype
        and output.shape == x.shape
        and output.flags.writeable
        and x.dtype.char in "fd"
        and not is_complex
    ):
        return output  # the usual one, spared the questions below
    if isinstance(output, (type, np.dtype)) and is_complex and np.dtype(output).kind != "c":
        warnings.warn("promoting specified output dtype to complex", stacklevel=4)
        output = np.promote_types(output, np.complex64)
    out = np.empty(x.shape, output) if isinstance(output, (type, np.dtype, str)) else np.asarray(output)
    if out.shape != x.shape:
        raise RuntimeError(f"output shape not correct: {out.shape} for an input of shape {x.shape}")
    if is_complex and out.dtype.kind != "c":
        raise RuntimeError(f"output must have complex dtype, not {out.dtype}")
    if isinstance(output, str) and out.dtype.kind not in "iufc":
        raise RuntimeError(f"output must have numeric dtype, not {out.dtype}")
    check_type(out.dtype, "output")
    if not out.flags.writeable:
        raise ValueError("output array is read-only")
    return out


def _is_read(out: np.ndarray, array: np.ndarray) -> bool:
    if out.flags.owndata and array.flags.owndata:
        return out is array
    if out.base is None or array.base is None:  # then they cannot map one file, which takes longer to see
        return np.may_share_memory(out, array)
    return overlaps(out, array)


def safe_target(out: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
    """Where a kernel may write: `out`, or an array to copy to it if it is byte-swapped or is being read."""
    if out.dtype.isnative and not any([_is_read(out, array) for array in inputs]):
        return out
    return np.empty(out.shape, out.dtype.char)
