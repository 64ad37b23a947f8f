"""The schedules of direct sums: on packed patches, and in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

from fastconv._conv.job import Job
from fastconv._conv.layer.cuts import Cut, cut, patch_length
from fastconv._conv.layer.schedules import Schedule, longest_pieces, most_wave_bytes
from fastconv._core.machine import LINE_BYTES, Machine
from fastconv._core.window import ceil_div, even_part

TASK_CYCLES = 400_000  # short enough to share out evenly, long enough to hide the hand-over
_DIRECT_BATCH = 120  # pixels: whole register tiles of every height, whose sums stay in L1
_SHALLOW_BATCH = 96  # the same, where a sum has few steps and its pointers take room too
_LARGEST_DIRECT_UNIT = (8, 256, 2048)  # outputs; whole rows make the best stores
_MOST_UNIT_PIXELS = 4096  # a pooled unit's totals stay in L2
_MOST_UNPACKED_CHANNELS, _LONGEST_UNPACKED_STRIDE = 64, 64
_MOST_MIXED_FILTERS = 100  # more fill the lanes well enough themselves


def _patch_bytes(machine: Machine) -> int:
    """The direct algorithm's packed input shares L2 with a panel of filters."""
    return machine.l2_bytes // 4


def _has_far_result(job: Job) -> bool:
    return job.output_values * job.itemsize > 4 * job.machine.l2_bytes


def _direct_extents(job: Job, pixel_cycles: float, packed_bytes: Callable[[list[int]], int]) -> list[int]:
    """Halve the depth, then the height, until a unit is a fair task."""
    machine, extents = job.machine, list(map(min, job.outputs, _LARGEST_DIRECT_UNIT))
    while (pixels := math.prod(extents)) > 1:
        cycles, size = pixels * pixel_cycles, packed_bytes(extents)
        roomy = size > _patch_bytes(machine) or cycles > TASK_CYCLES or pixels > _MOST_UNIT_PIXELS
        fits = size < most_wave_bytes(machine)
        if fits and cycles < machine.longest_task_cycles and not (roomy and pixels > 2 * _DIRECT_BATCH):
            break
        mostly_halo = extents[1] < 2 * job.windows[1].kernel and extents[2] > (128 if fits else extents[1])
        axis = 0 if extents[0] > 1 else 2 if mostly_halo or extents[1] == 1 else 1
        extents[axis] = ceil_div(extents[axis], 2)
    return extents


def _pixel_strip(job: Job, cuts: tuple[Cut, ...], batch: int) -> int:
    width = even_part(cuts[2].extent, batch)
    rows, window = batch // width, job.regions[1].stride
    return width * (rows - rows % window if 1 < window <= rows else even_part(cuts[1].extent, rows))


def patch_lengths(job: Job, extents: Iterable[int]) -> list[int]:
    """A patch leaves out what a common factor of stride and dilation passes over, but along a dense row."""
    steps = [math.gcd(window.stride, window.dilation) for window in job.windows]
    steps[2] = steps[2] if job.options.channels_last else 1
    return list(map(patch_length, job.windows, extents, steps))


def _most_unpacked(job: Job) -> int:
    """A copy repays itself by its long runs if the input is far, and by its spacing if channels are many."""
    plain = not any(w.before or w.after > 0 or w.stride > _LONGEST_UNPACKED_STRIDE for w in job.windows)
    return (
        job.machine.l3_bytes // 3 // job.itemsize if plain and job.channels <= _MOST_UNPACKED_CHANNELS else 0
    )


