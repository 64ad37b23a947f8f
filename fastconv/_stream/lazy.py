"""A layer on a Dask array: one task for each block of whole images, or for each tile of a huge one."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastconv._conv.bank import Bank
from fastconv._core.arrays import Shape, as_array
from fastconv._stream.large_image import ImageTiles


def _whole_images(images: np.ndarray, bank: Bank, batch_shape: Shape, threads: int) -> np.ndarray:
    # Planned where it runs, since a worker may have another instruction set.
    plan, out_shape = bank.plan(batch_shape, images.dtype)
    results = np.empty((len(images), *out_shape[1:]), plan.dtype)
    bank.apply(plan, as_array(images, "x"), results, threads)
    return results


def _one_tile(samples: np.ndarray, tiles: ImageTiles, threads: int, block_id: Shape) -> np.ndarray:
    tile = tuple(
        stretches[block_id[axis]] for axis, stretches in zip(tiles.axes, tiles.stretches, strict=True)
    )
    return tiles.apply(as_array(samples, "x"), tile, threads)


def _split(lengths: Shape, longest: int) -> Shape:
    parts = (min(longest, length - start) for length in lengths for start in range(0, length, longest))
    return tuple(parts) or (0,)


def _lengths(parts: list[slice]) -> Shape:
    return tuple(part.stop - part.start for part in parts)


def apply(bank: Bank, x: Any, tiles: ImageTiles | None, most_images: int, threads: int) -> Any:
    import dask.array

    batched = x.ndim == bank.rank
    x = x if batched else x[None]
    plan, out_shape = bank.plan(x.shape, x.dtype)
    batches = _split(x.chunks[0], most_images)
    x_chunks = [batches, *((length,) for length in x.shape[1:])]
    out_chunks = [batches, *((length,) for length in out_shape[1:])]
    meta = np.empty((0,) * x.ndim, plan.dtype)

    # As a task of its own, the layer is sent to each worker once, and prepares its filters once there.
    shared = dask.delayed(tiles or bank, traverse=False)
    if tiles is None:
        blocks = x.rechunk(tuple(x_chunks))
        result = blocks.map_blocks(
            _whole_images, shared, x.shape, threads, chunks=tuple(out_chunks), meta=meta
        )
        return result if batched else result[0]

    tile_chunks = list(out_chunks)
    for axis, stretches in zip(tiles.axes, tiles.stretches, strict=True):
        reads = [stretch.reads for stretch in stretches]
        x = dask.array.concatenate([x[(slice(None),) * axis + (part,)] for part in reads], axis)
        x_chunks[axis], tile_chunks[axis] = (
            _lengths(reads),
            _lengths([stretch.writes for stretch in stretches]),
        )
    result = x.rechunk(tuple(x_chunks)).map_blocks(
        _one_tile, shared, threads, chunks=tuple(tile_chunks), meta=meta
    )
    if tiles.needs_combining:
        pieces = result.rechunk(dict.fromkeys(tiles.axes, -1))
        result = dask.array.map_blocks(
            ImageTiles.combine, shared, pieces, chunks=tuple(out_chunks), meta=meta
        )
    return result if batched else result[0]
