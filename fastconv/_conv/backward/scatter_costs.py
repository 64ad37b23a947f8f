"""Prices the kernels of scatter.py against each other, and against the forward engine."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from fastconv._core.arrays import Shape
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import Window, ceil_div, even_part

Method = kernels.InputMethod

_SUM_TERMS = 128  # the kernels add this many filters in registers, and may add this many such sums in memory


class Scatter(NamedTuple):
    cost: float  # in vector multiplications
    method: kernels.InputMethod
    task_size: int
    useful_threads: int
    channel_parts: int = 1


class _Sizes(NamedTuple):
    """A problem as the cost estimates see it. Filters and channels are those of one group."""

    images: int
    groups: int
    filters: int
    channels: int
    outputs: Shape
    inputs: Shape
    windows: tuple[Window, ...]
    itemsize: int
    machine: Machine

    @property
    def lanes(self) -> int:
        return self.machine.vector_bytes // self.itemsize

    @property
    def area(self) -> int:
        return self.windows[0].kernel * self.windows[1].kernel

    @property
    def overlap(self) -> int:
        """The most outputs that read one input."""
        return math.prod(
            min(n, ceil_div(w.kernel, w.phases)) for w, n in zip(self.windows, self.outputs, strict=True)
        )

    @property
    def dx_bytes(self) -> int:
        """A task adds to its part of dx again and again, in L2."""
        return self.machine.l2_bytes * 5 // 16

    @property
    def far_bytes(self) -> int:
        """It reads dy and the weights in order, and they may lie in L3."""
        return self.machine.l3_bytes // 8


def _forward_cost(s: _Sizes, channels_last: bool, reused: bool) -> float:
    down, across = s.windows
    phases = down.phases * across.phases
    vectors = min(  # with channels, groups or images in the lanes
        s.images * s.groups * ceil_div(s.channels, s.lanes),
        s.images * ceil_div(s.groups, s.lanes) * s.channels,
        ceil_div(s.images, s.lanes) * s.groups * s.channels,
    )
    products = s.filters * s.area / (down.stride * across.stride)
    if s.area >= 4 * phases and min(s.channels, s.filters) >= s.lanes:
        # Winograd or the FFT, whose tiles the phases of a tiny map do not fill.
        products /= 1.3 if phases > 1 and math.prod(s.outputs) <= 25 else 2
    merged = down.stride == across.stride == 2
    along = across if s.inputs[1] > 1 else down
    store = 12 if along.stride == 1 or channels_last else 48 if merged else 96
    # Filters for one call are swapped, surveyed and packed, each in a pass that threads share poorly.
    preparation = (0.7 if reused else 10) * s.groups * s.filters * s.channels * s.area
    calls = phases * s.machine.cycles_worth_a_thread * (0.6 if reused else 1.15)
    return 1.15 * vectors * math.prod(s.inputs) * (products + store) + preparation + calls


def _by_images(s: _Sizes) -> Scatter | None:
    pixels, cells = math.prod(s.outputs), math.prod(s.inputs)
    plane_bytes = s.machine.vector_bytes * math.prod(map(Window.padded, s.windows, s.inputs, s.outputs))
    if (
        plane_bytes > s.dx_bytes
        or s.filters * pixels * s.machine.vector_bytes > s.far_bytes
        or s.overlap * ceil_div(s.filters, _SUM_TERMS) > _SUM_TERMS
    ):
        return None
    blocks = ceil_div(s.images, s.lanes) * s.groups
    transposed = s.filters * pixels + s.channels * cells
    cost = blocks * (pixels * s.channels * s.area * (s.filters + 4) + 12 * transposed)
    threads = s.machine.threads_worth(cost)
    ranges = ceil_div(min(threads, 4), blocks)
    channels = even_part(s.channels, min(s.dx_bytes // plane_bytes, ceil_div(s.channels, ranges)))
    return Scatter(cost, Method.by_images, channels, threads)


def _by_rows(s: _Sizes) -> Scatter | None:
    (down, across), stride = s.windows, s.windows[0].stride
    taps, (height, width), planes = s.channels * s.area, s.outputs, s.images * s.groups
    patch_width = min(across.kernel * width, across.reach(width + 1))
    row_bytes, halo = s.channels * (patch_width + s.lanes) * s.itemsize, down.span - 1
    if (
        s.overlap > _SUM_TERMS
        or s.filters > 32 * _SUM_TERMS
        or 4 * taps * s.machine.vector_bytes > s.dx_bytes
        or row_bytes > s.far_bytes
    ):
        return None
    row_cost = (
        taps * (width * (s.filters + 4) / s.lanes + 8 * ceil_div(width, s.lanes))
        + 4 * s.filters * width / s.lanes
    )
    # Bands are cut to share out the work, but not so thin that their overlap takes over.
    rows = min(
        s.dx_bytes // row_bytes,
        ceil_div(s.inputs[0], ceil_div(8, planes)),
        int(s.machine.longest_task_cycles * stride / row_cost),
    )
    rows = even_part(s.inputs[0], max(rows, 4 * halo))
    bands = ceil_div(s.inputs[0], rows)
    multiplied = height + (bands - 1) * min(height, halo / stride) + bands * 2 * s.lanes / width
    cost = planes * (multiplied * row_cost + 4 * s.channels * math.prod(s.inputs))
    if rows * row_bytes > 4 * s.far_bytes or cost > 4 * s.machine.longest_task_cycles * planes * bands:
        return None
    return Scatter(cost, Method.by_rows, rows, s.machine.threads_worth(cost))


def _by_phases(s: _Sizes) -> Scatter | None:
    (down, across), machine = s.windows, s.machine
    phases, most = down.stride * across.stride, machine.registers * 3 // 16
    height, width = (ceil_div(size, window.stride) for size, window in zip(s.inputs, s.windows, strict=True))
    halo, margin = (ceil_div(window.span - 1, window.stride) for window in s.windows)
    pitch = max(
        width, s.outputs[1] + ceil_div(max(across.span - 1 - across.before, across.after), across.stride)
    )
    row_bytes = pitch * s.itemsize
    room = min(machine.l2_bytes * 3 // 8 // s.filters - halo * row_bytes, machine.l1_bytes // (phases * most))
    overlap = ceil_div(down.kernel, down.phases) * ceil_div(across.kernel, across.phases)
    # At stride 1, or with many taps in a phase, the forward engine's transforms win.
    if (
        phases == 1
        or max(down.stride, across.stride) > 16
        or overlap > 36
        or s.filters * overlap > _SUM_TERMS**2
    ):
        return None
    if (s.filters * (halo + 1) + phases * most) * (pitch + margin) * s.itemsize > s.far_bytes:
        return None
    tiles = ceil_div(s.channels, most)
    # A vector that straddles two lines takes as long to load as two multiplications.
    step = s.filters * s.area * max(s.channels, 2.5 * tiles) + 8 * s.channels * down.phases * across.phases

    def band_cost(rows: int) -> float:
        copy = 6 * s.filters * (rows + halo) * ceil_div(s.outputs[1], s.lanes)
        return (ceil_div(rows * pitch, s.lanes) + 0.3) * step + copy

    def cost_with(rows: int) -> float:
        return height // rows * band_cost(rows) + (height % rows and band_cost(height % rows))

    longest = min(
        max(room // row_bytes, 2 * halo, 1), height, max(s.far_bytes // (s.filters * row_bytes) - halo, 1)
    )
    rows = min(range(longest, max(longest // 2, longest - 8), -1), key=cost_with)
    merge = s.channels * s.inputs[0] * ceil_div(s.inputs[1], s.lanes) * (6 + 2 * across.phases)
    cost = s.images * s.groups * (cost_with(rows) + merge) + 3 * s.groups * s.filters * s.channels * s.area
    threads, bands = machine.threads_worth(cost), s.images * s.groups * ceil_div(height, rows)
    parts = max(ceil_div(min(threads, 32), bands), int(8 * cost / bands / machine.longest_task_cycles))
    return Scatter(cost, Method.by_phases, rows, threads, min(parts, tiles))


def _by_channels(s: _Sizes, channels_last: bool) -> Scatter | None:
    (down, across), (height, width), machine = s.windows, s.inputs, s.machine
    all_vectors = ceil_div(s.channels, s.lanes)
    vectors = even_part(all_vectors, min(8 // s.area, machine.tile_columns))
    row_bytes = vectors * machine.vector_bytes * across.padded(width, s.outputs[1])
    read_bytes = s.filters * s.outputs[1] * s.itemsize / down.stride  # of dy, for each row of dx
    halo = max(down.span - down.stride, 0)
    parts = ceil_div(all_vectors, vectors)
    # Bands are cut to share out the work, but not so thin that their overlap takes over.
    threads = machine.threads_worth(s.images * all_vectors * math.prod(s.outputs) * s.area * s.filters)
    shared = ceil_div(s.images * height, ceil_div(min(threads, 4), parts * s.groups))
    rows = max(min(int(machine.l2_bytes / 2 / (row_bytes + read_bytes)), shared), 6 * halo, down.stride)
    if rows < height:
        rows = even_part(height, rows, down.stride)
    else:
        rows = height * even_part(s.images, rows // height)
    if (
        2 * s.channels < s.lanes
        or (rows + 2 * down.span * ceil_div(rows, height)) * row_bytes > s.far_bytes
        or s.filters * s.area * vectors * machine.vector_bytes > 2 * s.far_bytes
        or s.overlap * ceil_div(s.filters, _SUM_TERMS) > _SUM_TERMS
    ):
        return None
    bands = ceil_div(height, rows)
    pixels = s.images * s.outputs[1] * (s.outputs[0] + (bands - 1) * (down.span - 1) // down.stride)
    products = pixels * s.area * (1.1 * s.filters + 7 * ceil_div(s.filters, _SUM_TERMS))
    packing = s.filters * (13 * s.area + (7 if s.area == 1 else 76 * ceil_div(s.area, s.lanes)))
    cost = s.groups * all_vectors * (products + packing + 17 * s.images * height * width)
    if (read := s.images * s.filters * math.prod(s.outputs)) * s.itemsize > machine.l2_bytes // 2:
        cost += s.groups * parts * read * (0.13 if channels_last else 0.35)
    if vectors * products * rows > machine.longest_task_cycles * s.images * height:
        return None
    return Scatter(cost, Method.by_channels, rows, machine.threads_worth(cost), parts)


@functools.lru_cache(maxsize=256)
def plan_scatter(
    dy_shape: Shape,
    dx_shape: Shape,
    windows: tuple[Window, ...],
    groups: int,
    itemsize: int,
    machine: Machine,
    channels_last: bool = False,
    activated: bool = False,
    reused: bool = False,
) -> Scatter | None:
    """The cheaper scattering kernel, or None where the forward engine is cheaper still."""
    counts = dy_shape[0], groups, dy_shape[1] // groups, dx_shape[1] // groups
    sizes = _Sizes(*counts, dy_shape[2:], dx_shape[2:], windows, itemsize, machine)
    by_phases = None if channels_last else _by_phases(sizes)
    light = sizes.filters * sizes.channels * sizes.area * itemsize <= sizes.far_bytes
    by_images, by_rows = (_by_images(sizes), _by_rows(sizes)) if light else (None, None)
    if by_images and channels_last:  # NumPy transposes both arrays, a value at a time
        by_images = by_images._replace(cost=by_images.cost + 4 * (math.prod(dy_shape) + math.prod(dx_shape)))
    if by_rows and channels_last:
        by_rows = by_rows._replace(cost=by_rows.cost + 3 * math.prod(dx_shape))
    # Only the last can apply an activation, and the others need rows.
    plain = () if activated or dx_shape[3] == 1 < dx_shape[2] else (by_images, by_rows, by_phases)
    best = min(filter(None, (*plain, _by_channels(sizes, channels_last))), default=None)
    return best if best and best.cost < _forward_cost(sizes, channels_last, reused) else None
