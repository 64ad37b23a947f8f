"""A layer on a Dask array: one task for each block of whole images, or for each tile of a huge one."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastconv._arrays import as_array
from fastconv._engine.geometry import Shape
from fastconv._engine.layer import Layer
from fastconv._engine.plan import Plan
from fastconv._engine.tiles import Tiling


def _whole_images(images: np.ndarray, layer: Layer, batch_shape: Shape, threads: int) -> np.ndarray:
    # Planned where it runs, since a worker may have another instruction set.
    plan = layer.plan(batch_shape, layer.dtype_for(images.dtype))
    results = np.empty((len(images), *plan.out_shape[1:]), plan.dtype)
    layer.apply(plan, as_array(images, "x"), results, threads)
    return results


def _one_tile(samples: np.ndarray, tiling: Tiling, threads: int, block_id: Shape) -> np.ndarray:
    tile = tuple(spans[block_id[axis]] for axis, spans in zip(tiling.axes, tiling.spans, strict=True))
    return tiling.apply(as_array(samples, "x"), tile, threads)


def _split(lengths: Shape, longest: int) -> Shape:
    parts = (min(longest, length - start) for length in lengths for start in range(0, length, longest))
    return tuple(parts) or (0,)


def _lengths(parts: list[slice]) -> Shape:
    return tuple(part.stop - part.start for part in parts)


def apply(layer: Layer, plan: Plan, x: Any, tiling: Tiling | None, most_images: int, threads: int) -> Any:
    import dask.array

    batched = x.ndim == layer.weight.ndim
    x, out_shape = (x, plan.out_shape) if batched else (x[None], (1, *plan.out_shape))
    batches = _split(x.chunks[0], most_images)
    x_chunks = [batches, *((length,) for length in x.shape[1:])]
    out_chunks = [batches, *((length,) for length in out_shape[1:])]
    meta = np.empty((0,) * x.ndim, plan.dtype)

    # As a task of its own, the layer is sent to each worker once, and prepares its filters once there.
    shared = dask.delayed(tiling or layer, traverse=False)
    if tiling is None:
        blocks = x.rechunk(tuple(x_chunks))
        result = blocks.map_blocks(
            _whole_images, shared, x.shape, threads, chunks=tuple(out_chunks), meta=meta
        )
        return result if batched else result[0]

    tile_chunks = list(out_chunks)
    for axis, spans in zip(tiling.axes, tiling.spans, strict=True):
        reads = [span.reads for span in spans]
        x = dask.array.concatenate([x[(slice(None),) * axis + (part,)] for part in reads], axis)
        x_chunks[axis], tile_chunks[axis] = _lengths(reads), _lengths([span.writes for span in spans])
    tiles = x.rechunk(tuple(x_chunks))
    result = tiles.map_blocks(_one_tile, shared, threads, chunks=tuple(tile_chunks), meta=meta)
    if tiling.needs_combining:
        pieces = result.rechunk(dict.fromkeys(tiling.axes, -1))
        result = dask.array.map_blocks(Tiling.combine, shared, pieces, chunks=tuple(out_chunks), meta=meta)
    return result if batched else result[0]
