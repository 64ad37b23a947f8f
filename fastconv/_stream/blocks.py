"""Runs a layer over arrays that are not in memory, a block of images or a tile of one at a time.

Blocks run the plan of the whole batch, so they give the same bits as one call in memory would.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from fastconv._conv.bank import Bank, Progress
from fastconv._conv.plan import Plan
from fastconv._core.arrays import Shape, as_array, empty_result
from fastconv._stream import lazy
from fastconv._stream.large_image import ImageTiles
from fastconv._stream.stored import check_stored_out, images_in_a_chunk, is_dask, release_pages
from fastconv.runtime import thread_count

BLOCK_BYTES = 16 << 20  # read or written at a time
LARGEST_BYTES = 128 << 20  # a block may grow to this to hold whole chunks; a larger image is tiled


def _block_length(array: Any, image_bytes: int) -> int:
    """Images to read or write at a time: whole chunks if they fit, so that each is decoded once."""
    chunk = images_in_a_chunk(array)
    if chunk * image_bytes > LARGEST_BYTES:
        return max(1, LARGEST_BYTES // image_bytes)
    return chunk * max(1, BLOCK_BYTES // (chunk * image_bytes))


def _image_bytes(shape: Shape, dtype: np.dtype, bank: Bank) -> int:
    return math.prod(shape[1 - bank.rank :]) * dtype.itemsize


def _part(residual: Any, index: Any) -> np.ndarray | None:
    return None if residual is None else as_array(residual[index], "residual")


class _Reader:
    """Reads a block at a time, and hands its images out in runs of any length."""

    def __init__(self, x: Any, length: int) -> None:
        self.x, self.length, self.position, self.unread = x, length, 0, np.empty(0)

    def take(self, most: int) -> np.ndarray:
        if not len(self.unread):
            self.unread = np.empty(0)  # an empty view would keep the last block alive beside the next
            stop = min(self.position + self.length, self.x.shape[0])
            self.unread = as_array(self.x[self.position : stop], "x")
            if len(self.unread) != stop - self.position:
                raise ValueError(f"x, of shape {self.x.shape}, changed its length while it was being read")
            self.position = stop
        images, self.unread = self.unread[:most], self.unread[most:]
        return images


def _by_blocks(
    bank: Bank, plan: Plan, x: Any, out: Any, threads: int, progress: Progress | None, residual: Any
) -> None:
    reads, writes = (_block_length(a, _image_bytes(a.shape, a.dtype, bank)) for a in (x, out))
    if residual is not None:
        reads = min(reads, _block_length(residual, _image_bytes(residual.shape, residual.dtype, bank)))
    reader, in_place = _Reader(x, reads), isinstance(out, np.ndarray)

    def fill(start: int, results: np.ndarray) -> np.ndarray:
        done = 0
        while done < len(results):
            images = reader.take(len(results) - done)
            terms = _part(residual, slice(start + done, start + done + len(images)))
            bank.apply(
                plan, images, results[done:][: len(images)], threads, progress if in_place else None, terms
            )
            if terms is not None:
                release_pages(terms)
            release_pages(images)
            done += len(images)
            del images
        return results

    for start in range(0, x.shape[0], writes):
        stop = min(start + writes, x.shape[0])
        if in_place:
            release_pages(fill(start, np.asarray(out[start:stop])))
        else:
            out[start:stop] = fill(start, np.empty((stop - start, *out.shape[1:]), plan.dtype))
            if progress is not None:  # only now are these images safe in the store
                progress(stop - start)


def _by_tiles(
    tiles: ImageTiles, x: Any, out: Any, threads: int, progress: Progress | None, residual: Any
) -> None:
    batched = len(x.shape) == tiles.bank.rank
    for image in [(i,) for i in range(x.shape[0])] if batched else [()]:
        target, place = out, image
        if tiles.needs_combining:
            target, place = np.empty(tiles.joined_shape((1, *out.shape[batched:])), tiles.dtype), (0,)
        for tile in itertools.product(*tiles.stretches):
            samples = tiles.read(x, image, tile)
            terms = _part(residual, image + tiles.index([stretch.outputs for stretch in tile])[1:])
            where = place + tiles.index([stretch.writes for stretch in tile])[1:]
            target[where] = tiles.apply(samples[None], tile, threads, None if terms is None else terms[None])[
                0
            ]
            release_pages(samples)
            if isinstance(target, np.memmap):
                release_pages(target[where])
        if tiles.needs_combining:
            out[(*image, ...)] = tiles.combine(target)[0]
        if progress is not None:
            progress(1)


def stream(
    bank: Bank, x: Any, out: Any, workers: int | None, progress: Progress | None, residual: Any
) -> Any:
    """Apply a layer where `x` or `out` is stored. A Dask array with no `out` gives a lazy result."""
    if any(length is None or math.isnan(length) for length in x.shape):
        raise ValueError(f"x has an unknown shape, {x.shape}: for a Dask array, call x.compute_chunk_sizes()")
    x_shape = tuple(map(int, x.shape))
    plan, out_shape = bank.plan(x_shape, x.dtype)
    image_bytes = _image_bytes(x.shape, x.dtype, bank) + _image_bytes(out_shape, plan.dtype, bank)
    image_bytes += 0 if residual is None else _image_bytes(residual.shape, residual.dtype, bank)
    tiles = (
        ImageTiles(bank, x_shape, plan.dtype, 4 * image_bytes / LARGEST_BYTES)
        if image_bytes > LARGEST_BYTES
        else None
    )
    if is_dask(x) and out is None:
        if progress is not None:
            raise ValueError("a Dask array gives a lazy result, so its progress is Dask's to report")
        # Dask already runs a task on every core.
        threads = 1 if workers is None else thread_count(workers)
        return lazy.apply(bank, x, tiles, max(1, LARGEST_BYTES // image_bytes), threads, residual)

    if out is None:
        out = empty_result(out_shape, plan.dtype)
    for source in (x,) if residual is None else (x, residual):
        check_stored_out(out, out_shape, plan.dtype, source)
    threads = thread_count(workers)
    if tiles:
        _by_tiles(tiles, x, out, threads, progress, residual)
    elif len(x.shape) == bank.rank:
        _by_blocks(bank, plan, x, out, threads, progress, residual)
    else:
        result = np.empty(out_shape, plan.dtype)
        bank.apply(plan, as_array(x[:], "x"), result, threads, progress, _part(residual, slice(None)))
        out[:] = result
    return out
