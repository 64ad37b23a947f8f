"""A layer on a Dask array: one task for each block of whole images, or for each tile of a huge one."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastconv._conv.bank import Bank
from fastconv._core.arrays import Shape, as_array
from fastconv._stream.large_image import ImageTiles


def _whole_images(
    images: np.ndarray, residual: Any, bank: Bank, batch_shape: Shape, threads: int
) -> np.ndarray:
    # Planned where it runs, since a worker may have another instruction set.
    plan, out_shape = bank.plan(batch_shape, images.dtype)
    results = np.empty((len(images), *out_shape[1:]), plan.dtype)
    bank.apply(plan, as_array(images, "x"), results, threads, None, residual)
    return results


def _one_tile(
    samples: np.ndarray, residual: Any, tiles: ImageTiles, threads: int, block_id: Shape
) -> np.ndarray:
    tile = tuple(
        stretches[block_id[axis]] for axis, stretches in zip(tiles.axes, tiles.stretches, strict=True)
    )
    return tiles.apply(as_array(samples, "x"), tile, threads, residual)


def _split(lengths: Shape, longest: int) -> Shape:
    parts = (min(longest, length - start) for length in lengths for start in range(0, length, longest))
    return tuple(parts) or (0,)


def _in_blocks(array: Any, batches: Shape, parts: dict[int, list[list[slice]]]) -> Any:
    """A block for each batch, and along these axes for each list of parts, joined."""
    import dask.array

    chunks = [batches, *((length,) for length in array.shape[1:])]
    for axis, blocks in parts.items():
        array = dask.array.concatenate(
            [array[(slice(None),) * axis + (part,)] for block in blocks for part in block], axis
        )
        chunks[axis] = tuple(sum(part.stop - part.start for part in block) for block in blocks)
    return array.rechunk(tuple(chunks))


def apply(bank: Bank, x: Any, tiles: ImageTiles | None, most_images: int, threads: int, residual: Any) -> Any:
    import dask.array

    batched = x.ndim == bank.rank
    x = x if batched else x[None]
    plan, out_shape = bank.plan(x.shape, x.dtype)
    batches = _split(x.chunks[0], most_images)
    out_chunks = [batches, *((length,) for length in out_shape[1:])]
    meta = np.empty((0,) * x.ndim, plan.dtype)

    # As a task of its own, the layer is sent to each worker once, and prepares its filters once there.
    shared = dask.delayed(tiles or bank, traverse=False)
    along = dict(zip(tiles.axes, tiles.stretches, strict=True)) if tiles else {}
    blocks = _in_blocks(x, batches, {axis: [s.reads for s in own] for axis, own in along.items()})
    if residual is not None:
        residual = dask.array.asarray(residual) if batched else dask.array.asarray(residual)[None]
        residual = _in_blocks(
            residual, batches, {axis: [[s.outputs] for s in own] for axis, own in along.items()}
        )
    if tiles is None:
        result = blocks.map_blocks(
            _whole_images, residual, shared, x.shape, threads, chunks=tuple(out_chunks), meta=meta
        )
        return result if batched else result[0]

    tile_chunks = list(out_chunks)
    for axis, own in along.items():
        tile_chunks[axis] = tuple(s.writes.stop - s.writes.start for s in own)
    result = blocks.map_blocks(_one_tile, residual, shared, threads, chunks=tuple(tile_chunks), meta=meta)
    if tiles.needs_combining:
        pieces = result.rechunk(dict.fromkeys(tiles.axes, -1))
        result = dask.array.map_blocks(
            ImageTiles.combine, shared, pieces, chunks=tuple(out_chunks), meta=meta
        )
    return result if batched else result[0]
