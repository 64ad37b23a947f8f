"""Runs a layer over arrays that are not in memory, a block of images or a tile of one at a time.

Blocks run the plan of the whole batch, so they give the same bits as one call in memory would.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from fastconv._arrays import as_array
from fastconv._engine import lazy
from fastconv._engine.layer import Layer, Progress
from fastconv._engine.plan import Plan
from fastconv._engine.stored import check_stored_out, images_in_a_chunk, is_dask, is_stored, release_pages
from fastconv._engine.tiles import Tiling
from fastconv.runtime import thread_count

__all__ = ["is_stored", "stream"]

BLOCK_BYTES = 16 << 20  # read or written at a time
LARGEST_BYTES = 128 << 20  # a block may grow to this to hold whole chunks; a larger image is tiled


def _block_length(array: Any, image_bytes: int) -> int:
    """Images to read or write at a time: whole chunks if they fit, so that each is decoded once."""
    chunk = images_in_a_chunk(array)
    if chunk * image_bytes > LARGEST_BYTES:
        return max(1, LARGEST_BYTES // image_bytes)
    return chunk * max(1, BLOCK_BYTES // (chunk * image_bytes))


def _image_bytes(plan: Plan, x: Any, rank: int) -> tuple[int, int]:
    """Of one image, and of its result."""
    return math.prod(x.shape[-rank:]) * x.dtype.itemsize, math.prod(
        plan.out_shape[-rank:]
    ) * plan.dtype.itemsize


def _by_blocks(layer: Layer, plan: Plan, x: Any, out: Any, threads: int, progress: Progress | None) -> None:
    reads, writes = map(_block_length, (x, out), _image_bytes(plan, x, len(x.shape) - 1))
    total, images = x.shape[0], np.empty(0)
    for start in range(0, total, writes):
        stop = min(start + writes, total)
        in_place = isinstance(out, np.ndarray)
        results = (
            np.asarray(out[start:stop]) if in_place else np.empty((stop - start, *out.shape[1:]), plan.dtype)
        )
        for first, last in itertools.pairwise(
            [start, *range((start // reads + 1) * reads, stop, reads), stop]
        ):
            offset = first % reads
            if offset == 0:
                del images  # so that two blocks are never held at once
                if first:
                    release_pages(x)
                images = as_array(x[first : min(first + reads, total)], "x")
            part = images[offset : offset + last - first]
            layer.apply(
                plan, part, results[first - start : last - start], threads, progress if in_place else None
            )
            del part
        if not in_place:
            out[start:stop] = results
            if progress is not None:  # only now are these images safe in the store
                progress(stop - start)
        del results
        if stop < total:
            release_pages(out)


def _by_tiles(tiling: Tiling, x: Any, out: Any, threads: int, progress: Progress | None) -> None:
    batched = len(x.shape) == tiling.layer.weight.ndim
    for image in [(i,) for i in range(x.shape[0])] if batched else [()]:
        target, place = out, image
        if tiling.needs_combining:
            target, place = np.empty(tiling.joined_shape((1, *out.shape[batched:])), tiling.dtype), (0,)
        for tile in itertools.product(*tiling.spans):
            samples = as_array(x[image + tiling.index([span.reads for span in tile])[1:]], "x")
            result = tiling.apply(samples[None], tile, threads)
            target[place + tiling.index([span.writes for span in tile])[1:]] = result[0]
            release_pages(x)
            release_pages(out)
        if tiling.needs_combining:
            out[(*image, ...)] = tiling.combine(target)[0]
        if progress is not None:
            progress(1)


def stream(layer: Layer, x: Any, out: Any, workers: int | None, progress: Progress | None) -> Any:
    """Apply a layer where `x` or `out` is stored. A Dask array with no `out` gives a lazy result."""
    if not is_stored(x):
        x = as_array(x, "x")
    if any(length is None or math.isnan(length) for length in x.shape):
        raise ValueError(f"x has an unknown shape, {x.shape}: for a Dask array, call x.compute_chunk_sizes()")
    plan = layer.plan(tuple(map(int, x.shape)), layer.dtype_for(x.dtype))
    image_bytes = sum(_image_bytes(plan, x, layer.weight.ndim - 1))
    tiling = Tiling(layer, plan, 4 * image_bytes / LARGEST_BYTES) if image_bytes > LARGEST_BYTES else None
    if is_dask(x) and out is None:
        if progress is not None:
            raise ValueError("a Dask array gives a lazy result, so its progress is Dask's to report")
        # Dask already runs a task on every core.
        threads = 1 if workers is None else thread_count(workers)
        return lazy.apply(layer, plan, x, tiling, max(1, LARGEST_BYTES // image_bytes), threads)

    if out is None:
        out = np.empty(plan.out_shape, plan.dtype)
    check_stored_out(out, plan.out_shape, plan.dtype, x)
    threads = thread_count(workers)
    if tiling:
        _by_tiles(tiling, x, out, threads, progress)
    elif len(x.shape) == layer.weight.ndim:
        _by_blocks(layer, plan, x, out, threads, progress)
    else:
        result = np.empty(plan.out_shape, plan.dtype)
        layer.apply(plan, as_array(x[:], "x"), result, threads, progress)
        out[:] = result
    return out
