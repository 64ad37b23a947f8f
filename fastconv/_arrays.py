"""Checks that every operation makes on its arrays and size arguments."""

from __future__ import annotations

import math
import operator
import sys
from typing import Any

import numpy as np

from fastconv._extension import kernels

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

# Kernel sizes, strides, dilations and paddings stop here, so that products of two fit in 64 bits.
MAX_EXTENT = 2**31 - 1
# No machine holds a larger result (256 TiB): asking for one is a mistake, not a shortage of memory.
MAX_RESULT_BYTES = 2**48

# The names of each layout for one, two and three spatial axes, and whether it has channels last.
_LAYOUTS = {name: name[-1] == "C" for name in ("NCW", "NCL", "NCHW", "NCDHW", "NWC", "NLC", "NHWC", "NDHWC")}


def as_array(value: Any, name: str) -> np.ndarray:
    """View `value` as a plain array, without a copy if it is an array or a CPU tensor."""
    if type(value) is np.ndarray:
        return value
    masked = sys.modules.get("numpy.ma")
    if masked and masked.is_masked(value):
        raise ValueError(f"{name} has a mask, which would be ignored: pass {name}.filled(value)")
    if getattr(value, "requires_grad", False):
        value = value.detach()
    if not hasattr(value, "__array__") and hasattr(value, "__dlpack__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def check_real(dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise TypeError(f"{name} must hold booleans, integers or floats of up to 64 bits, not {dtype}")


def float_type(*dtypes: np.dtype) -> np.dtype:
    """The type that a computation on these runs in: the widest float among them, or float64 if none is."""
    return FLOAT32 if max((d.itemsize for d in dtypes if d.kind == "f"), default=8) <= 4 else FLOAT64


def is_channels_last(layout: str) -> bool:
    if not isinstance(layout, str) or layout not in _LAYOUTS:
        raise ValueError(f'layout must be "NCHW" or "NHWC", not {layout!r}')
    return _LAYOUTS[layout]


def integer(value: Any, name: str, least: int = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not least <= number <= MAX_EXTENT:
        raise ValueError(f"{name} must be between {least} and {MAX_EXTENT}, not {number}")
    return number


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def per_axis(value: Any, axes: int, name: str, least: int = 1) -> tuple[int, ...]:
    """One integer for each axis, from one for all of them or a sequence."""
    values = tuple(value) if is_sequence(value) else (value,)
    if len(values) not in (1, axes):
        raise ValueError(f"{name} must be one integer or {axes} of them, not {value!r}")
    return tuple(integer(v, name, least) for v in values) * (axes // len(values))


_PLAIN_TYPES = frozenset({int, float, str, bool, type(None)})
_INTEGERS = frozenset({int})


def _is_integers(value: Any) -> bool:
    return type(value) is tuple and (_INTEGERS.issuperset(map(type, value)) or all(map(_is_integers, value)))


def are_plain(values: tuple[Any, ...]) -> bool:
    """Whether these raw arguments can key a typed cache. A tensor can change, and (2.0,) equals (2,)."""
    return all(type(value) in _PLAIN_TYPES or _is_integers(value) for value in values)


def check_result_size(shape: tuple[int, ...], dtype: np.dtype) -> None:
    size = dtype.itemsize
    for length in shape:
        size *= max(length, 1)
    if size > MAX_RESULT_BYTES:
        raise ValueError(f"a result of shape {shape} is too large: the limit is {MAX_RESULT_BYTES} bytes")


def empty_result(shape: tuple[int, ...], dtype: np.dtype, threads: int = 1) -> np.ndarray:
    """np.empty, but large arrays start on a cache line, and the largest on a huge page.

    An array that the allocator maps afresh is otherwise edged with a thousand small pages, whose faults take
    as long as those of all the rest. Give `threads` if they will write side by side: each would fault the
    same huge page in, and all but one would throw theirs away.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < 1 << 19:
        return np.empty(shape, dtype)
    alignment = 64 if size < 30 << 20 else 2 << 20
    memory = np.empty(size + 2 * alignment, np.uint8)
    result = np.ndarray(shape, dtype, memory, -memory.ctypes.data % alignment)
    if threads > 1 and alignment > 64:
        kernels.touch_huge_pages(result, threads)
    return result


def _overlaps_itself(array: np.ndarray) -> bool:
    reach = array.itemsize
    for stride, length in sorted(
        (abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1
    ):
        if stride < reach:
            return array.size > 0
        reach += stride * (length - 1)
    return False


def _share_memory(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, max_work=10_000)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def check_out(out: Any, shape: tuple[int, ...], dtype: np.dtype, *inputs: np.ndarray | None) -> None:
    """Refuse an `out` that a kernel cannot fill in place. Any strides and alignment will do."""
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be an array of shape {shape}, not {type(out).__name__}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    if out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result, of shape {shape}, has dtype {dtype}")
    if not out.flags.writeable:
        raise ValueError(f"out, of shape {shape}, is read-only")
    if not out.flags.c_contiguous and _overlaps_itself(out):
        raise ValueError(f"out, of shape {shape} and strides {out.strides}, overlaps itself")
    for array in inputs:
        if array is not None and _share_memory(out, array):
            raise ValueError(f"out, of shape {shape}, overlaps an input of shape {array.shape}")
