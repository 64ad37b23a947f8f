"""Schedules the sweep, and counts what it would do. src/kernels/layer/sweep.hpp defines its terms."""

from __future__ import annotations

import math

from fastconv._conv.job import Job
from fastconv._conv.layer.costs import Counts, memory_counts, share
from fastconv._conv.layer.cuts import cut
from fastconv._conv.layer.direct import TASK_CYCLES
from fastconv._conv.layer.schedules import Schedule
from fastconv._core.window import Window, ceil_div, even_part

_TILE_ROWS, _FEWEST_ROWS = 8, 4
_LONGEST_CHUNK, _MOST_TERMS = 128, 2048  # of a sum, before its rounding errors could pass the contract
_LONGEST_STEP = 1 << 20  # a longer stride, dilation or padding could overflow a count of bytes


def suits(job: Job) -> bool:
    options = job.options
    return (
        options.channels_last
        and job.channels < job.lanes
        and (job.outputs[1] > 1 or job.groups > 1)
        and not (options.pool or job.is_scaled or options.maps > options.filters)
        and options.boundary == "constant"
        and job.taps <= _MOST_TERMS
        and job.channels * job.windows[2].kernel <= _LONGEST_CHUNK
        and max(map(max, job.windows)) <= _LONGEST_STEP
    )


def _sharing(down: Window, extent: int) -> tuple[int, int]:
    """The spacing of a tile's rows, and the sets of taps that share loads."""
    shares = down.kernel > down.phases and extent // 3 >= down.phase_dilation
    return (down.phase_dilation, down.phases) if shares else (1, down.kernel)


def _slots_for_a_pixel(job: Job) -> float:
    """A slot is full, unless its groups' channels lie further apart than a vector is long."""
    lanes, channels = job.lanes, job.groups * job.channels
    step = job.windows[2].stride * channels
    in_a_pixel = max(job.groups * job.filters / lanes, job.groups / ceil_div(lanes, job.channels))
    if step == channels:
        return in_a_pixel
    if step - channels + job.channels >= lanes:  # no slot can cross the gap to the next pixel
        return math.ceil(in_a_pixel)
    return max(in_a_pixel, 1 / ((lanes - 1 - channels + job.channels) // step + 1))


def schedule(job: Job) -> Schedule:
    (deep, down, across), (depth, height, width), images = job.windows, job.outputs, job.images or 1
    pixel_cycles = (job.taps / 2 + 4) * _slots_for_a_pixel(job)
    most = max(TASK_CYCLES / 4 / pixel_cycles, 1)  # pixels in a task
    least = min(height, _TILE_ROWS * _sharing(down, height)[0])
    # The input that a tile shares with the next, or a plane of tiles with the next plane, stays in L2.
    pixel_bytes = job.itemsize * job.groups * job.channels * deep.kernel * across.stride
    room = job.machine.l2_bytes / 2 / pixel_bytes
    wanted = max(min(room / down.reach(least), most * (2 if least > 1 else 1)), 4 * across.span)
    width = max(1, int(min(width, wanted, job.machine.longest_task_cycles / pixel_cycles / least)))
    rows = min(room / width / down.stride if depth > 1 else height, most / width)
    height = even_part(height, int(rows), least)
    depth = max(1, min(depth, int(4 * most / (width * height))))
    cuts = tuple(map(cut, job.regions, (depth, height, width), (1, 1, 1), (True,) * 3))
    units, plane = images * math.prod([own.units for own in cuts]), cuts[1].extent * cuts[2].extent
    wave = max(1, min(int(most / (plane * depth)), units))
    return Schedule("direct", "outputs", cuts, 1, 1, images, units, 1, wave, plane, plane)


def counts(job: Job, schedule: Schedule) -> Counts:
    (deep, down, across), (_, rows, columns) = job.windows, schedule.cuts
    channels, steps = job.groups * job.channels, across.kernel * job.channels
    planes, pixel_slots = schedule.images * job.outputs[0] * columns.units, _slots_for_a_pixel(job)
    if rows.extent < _FEWEST_ROWS and columns.extent >= 2 * _TILE_ROWS:  # each row is folded
        lists, height, tiles = down.kernel, _TILE_ROWS, 3 * planes * rows.covered
        ends = min((across.before + across.after) / across.stride / columns.units + 3.5, columns.extent)
        slots = tiles / 3 * (pixel_slots * (columns.extent + 5 * ends) / height + 1.5)
    else:
        spacing, lists = _sharing(down, rows.extent)
        longest = ceil_div(rows.extent, spacing)
        height = max(even_part(longest, _TILE_ROWS), _FEWEST_ROWS)
        tiles = planes * rows.units * spacing * ceil_div(longest, height)
        slots = tiles * math.ceil(columns.extent * pixel_slots)
    most_taps = min(_LONGEST_CHUNK // steps, 7 if job.machine.registers > 16 else 4)
    passes = deep.kernel * lists * ceil_div(ceil_div(down.kernel, lists), most_taps)
    loads = slots * (passes * (height - 1) + deep.kernel * down.kernel) * steps
    live_bytes = loads / slots / steps * max(across.span * channels * job.itemsize, 128)
    return memory_counts(job, "sweep") | {
        "sweep_multiply": slots * height * job.taps,
        "sweep_load": loads + slots * job.taps,
        "sweep_end": loads
        * share((across.before + across.after) / across.stride / job.outputs[2] + tiles / slots),
        "sweep_weights": slots
        * job.taps
        * share(2 * job.groups * job.filters * job.taps * job.itemsize / job.machine.l1_bytes),
        "sweep_split": loads * (channels % job.lanes > 0),
        "sweep_far": loads * share(live_bytes / job.machine.l1_bytes),
        "sweep_pass": slots * passes,
        "sweep_store": slots * height,
        "sweep_tile": tiles,
        "sweep_slot": min(16 * pixel_slots, 16 + pixel_slots),
        "activate": slots * height * job.activation.costly,
        "in_place_task": ceil_div(schedule.units, schedule.wave),
        "filter_pack": 0 if job.reused else ceil_div(job.groups * job.filters, job.lanes) * job.taps,
    }
