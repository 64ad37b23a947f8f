"""Plans the kernels that are made for the gradients of pooling. Their arrays are dense."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from fastconv._core.arrays import Shape
from fastconv._core.dtypes import kernel_type
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import POINT, Window, ceil_div, even_part
from fastconv.pooling._options import PLANS_KEPT, Pooling
from fastconv.pooling._select import Selector
from fastconv.pooling._unpool_methods import (
    Kernel,
    Maps,
    Method,
    by_strips,
    cells,
    covers,
    offers,
    task_count,
)

_MOST_COVERS = 32  # along an axis
_LONGEST = 1 << 11  # of a span or a stride
_LONGEST_PLAIN_SUM = 200  # of shares into one pixel
_LANES = 16  # the most that a kernel loads at once


def maps_of(shape: Shape, pooling: Pooling, selector: Selector) -> Maps:
    spatial, channels = pooling.spatial(len(shape)), selector.channels
    sizes, outputs = (whole[spatial.start : spatial.stop] for whole in (shape, selector.shape))
    planes = math.prod(shape) // math.prod(sizes) // channels
    return Maps(planes, channels, sizes, outputs, pooling.windows, selector.dtype, None)


def _with_long_rows(maps: Maps) -> Maps:
    """The same windows on fewer and longer rows, where there are such."""
    (down, across), (height, width), divisors = maps.windows, maps.sizes, maps.divisors
    if width == 1 and across.span == 1:
        turned = divisors and divisors[::-1]
        return maps._replace(
            sizes=(1, height), outputs=maps.outputs[::-1], windows=(POINT, down), divisors=turned
        )
    whole_rows = across.kernel == across.span == width and not across.before and maps.outputs[1] == 1
    if divisors and whole_rows and _fills(down, height, maps.outputs[0]) and down.kernel == down.stride:
        run = down.kernel * width
        if run <= _LONGEST:
            return maps._replace(sizes=(maps.outputs[0], run), windows=(POINT, Window(run, run)))
    return maps


def _fills(window: Window, size: int, outputs: int) -> bool:
    return not window.before and window.span <= window.stride and size == outputs * window.stride


def _as_one_plane(maps: Maps) -> Maps:
    """Planes whose windows fill their height are one tall plane, which has fewer ends."""
    (height, width), (rows, columns) = maps.sizes, maps.outputs
    if not _fills(maps.windows[0], height, rows):
        return maps
    return maps._replace(planes=1, sizes=(maps.planes * height, width), outputs=(maps.planes * rows, columns))


def _suits(maps: Maps) -> bool:
    (height, width), (down, across) = maps.sizes, maps.windows
    reached = (
        (height + 2 * down.span + down.stride)
        * (width + 2 * across.span + across.stride)
        * max(maps.channels, _LANES)
    )
    return reached < 2**31 and all(  # a winner's place has 32 bits
        max(w.span, w.stride) <= _LONGEST
        and covers(w) <= _MOST_COVERS
        and (w.dilation == 1 or not maps.divisors)
        for w in maps.windows
    )


def plan_unpooling(maps: Maps, machine: Machine, threads: int) -> kernels.UnpoolingKernel | None:
    """None where no kernel suits the windows."""
    if not _suits(maps):
        return None
    found = offers(maps, _as_one_plane(_with_long_rows(maps)), machine, threads)
    return _kernel(*min(found, key=lambda offer: offer[0].cycles), machine, threads) if found else None


@lru_cache(PLANS_KEPT)
def plan_search(
    shape: Shape, pooling: Pooling, selector: Selector, threads: int
) -> kernels.UnpoolingKernel | None:
    """For the maxima and their indices. With channels first it fills more lanes than the selector does."""
    if len(pooling.windows) != 2 or selector.channels > 1 or selector.dtype.kind != "f" or 0 in shape:
        return None
    maps = maps_of(shape, pooling.fitted(shape), selector)
    method = _suits(maps) and by_strips(maps, selector.machine)
    return (
        _kernel(method, maps, selector.machine, threads) if method and method.windows_per_step > 1 else None
    )


def _kernel(method: Method, maps: Maps, machine: Machine, threads: int) -> kernels.UnpoolingKernel:
    divisors = None
    if maps.divisors is not None:
        rows, columns = maps.divisors
        parts = rows, columns.repeat(maps.channels if method.kernel == Kernel.strips else 1), np.ones(_LANES)
        divisors = np.concatenate(parts, dtype=maps.dtype)
    far = maps.planes * maps.channels * math.prod(maps.sizes) * maps.dtype.itemsize > machine.l3_bytes // 16
    bands = ceil_div(maps.planes, method.band_planes) * ceil_div(cells(maps)[0], method.band_rows)
    return kernels.UnpoolingKernel(
        machine.isa,
        method.kernel,
        min(threads, machine.threads_worth(2 * method.cycles)),
        divisors,
        type=kernel_type(maps.dtype),
        vertical=maps.windows[0]._asdict(),
        horizontal=maps.windows[1]._asdict(),
        planes=maps.planes,
        channels=maps.channels,
        rows=maps.sizes[0],
        columns=maps.sizes[1],
        output_rows=maps.outputs[0],
        output_columns=maps.outputs[1],
        band_planes=method.band_planes,
        band_rows=method.band_rows,
        bands_per_task=ceil_div(bands, task_count(method.cycles, machine, threads)),
        windows_per_step=method.windows_per_step,
        row_divisors=len(maps.divisors[0]) if maps.divisors else 0,
        scatters=method.scatters,
        ahead=method.ahead * far,
    )


def plan_indexed(maps: Maps, machine: Machine, threads: int) -> tuple[int, ...]:
    """The arguments of `unpool_indices`. An index may name any pixel of its map, so tasks have whole maps."""
    pixels, outputs = math.prod(maps.sizes), math.prod(maps.outputs)
    cycles = maps.planes * maps.channels * (2 * outputs + pixels / 8)
    tasks = task_count(cycles, machine, threads)
    planes = even_part(
        maps.planes,
        ceil_div(maps.planes, tasks),
        4 if maps.channels < 8 and maps.planes >= 4 * threads else 1,
    )
    compensated = math.prod(map(min, map(covers, maps.windows), maps.outputs)) > _LONGEST_PLAIN_SUM
    sizes = maps.planes, maps.channels, pixels, outputs
    return machine.isa, kernel_type(maps.dtype), *sizes, planes, compensated, min(threads, tasks)
