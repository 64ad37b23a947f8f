"""How each kernel for the gradients of pooling would cut its work, and what that would cost.

They cut the padded input into cells, one stride on a side. The windows that read a cell are its covers.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fastconv._core.arrays import Shape
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import Window, ceil_div, even_part

Kernel = kernels.UnpoolingMethod

_TASK_CYCLES = 10**6
_WALK_STEP_CYCLES = {(3, 2, 1): 18, (3, 1, 1): 9, (5, 1, 1): 18}  # by side, stride and dilation


class Maps(NamedTuple):
    """Dense (plane, row, column, channel) arrays, before and after pooling."""

    planes: int
    channels: int
    sizes: Shape
    outputs: Shape
    windows: tuple[Window, ...]
    dtype: np.dtype
    divisors: tuple[np.ndarray, ...] | None  # of means: for each row and for each column, to be multiplied


class Method(NamedTuple):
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


def cells(maps: Maps) -> list[int]:
    return [ceil_div(size + w.before, w.stride) for w, size in zip(maps.windows, maps.sizes, strict=True)]


def task_count(cycles: float, machine: Machine, threads: int) -> int:
    """Each element adds its shares in one order however the rows are cut, so this may follow the threads."""
    useful = min(threads, machine.threads_worth(2 * cycles))
    return max(
        1 if useful == 1 else min(4 * useful, machine.threads_worth(2 * cycles)), int(cycles / _TASK_CYCLES)
    )


def _by_blocks(maps: Maps, machine: Machine) -> Method | None:
    (down, across), (height, width), channels = maps.windows, maps.sizes, maps.channels
    lanes, largest = machine.vector_bytes // maps.dtype.itemsize, maps.divisors is None
    axes = zip(maps.windows, maps.sizes, maps.outputs, strict=True)
    if (
        not all(
            not w.before and w.kernel == w.span == w.stride and n == size // w.kernel for w, size, n in axes
        )
        or (largest and not 2 <= down.kernel == across.kernel <= 4)
        or (
            across.kernel > 4 and channels * maps.dtype.itemsize >= 1024
        )  # its stores would crowd a set of L1
        or (channels < lanes and machine.vector_bytes < 32)
        or 2.5 * channels < lanes < across.kernel * channels
    ):
        return None
    pixels = lanes // (across.kernel * channels) * across.kernel
    vectors = ceil_div(width, pixels) if pixels else width * ceil_div(channels, lanes)
    row, rows = width * channels, cells(maps)[0]
    band = max(machine.l1_bytes // (down.kernel * row * maps.dtype.itemsize), 1)
    # In long rows it fetches further along each, and in short ones the same place in a later window.
    ahead = 512 if row > 2048 else ceil_div(1024, down.kernel * row) * down.kernel * row
    cycles = maps.planes * height * (vectors + 1) * (1.5 + 2 * largest)
    if largest and down.kernel == 2 and height % 2 == width % 2 == 0 and 2 * row <= lanes:
        cycles /= 2 * (lanes // (2 * row))  # so many rows share a vector
    return Method(
        cycles, Kernel.blocks, False, even_part(maps.planes, band // rows), even_part(rows, band), 0, ahead
    )


def by_strips(maps: Maps, machine: Machine) -> Method | None:
    (down, across), (height, width), channels = maps.windows, maps.sizes, maps.channels
    itemsize, largest = maps.dtype.itemsize, maps.divisors is None
    lanes, rows = machine.vector_bytes // itemsize, cells(maps)[0]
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
    return Method(
        maps.planes * rows * (search + gather), Kernel.strips, largest, planes, band, per_step, ahead
    )


def _by_pixels(maps: Maps, machine: Machine, threads: int) -> Method | None:
    (down, across), (height, width), (rows, columns) = maps.windows, maps.sizes, cells(maps)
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
        band = ceil_div(rows * blocks, task_count(blocks * cycles, machine, threads))
    # Each band stages the windows above it again, so it is tall unless that leaves a thread idle.
    tall = max(min(12 * (covers(down) - 1), ceil_div(rows * blocks, threads)), 4 * (covers(down) - 1))
    band = even_part(rows, max(band, 4 * (covers(down) - 1) if transposes else tall))
    return Method(blocks * cycles, Kernel.pixels, largest, planes, band, 0, ahead)


def _by_maps(maps: Maps, machine: Machine) -> Method | None:
    lanes, size, outputs = (
        machine.vector_bytes // maps.dtype.itemsize,
        math.prod(maps.sizes),
        math.prod(maps.outputs),
    )
    if (
        maps.divisors is None
        or maps.channels > 1
        or outputs >= 2 * lanes
        or size > 16 * lanes
        or machine.vector_bytes < 32
    ):
        return None
    together = max(min(lanes // outputs, 4 * lanes // size), 1)
    terms = ceil_div(together * size, lanes) * math.prod(map(covers, maps.windows))
    cycles = ceil_div(maps.planes, together) * (4 + terms * (0.7 if machine.vector_bytes == 64 else 2))
    band = even_part(maps.planes, ceil_div(1 << 13, size), together)
    return Method(cycles, Kernel.maps, False, band, cells(maps)[0], together * outputs, 0)


def _walk_cycles(maps: Maps, rows: int) -> float:
    """Of a walk down so many rows of cells."""
    down = maps.windows[0]
    return (rows + covers(down) - 1) * _WALK_STEP_CYCLES[down[:3]]


def _walk_by_strips(maps: Maps, machine: Machine) -> Method | None:
    (down, across), (height, width), channels = maps.windows, maps.sizes, maps.channels
    lanes, rows = machine.vector_bytes // maps.dtype.itemsize, cells(maps)[0]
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
    return Method(cycles, Kernel.strips, False, planes, band, per_step, ahead)


def _walk_by_pixels(maps: Maps, machine: Machine) -> Method | None:
    (down, across), (height, width), rows = maps.windows, maps.sizes, cells(maps)[0]
    lanes = machine.vector_bytes // maps.dtype.itemsize
    band = even_part(rows, 12 * (covers(down) - 1))
    cycles = (maps.outputs[1] + 1) * _walk_cycles(maps, rows)
    if maps.channels == 1:  # a vector of maps at a time
        if machine.vector_bytes * width * band * down.stride > 2 * machine.l2_bytes:
            return None
        cycles = ceil_div(maps.planes, lanes) * (cycles + 8 * (height * width + lanes))
        return Method(cycles, Kernel.pixels, False, lanes, band, 0, 0)
    pixel_step = across.stride * maps.channels
    along_rows = down.stride > 1 and width * maps.channels * maps.dtype.itemsize > 6 << 10  # as in the kernel
    ahead = ceil_div(512 if along_rows else 128, pixel_step) * pixel_step
    return Method(
        maps.planes * ceil_div(maps.channels, lanes) * cycles, Kernel.pixels, False, 1, band, 0, ahead
    )


def offers(maps: Maps, long: Maps, machine: Machine, threads: int) -> list[tuple[Method, Maps]]:
    """Each method that suits, with the maps as it takes them. `long` has the same windows on longer rows."""
    methods = [_by_pixels(maps, machine, threads), _by_maps(maps, machine)]
    if _walks(maps):
        methods += _walk_by_strips(maps, machine), _walk_by_pixels(maps, machine)
    along_rows = _by_blocks(long, machine) or by_strips(long, machine)
    found = [(along_rows, long)] if along_rows else []
    return found + [(method, maps) for method in methods if method]
