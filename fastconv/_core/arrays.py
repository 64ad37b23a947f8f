"""Arrays on their way into the kernels, and the results on their way out."""

from __future__ import annotations

import math
import mmap
import sys
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from fastconv._core.extension import kernels
from fastconv._core.overlap import overlaps
from fastconv._core.window import even_part

Shape = tuple[int, ...]

# No machine holds a larger result (256 TiB): asking for one is a mistake, not a shortage of memory.
MAX_RESULT_BYTES = 2**48
CHUNK_BYTES = 8 << 20  # of each temporary array, where images are converted or results combined
_CACHE_LINE, _HUGE_PAGE = 64, 2 << 20
_HOST_DEVICES = (1, 3)  # DLPack's codes for plain and for pinned memory
_Value = TypeVar("_Value")


def _lists_a_mask(items: Any, masked: Any) -> bool:
    nested = (item for item in items if isinstance(item, (list, tuple, masked.MaskedArray)))
    return any(masked.is_masked(x) if isinstance(x, np.ndarray) else _lists_a_mask(x, masked) for x in nested)


def on_host(value: _Value, name: str) -> _Value:
    """`value` itself, unless it lies on a GPU."""
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _HOST_DEVICES:
        raise TypeError(
            f"{name} is on a GPU or another device, and fastconv runs on the CPU: move it there first"
        )
    return value


def unmasked(value: Any, name: str) -> tuple[np.ndarray, bool]:
    """View `value` as a plain array, without a copy if it can be. Also say whether that dropped a mask."""
    on_host(value, name)
    if getattr(value, "requires_grad", False):
        value = value.detach()
    if not hasattr(value, "__array__") and hasattr(value, "__dlpack__"):
        return np.from_dlpack(value), False
    if not (masked := sys.modules.get("numpy.ma")):
        return np.asarray(value), False
    if isinstance(value, (list, tuple)):
        return np.asarray(value), _lists_a_mask(value, masked)
    if isinstance(getattr(value, "_meta", None), masked.MaskedArray):  # Dask's own conversion drops masks
        value = value.compute()
    array = np.asanyarray(value)
    return np.asarray(array), masked.is_masked(array)


def as_array(value: Any, name: str) -> np.ndarray:
    if type(value) is np.ndarray:
        return value
    array, dropped_a_mask = unmasked(value, name)
    if dropped_a_mask:
        raise ValueError(f"{name} has a mask, which would be ignored: pass {name}.filled(value)")
    return array


def dense(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The array contiguous, aligned and of this type. It is a copy only if it must be."""
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.aligned else array.copy()


def image_chunks(images: int, nbytes: int, grain: int = 1) -> list[slice]:
    """Cut a batch whose copies would take `nbytes` in all, at multiples of `grain` images."""
    step = even_part(images, CHUNK_BYTES * images // nbytes, grain)
    return [slice(start, start + step) for start in range(0, images, step)]


def check_result_size(shape: Shape, dtype: np.dtype) -> None:
    if (math.prod(shape) or math.prod(filter(None, shape))) * dtype.itemsize > MAX_RESULT_BYTES:
        raise ValueError(f"a result of shape {shape} is too large: the limit is {MAX_RESULT_BYTES} bytes")


def aligned_empty(shape: Shape, dtype: np.dtype, alignment: int = _CACHE_LINE) -> np.ndarray:
    memory = np.empty(math.prod(shape) * dtype.itemsize + 2 * alignment, np.uint8)
    return np.ndarray(shape, dtype, memory, -kernels.data_address(memory) % alignment)


def lasting_bytes(size: int) -> np.ndarray:
    """Memory that every call reads through, in huge pages where they fit whole."""
    if size >= _HUGE_PAGE and (advice := getattr(mmap, "MADV_HUGEPAGE", None)) is not None:
        with suppress(OSError, OverflowError):  # the system has no such pages, or no room
            mapping = mmap.mmap(-1, size + _HUGE_PAGE, access=mmap.ACCESS_COPY)
            memory = np.frombuffer(mapping, np.uint8)
            start = -kernels.data_address(memory) % _HUGE_PAGE
            mapping.madvise(advice, start, size - size % _HUGE_PAGE)
            return memory[start : start + size]
    return aligned_empty((size,), np.dtype(np.uint8))


def empty_result(shape: Shape, dtype: np.dtype, threads: int = 1) -> np.ndarray:
    """np.empty, but large arrays start on a cache line, and the largest on a huge page.

    An array that the allocator maps afresh is otherwise edged with a thousand small pages, whose faults take
    as long as those of all the rest. Give `threads` if they will write side by side: each would fault the
    same huge page in, and all but one would throw theirs away.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < 1 << 19:
        return np.empty(shape, dtype)
    if size < 30 << 20:
        return aligned_empty(shape, dtype)
    result = aligned_empty(shape, dtype, _HUGE_PAGE)
    if threads > 1:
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


def check_out(out: Any, shape: Shape, dtype: np.dtype, *inputs: np.ndarray | None) -> None:
    """Refuse an `out` that a kernel cannot fill in place. Any strides and alignment will do."""
    if not isinstance(out, np.ndarray):
        on_host(out, "out")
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
        if array is not None and overlaps(out, array):
            raise ValueError(f"out, of shape {shape}, overlaps an input of shape {array.shape}")
