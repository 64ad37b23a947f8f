"""np.median of the blocks of an array, with a block in each lane."""

from __future__ import annotations

import functools
import math

import numpy as np

from fastconv._core import machine
from fastconv._core.arrays import Shape
from fastconv._core.machine import Machine
from fastconv._core.size_classes import broad_class
from fastconv._order.program import Footprint
from fastconv._order.selection import MAX_RANK, Run, Selection, kernel_for

# Past these, NumPy's selection within each block is quicker than a network and its planning.
_LARGEST_BLOCK, _FEWEST_BLOCKS = 1024, 16


@functools.lru_cache(maxsize=64)
def _middles(block: Shape, counts: Shape, dtype: np.dtype, on: Machine) -> list[Run]:
    """The windows span the leading axes, which the results lack."""
    window, shape = Footprint(block + (1,) * len(counts)), (1,) * len(block) + counts
    ranks = sorted({(window.size - 1) // 2, window.size // 2})
    return [
        kernel_for(Selection(window, (0,) * len(shape), rank, "nearest", dtype, on), shape) for rank in ranks
    ]


def median_of_blocks(blocks: np.ndarray, axis: Shape, threads: int) -> np.ndarray:
    """The same as np.median over the last axes, which `axis` lists."""
    outer = blocks.ndim - len(axis)
    counts, block = blocks.shape[:outer], tuple(size for size in blocks.shape[outer:] if size > 1)
    if (
        not (blocks.dtype.kind in "biu" or blocks.dtype.char in "fd")
        or math.prod(block) > _LARGEST_BLOCK
        or math.prod(counts) < _FEWEST_BLOCKS
        or not blocks.size
        or len(block) + max(outer, 2) > MAX_RANK
    ):
        return np.median(blocks, axis)
    # Short axes go first, since the lanes take the last.
    order = sorted(range(outer), key=lambda a: min(counts[a], _FEWEST_BLOCKS))
    lengths = (1,) * (outer == 1) + tuple(counts[a] for a in order)
    x = blocks.transpose(*axis, *order).reshape(block + lengths)
    middles = []
    for run in _middles(block, broad_class(lengths, (1,) * len(lengths)), x.dtype, machine.active):
        middles.append(np.empty(counts, x.dtype.char))
        run(x, middles[-1].transpose(order).reshape((1,) * len(block) + lengths), None, threads)
    result = middles[0] if x.dtype.kind == "f" else middles[0].astype(np.float64)
    if len(middles) == 2:
        result += middles[1]
        result /= 2
    return result
