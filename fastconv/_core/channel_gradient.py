"""Plans the kernel for gradients that stay within a channel: of depthwise convolution, and of pooling."""

from __future__ import annotations

from typing import NamedTuple

from fastconv._core.arrays import Shape
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import Window, ceil_div, even_part

Operation = kernels.ChannelOperation

_LONGEST_STRIDE = 8  # each phase has its own loop
_BAND_TILES, _SLICE_BANDS = 96, 32  # terms in each stage of a weight's sum
_TASKS = 16  # enough to share out evenly


class ChannelPlan(NamedTuple):
    kernel: kernels.ChannelGradientKernel
    slices: int
    useful_threads: int


def plan_by_channels(
    operation: kernels.ChannelOperation,
    shape: Shape,
    windows: tuple[Window, ...],
    channels_last: bool,
    itemsize: int,
    machine: Machine,
) -> ChannelPlan | None:
    """For dense arrays, of which the input is (N, C, H, W). None where the kernel does not suit them."""
    (images, channels, height, width), (down, across) = shape, windows
    lanes, tile = machine.vector_bytes // itemsize, machine.registers // 4
    row_tiles = ceil_div(ceil_div(width, across.stride), tile)
    overlap = ceil_div(down.kernel, down.phases) * ceil_div(across.kernel, across.phases)
    if (
        2 * channels < lanes
        or overlap > 128
        or any(w.stride > _LONGEST_STRIDE or max(w.before, w.after) >= w.span for w in windows)
        or height * width * max(channels if channels_last else 0, lanes) >= 2**31  # places have 32 bits
        or row_tiles > _BAND_TILES
    ):
        return None

    # Bands overlap by a window, so they are tall enough for that to matter little.
    largest = operation == Operation.largest
    copies = 0 if channels_last else 1 + largest
    row_bytes = machine.vector_bytes * (
        (width + 2 * across.span) / across.stride / down.stride + width * copies
    )
    least_rows = 4 * down.span
    if row_bytes * min(least_rows, height + 2 * down.span) > 4 * machine.l2_bytes:
        return None
    vectors, room = ceil_div(channels, lanes), machine.l2_bytes // 4
    block = even_part(vectors, int(room / row_bytes / min(least_rows, height))) if channels_last else 1
    if not channels_last:
        room = machine.l1_bytes * 2 // 3
    elif largest:  # it copies nothing
        block, room, least_rows = vectors, 16 * machine.l2_bytes, 2 * least_rows
    rows = max(int(room / row_bytes / block), least_rows)
    if operation == Operation.filter:
        rows = min(rows, _BAND_TILES // row_tiles * down.stride)
    threads = machine.threads_worth(images * vectors * height * width * (6 + overlap))
    blocks, wanted = ceil_div(vectors, block), min(_TASKS, threads)
    rows = even_part(height, min(rows, max(height * images * blocks // wanted, least_rows)))
    bands = images * ceil_div(height, rows)
    slice_bands = even_part(
        bands, min(_SLICE_BANDS, bands * blocks // wanted, 2**22 // (block * rows * width * overlap))
    )
    kernel = kernels.ChannelGradientKernel(
        machine.isa,
        operation=operation,
        vertical=down._asdict(),
        horizontal=across._asdict(),
        channels_last=channels_last,
        band_rows=rows,
        bands_per_slice=slice_bands,
        block_vectors=block,
    )
    return ChannelPlan(kernel, ceil_div(bands, slice_bands), threads)
