"""What streaming needs to know about arrays that live in files: memmaps, Zarr, HDF5 and Dask."""

from __future__ import annotations

import mmap
import sys
from typing import Any, cast

import numpy as np

from fastconv._core import system
from fastconv._core.arrays import Shape, check_out
from fastconv._core.overlap import overlaps

_FAULT_REACH = 2 << 20  # touching a page also maps its neighbours, which may have been released already


def is_stored(array: Any) -> bool:
    """Whether this is an array that is read or written by slicing, and may be larger than memory."""
    if isinstance(array, np.ndarray):
        return isinstance(array, np.memmap)
    in_memory = hasattr(array, "__dlpack__") or hasattr(array, "__array_interface__")
    sliceable = hasattr(array, "shape") and hasattr(array, "__getitem__")
    return sliceable and not in_memory and isinstance(getattr(array, "dtype", None), np.dtype)


def is_dask(array: Any) -> bool:
    dask = sys.modules.get("dask.array")
    return dask is not None and isinstance(array, dask.Array)


def images_in_a_chunk(array: Any) -> int:
    """How many images the store compresses together, and so reads or rewrites together."""
    chunks = getattr(array, "shards", None) or getattr(array, "chunks", None)
    return int(np.max(chunks[0], initial=1)) if isinstance(chunks, tuple) else 1


def _whole_mapping(array: Any) -> np.memmap | None:
    """The memmap that this array is a view of, if writes to it reach its file."""
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    return array if isinstance(array, np.memmap) and array.mode != "c" else None


def _bytes_in_file(array: np.ndarray, whole: np.memmap) -> range:
    start = array.ctypes.data - whole.ctypes.data + whole.offset
    reaches = [stride * (length - 1) for stride, length in zip(array.strides, array.shape, strict=True)]
    before, after = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return range(start + before, start + after + array.itemsize)


def release_pages(part: np.ndarray) -> None:
    """Stop counting part of a memmap against this process. The system's file cache keeps its data."""
    whole = _whole_mapping(part)
    # Where images are interleaved, as in Fortran order, the next part needs the same pages again.
    if whole is None or abs(part.strides[0]) < max(map(abs, part.strides)):
        return
    used, origin = _bytes_in_file(part, whole), whole.offset - whole.offset % mmap.ALLOCATIONGRANULARITY
    start = max(0, used.start - origin - _FAULT_REACH) // mmap.PAGESIZE * mmap.PAGESIZE
    address = whole.ctypes.data - (whole.offset - origin)
    system.release_mapped(cast(mmap.mmap, whole.base), address, start, used.stop - origin - start)


def check_stored_out(out: Any, shape: Shape, dtype: np.dtype, x: Any) -> None:
    if isinstance(out, np.ndarray) or not is_stored(out):
        check_out(out, shape, dtype)
    elif is_dask(out):
        raise TypeError("out cannot be a Dask array: leave it out, and store the lazy result")
    elif tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has shape {shape}")
    elif out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result, of shape {shape}, has dtype {dtype}")
    if overlaps(out, x):
        raise ValueError(f"out, of shape {shape}, overlaps an input of shape {tuple(x.shape)}")
