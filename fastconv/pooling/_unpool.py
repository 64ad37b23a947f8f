"""Plans the kernels that are made for the gradients of pooling. Their arrays are dense.

They cut the padded input into cells, one stride on a side. The windows that read a cell are its covers.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fastconv._core.arrays import Shape
from fastconv._core.dtypes import kernel_type
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import POINT, Window, ceil_div, even_part

Kernel = kernels.UnpoolingMethod

_MOST_COVERS = 32  # along an axis
_LONGEST = 1 << 11  # of a span or a stride
_TASK_CYCLES = 10**6
_WALK_STEP_CYCLES = {(3, 2, 1): 18, (3, 1, 1): 9, (5, 1, 1): 18}  # by side, stride and dilation
_LANES = 16  # the most that a kernel loads at once


class Maps(NamedTuple):
    """Dense (plane, row, column, channel) arrays, before and after pooling."""

    planes: int
    channels: int
    sizes: Shape
    outputs: Shape
    windows: tuple[Window, ...]
    dtype: np.dtype
    divisors: tuple[np.ndarray, ...] | None  # of means: for each row and for each column, to be multiplied


class _Method(NamedTuple):
    cycles: float
    kernel: kernels.UnpoolingMethod
    scatters: bool
    band_planes: int
    band_rows: int
    windows_per_step: int
    ahead: int


def covers(window: Window) -> int:
    return ceil_div(window.span, window.stride)


def _walks(maps: Maps) -> bool:
    """Whether these are maxima, and the kernels have code for just their window."""
    down, across = (window[:3] for window in maps.windows)
    known = down == across and down in _WALK_STEP_CYCLES
    return known and maps.divisors is None and all(w.before <= w.kernel // 2 for w in maps.windows)


def _cells(maps: Maps) -> list[int]:
    return [ceil_div(size + w.before, w.stride) for w, size in zip(maps.windows, maps.sizes, strict=True)]


def _tasks(cycles: float, machine: Machine, threads: int) -> int:
    """Each element adds its shares in one order however the rows are cut, so this may follow the threads."""
    useful = min(threads, machine.threads_worth(2 * cycles))
    return max(
        1 if useful == 1 else min(4 * useful, machine.threads_worth(2 * cycles)), int(cycles / _TASK_CYCLES)
    )


def _by_blocks(maps: Maps, machine: Machine) -> _Method | None:
    (down, across), (height, width), channels = maps.windows, maps.sizes, maps.channels
    lanes, largest = machine.vector_bytes // maps.dtype.itemsize, maps.divisors is None
    axes = zip(maps.windows, maps.sizes, maps.outputs, strict=True)
    if (
        not all(
            not w.before and w.kernel == w.span == w.stride and n == size // w.kernel for w, size, n in axes
        )
        or (largest and not down.kernel == across.kernel == 2)
        or (
            across.kernel > 4 and channels * maps.dtype.itemsize >= 1024
        )  # its stores would crowd a set of L1
        or (channels < lanes and (across.kernel * channels > lanes or machine.vector_bytes < 32))
    ):
        return None
    pixels = lanes // (across.kernel * channels) * across.kernel
    vectors = ceil_div(width, pixels) if pixels else width * ceil_div(channels, lanes)
    row, rows = width * channels, _cells(maps)[0]
    band = max(machine.l1_bytes // (down.kernel * row * maps.dtype.itemsize), 1)
    # In long rows it fetches further along each, and in short ones the same place in a later window.
    ahead = 512 if row > 2048 else ceil_div(1024, down.kernel * row) * down.kernel * row
    cycles = maps.planes * height * (vectors + 1) * (1.5 + 2 * largest)
    return _Method(
        cycles, Kernel.blocks, False, even_part(maps.planes, band // rows), even_part(rows, band), 0, ahead
    )


def _by_strips(maps: Maps, machine: Machine) -> _Method | None:
    (down, across), (height, width), channels = maps.windows, maps.sizes, maps.channels
    itemsize, largest = maps.dtype.itemsize, maps.divisors is None
    lanes, rows = machine.vector_bytes // itemsize, _cells(maps)[0]
    pixels = lanes // channels
    per_step = min(Window(across.kernel, across.stride).outputs(2 * lanes // channels), pixels)
    if (
        machine.vector_bytes < 32  # narrower vectors have no quick permutation
        or pixels < 1
        or across.dilation > 1
        or (largest and per_step < 1)
        or width * channels * itemsize * covers(down) > machine.l2_bytes
    ):
        return None
    per_step = even_part(maps.outputs[1], max(per_step, 1))
    vectors = ceil_div(min(across.reach(per_step), width) * channels, lanes)
    search = largest * ceil_div(maps.outputs[1], per_step) * (vectors * down.kernel + 2 * across.kernel + 2)
    gather = ceil_div(width, pixels) * (down.stride + (down.kernel / 2 + 1) * covers(across)) + 3
    step = down.stride * width * channels
    band = max(
        machine.l1_bytes // 4 // (step * itemsize),
        8 * (covers(down) - 1),
        16 // down.stride * (not largest),
        1,
    )
    band = min(band, max(machine.l2_bytes // 4 // (step * itemsize), 2 * covers(down) - 1))
    planes, band = even_part(maps.planes, band // rows), even_part(rows, band)
    ahead = min(planes * min(band * step, height * width * channels), 1 << 15)
    return _Method(
        maps.planes * rows * (search + gather), Kernel.strips, largest, planes, band, per_step, ahead
    )


def _by_pixels(maps: Maps, machine: Machine, threads: int) -> _Method | None:
    (down, across), (height, width), (rows, columns) = maps.windows, maps.sizes, _cells(maps)
    lanes, largest = machine.vector_bytes // maps.dtype.itemsize, maps.divisors is None
    transposes, vectors = maps.channels == 1, ceil_div(maps.channels, lanes)
    line_bytes = machine.vector_bytes * (
        2 * vectors * columns * covers(down) + transposes * width * down.span
    )
    if line_bytes > 8 * machine.l2_bytes:
        return None
    taps = down.kernel * across.kernel
    cycles = vectors * (math.prod(maps.outputs) * (taps * (0.5 + 2 * largest) + 6) + 2 * height * width)
    if transposes:  # a vector of maps at a time
        blocks, planes, ahead = ceil_div(maps.planes, lanes), lanes, 0
        cycles += (3 + 4 * largest) * (height * width + lanes)
        band = machine.l1_bytes // 3 // (machine.vector_bytes * width * down.stride)
    else:
        blocks, planes = maps.planes, 1
        pixel_step = across.stride * maps.channels
        ahead = min(ceil_div(256, pixel_step) * pixel_step, 1 << 15)
        band = ceil_div(rows * blocks, _tasks(blocks * cycles, machine, threads))
    # Each band stages the windows above it again, so it is tall unless that leaves a thread idle.
    tall = max(min(12 * (covers(down) - 1), ceil_div(rows * blocks, threads)), 4 * (covers(down) - 1))
    band = even_part(rows, max(band, 4 * (covers(down) - 1) if transposes else tall))
    return _Method(blocks * cycles, Kernel.pixels, largest, planes, band, 0, ahead)


def _walk_cycles(maps: Maps, rows: int) -> float:
    """Of a walk down so many rows of cells."""
    down = maps.windows[0]
    return (rows + covers(down) - 1) * _WALK_STEP_CYCLES[down[:3]]


def _walk_by_strips(maps: Maps, machine: Machine) -> _Method | None:
    (down, across), (height, width), channels = maps.windows, maps.sizes, maps.channels
    lanes, rows = machine.vector_bytes // maps.dtype.itemsize, _cells(maps)[0]
    per_step = min(
        Window(across.kernel, across.stride).outputs(2 * (lanes // channels)), (lanes - 1) // channels
    )
    fresh = per_step - covers(across) + 1  # the others reach the strip before, too
    if machine.vector_bytes < 32 or fresh < 1:
        return None
    strips = 1 + ceil_div(max(maps.outputs[1] - per_step, 0), fresh)
    step = down.stride * width * channels
    band = max(machine.l1_bytes // 4 // (step * maps.dtype.itemsize), 16 * (covers(down) - 1))
    planes, band = even_part(maps.planes, band // rows), even_part(rows, band)
    ahead = min(planes * min(band * step, height * width * channels), 1 << 15)
    cycles = maps.planes * strips * _walk_cycles(maps, rows)
    return _Method(cycles, Kernel.strips, False, planes, band, per_step, ahead)


def _walk_by_pixels(maps: Maps, machine: Machine) -> _Method | None:
    (down, across), (height, width), (rows, columns) = maps.windows, maps.sizes, _cells(maps)
    lanes = machine.vector_bytes // maps.dtype.itemsize
    band = even_part(rows, 12 * (covers(down) - 1))
    cycles = columns * _walk_cycles(maps, rows)
    if maps.channels == 1:  # a vector of maps at a time
        if machine.vector_bytes * width * band * down.stride > 2 * machine.l2_bytes:
            return None
        cycles = ceil_div(maps.planes, lanes) * (cycles + 8 * (height * width + lanes))
        return _Method(cycles, Kernel.pixels, False, lanes, band, 0, 0)
    pixel_step = across.stride * maps.channels
    along_rows = down.stride > 1 and width * maps.channels * maps.dtype.itemsize > 6 << 10  # as in the kernel
    ahead = ceil_div(512 if along_rows else 128, pixel_step) * pixel_step
    return _Method(
        maps.planes * ceil_div(maps.channels, lanes) * cycles, Kernel.pixels, False, 1, band, 0, ahead
    )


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
    """None where neither kernel suits the windows."""
    if not _suits(maps):
        return None
    tall = _as_one_plane(_with_long_rows(maps))
    along_rows = _by_blocks(tall, machine) or _by_strips(tall, machine)
    offers: tuple[tuple[_Method | None, Maps], ...] = (
        (along_rows, tall),
        (_by_pixels(maps, machine, threads), maps),
    )
    if _walks(maps):
        offers += (_walk_by_strips(maps, machine), maps), (_walk_by_pixels(maps, machine), maps)
    found = [(method, shaped) for method, shaped in offers if method]
    if not found:
        return None
    method, maps = min(found, key=lambda offer: offer[0].cycles)
    divisors = None
    if maps.divisors is not None:
        rows, columns = maps.divisors
        parts = rows, columns.repeat(maps.channels if method.kernel == Kernel.strips else 1), np.ones(_LANES)
        divisors = np.concatenate(parts, dtype=maps.dtype)
    far = maps.planes * maps.channels * math.prod(maps.sizes) * maps.dtype.itemsize > machine.l3_bytes // 16
    bands = ceil_div(maps.planes, method.band_planes) * ceil_div(_cells(maps)[0], method.band_rows)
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
        bands_per_task=ceil_div(bands, _tasks(method.cycles, machine, threads)),
        windows_per_step=method.windows_per_step,
        row_divisors=len(maps.divisors[0]) if maps.divisors else 0,
        scatters=method.scatters,
        ahead=method.ahead * far,
    )


def plan_indexed(maps: Maps, machine: Machine, threads: int) -> tuple[int, ...]:
    """The arguments of `unpool_indices`. An index may name any pixel of its map, so tasks have whole maps."""
    pixels, outputs = math.prod(maps.sizes), math.prod(maps.outputs)
    cycles = maps.planes * maps.channels * (2 * outputs + pixels / 8)
    tasks = _tasks(cycles, machine, threads)
    planes = even_part(
        maps.planes,
        ceil_div(maps.planes, tasks),
        4 if maps.channels < 8 and maps.planes >= 4 * threads else 1,
    )
    # Threads that share a pixel's cache line would take it from each other.
    parts = max(min(min(threads, tasks) // maps.planes, maps.channels // (4 * _LANES)), 1)
    channels = even_part(maps.channels, ceil_div(maps.channels, parts), _LANES)
    sizes = maps.planes, maps.channels, pixels, outputs
    return machine.isa, kernel_type(maps.dtype), *sizes, planes, channels, min(threads, tasks)
