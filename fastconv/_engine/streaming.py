"""Runs a layer over arrays that are not in memory, such as Zarr's and HDF5's, a few images at a time."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fastconv._arrays import check_out
from fastconv._engine.layer import Layer, Progress

_CHUNK_BYTES = 16 << 20


def is_stored(array: Any) -> bool:
    """Whether this is an array that is read or written by slicing, and may be larger than memory."""
    return not isinstance(array, np.ndarray) and hasattr(array, "chunks") and hasattr(array, "shape")


def stream(layer: Layer, x: Any, out: Any, threads: int, progress: Progress | None) -> Any:
    plan = layer.plan(tuple(x.shape), layer.dtype_for(np.dtype(x.dtype)))
    if out is None:
        out = np.empty(plan.out_shape, plan.dtype)
    check_out(np.empty(out.shape, out.dtype) if is_stored(out) else out, plan.out_shape, plan.dtype)
    parts = [slice(None)]
    if len(x.shape) == layer.weight.ndim:
        chunk = max(1, _CHUNK_BYTES // (8 * (math.prod(x.shape[1:]) + math.prod(out.shape[1:]))))
        parts = [slice(start, min(start + chunk, x.shape[0])) for start in range(0, x.shape[0], chunk)]
    for part in parts:
        images = np.asarray(x[part])
        results = np.empty((len(range(out.shape[0])[part]), *out.shape[1:]), plan.dtype)
        layer.apply(plan, images, results, threads, progress)
        out[part] = results
    return out