def on_patches(job: Job, lanes: str) -> Schedule:
    machine, batch = job.machine, _DIRECT_BATCH
    blocks = ceil_div(job.filters, job.lanes) if lanes == "filters" else job.filters
    sets = ceil_div(job.groups, job.lanes) if lanes == "groups" else job.groups
    images = (ceil_div(job.images, job.lanes) if lanes == "images" else job.images) or 1
    columns = even_part(blocks, machine.tile_columns)
    pixel_bytes = job.channels * (job.itemsize if lanes == "filters" else machine.vector_bytes)
    pixel_cycles = (job.taps / 2 + 4) * columns

    extents = _direct_extents(
        job, pixel_cycles, lambda tried: pixel_bytes * math.prod(patch_lengths(job, tried))
    )
    deep, down, across = cuts = tuple(map(cut, job.regions, extents, longest_pieces(job), (True,) * 3))
    extents = [deep.extent, down.extent, across.extent]
    pixels, units = math.prod(extents), images * deep.units * down.units * across.units
    patch_bytes = pixel_bytes * math.prod(patch_lengths(job, extents))
    share = min(_patch_bytes(machine) // patch_bytes, int(TASK_CYCLES / 8 / (pixels * pixel_cycles)))
    wave = max(share, min(ceil_div(batch, pixels), most_wave_bytes(machine) // patch_bytes), 1)
    strip = _pixel_strip(job, cuts, batch)
    return Schedule(
        "direct",
        lanes,
        cuts,
        sets,
        blocks,
        images,
        units,
        columns,
        min(wave, units),
        strip,
        batch,
        most_unpacked=_most_unpacked(job) if lanes == "filters" else 0,
        prefetch=_has_far_result(job),
    )


def copied_pixels(job: Job, extents: Iterable[int]) -> int:
    """The input under a unit, without padding."""
    (deep, down, across), (depth, height, width) = job.windows, extents
    lengths = patch_length(deep, depth), patch_length(down, height), across.reach(width)
    return math.prod(map(min, job.sizes, lengths))


def _grow_over_halo(job: Job, extents: list[int], pixel_bytes: int, pixel_cycles: float) -> None:
    """Under a wide dilation a small unit copies nearly as much as a large one, and soon more than it sums."""
    for axis in 2, 1, 0:
        while extents[axis] < job.outputs[axis] and not job.options.pool:
            larger = [*extents[:axis], min(2 * extents[axis], job.outputs[axis]), *extents[axis + 1 :]]
            copied, cycles = pixel_bytes * copied_pixels(job, extents), math.prod(extents) * pixel_cycles
            room = min(1.6 * copied, most_wave_bytes(job.machine))
            if copied < cycles or pixel_bytes * copied_pixels(job, larger) > room:
                break
            extents[axis] = larger[axis]


def _is_upright(job: Job) -> bool:
    """A register tile that spans the edge of wide padding cannot skip it. Narrow units have fewer such."""
    across = job.windows[2]
    return 1 < job.outputs[1] <= _DIRECT_BATCH and across.before > 2 * across.stride and job.channels >= 64


def _is_mostly_filters(job: Job, pixel_cycles: float) -> bool:
    """Then each panel takes all the input in turn, and its filters are packed into the cache as it goes."""
    machine, input_bytes = job.machine, job.input_values * job.itemsize
    task_cycles = job.images * math.prod(job.outputs) * pixel_cycles
    return (
        job.options.channels_last
        and not job.reused
        and job.filters * job.taps * job.itemsize > max(input_bytes, machine.l2_bytes)
        and input_bytes < machine.l3_bytes / 2
        and task_cycles < machine.longest_task_cycles
    )


def in_place(job: Job, lanes: str, joined_taps: bool = False) -> Schedule:
    machine, blocks, sets, images = job.machine, ceil_div(job.filters, job.lanes), job.groups, job.images or 1
    columns = even_part(blocks, machine.tile_columns) if lanes == "filters" else 1
    batch = _DIRECT_BATCH if lanes in ("filters", "mixed") else _SHALLOW_BATCH * (3 if job.filters < 3 else 1)
    pixel_cycles = (
        (job.taps / 2 + 4) * columns * (min(job.filters / job.lanes, 1) if lanes == "channels" else 1)
    )
    if job.options.channels_last:
        # Every set and panel reads the same lines of input and of output, while they are still in L2.
        spacing = math.prod([min(window.stride, window.kernel) for window in job.windows])
        pixel_bytes = job.groups * (job.channels * spacing + job.filters) * job.itemsize
        most = min(_patch_bytes(machine) / pixel_bytes, TASK_CYCLES / pixel_cycles, _MOST_UNIT_PIXELS)
        most = max(most, min(batch, machine.longest_task_cycles / pixel_cycles), 1)
        extents = list(job.outputs)
        for first, axis in enumerate(order := (0, 2, 1) if _is_upright(job) else (0, 1, 2)):
            rest = math.prod([extents[later] for later in order[first + 1 :]])
            extents[axis] = max(1, min(extents[axis], int(most / rest)))
    else:
        pixel_bytes = max(job.channels * job.itemsize, LINE_BYTES)
        extents = _direct_extents(job, pixel_cycles, lambda tried: pixel_bytes * copied_pixels(job, tried))
        _grow_over_halo(job, extents, pixel_bytes, pixel_cycles)
        most = math.prod(extents) * min(
            _patch_bytes(machine) // (pixel_bytes * copied_pixels(job, extents)), 8
        )
    deep, down, across = cuts = tuple(map(cut, job.regions, extents, longest_pieces(job), (True,) * 3))
    units = images * deep.units * down.units * across.units
    wave = max(1, min(int(most) // (deep.extent * down.extent * across.extent), units))
    if _is_mostly_filters(job, pixel_cycles):
        wave = units
    strip = _pixel_strip(job, cuts, batch)
    return Schedule(
        "direct",
        lanes,
        cuts,
        sets,
        blocks,
        images,
        units,
        columns,
        wave,
        strip,
        batch,
        in_place=True,
        joined_taps=joined_taps,
        prefetch=_has_far_result(job),
    )


def with_mixed_tail(job: Job, schedule: Schedule) -> Iterator[Schedule]:
    """The same schedule, if its last block leaves so many lanes empty that mixed ones could be quicker."""
    few, tail = min(job.machine.tile_columns, job.lanes), job.filters % job.lanes
    if schedule.lanes == "filters" and schedule.blocks > 1 and 0 < tail <= job.lanes - job.lanes // few:
        columns = even_part(schedule.blocks - 1, job.machine.tile_columns)
        yield schedule._replace(mixed_tail=True, columns=columns)


def in_place_lanes(job: Job) -> Iterator[str]:
    if job.options.boundary != "constant":
        return
    if job.groups > 1 == job.channels == job.filters:
        return
    padded = zip(job.windows, job.sizes, strict=True)
    if job.options.channels_last or any(w.before > 1 or 8 * w.before >= size for w, size in padded):
        yield "filters"
    if (
        job.filters < _MOST_MIXED_FILTERS
        and job.channels > 1
        and (job.filters % job.lanes or job.filters == job.lanes)
    ):
        yield "mixed"
    if job.filters < job.lanes and job.channels > 3:
        yield "channels"


def can_join_taps(job: Job) -> bool:
    """With few channels, finding a tap's pixels takes as long as multiplying them."""
    across = job.windows[2]
    copies_gaps = across.stride > across.kernel and across.before + across.after > 0
    narrow = across.dilation == 1 and across.kernel > max(1, across.before) and not copies_gaps
    return narrow and job.options.channels_last and job.groups == 1 and job.channels < 2 * job.lanes


def patch_lanes(job: Job) -> Iterator[str]:
    yield "filters"
    if job.filters < 4 * job.lanes and job.filters % job.lanes and not job.is_scaled:
        # With channels last, each filter of a group would be stored a value at a time.
        if job.groups > 1 and not (job.options.channels_last and job.filters > 2):
            yield "groups"
        if job.images > 1:
            yield "images"
