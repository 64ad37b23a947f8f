"""Schedules the sweep, and counts what it would do. src/kernels/layer/sweep.hpp defines its terms."""

from __future__ import annotations

import math
from collections.abc import Iterator

from fastconv._conv.job import Job
from fastconv._conv.layer.costs import LONGEST_CHUNK, Counts, memory_counts, share
from fastconv._conv.layer.cuts import cut
from fastconv._conv.layer.direct import TASK_CYCLES
from fastconv._conv.layer.direct_costs import taps_met
from fastconv._conv.layer.schedules import Schedule
from fastconv._conv.wrappers import Upright
from fastconv._core.window import Window, ceil_div, even_part

_TILE_ROWS, _FEWEST_ROWS, _TILE_VECTORS = 8, 4, 4
_MOST_TERMS = 2048  # of a sum, before its rounding errors could pass the contract
_LONGEST_STEP = 1 << 20  # a longer stride, dilation or padding could overflow a count of bytes


def _suits(job: Job) -> bool:
    options = job.options
    return (
        options.channels_last
        and job.channels < job.lanes
        and (job.outputs[1] > 1 or job.groups > 1)
        and not (options.pool or job.is_scaled or options.maps > options.filters)
        and options.boundary == "constant"
        and job.taps <= _MOST_TERMS
        and job.channels * job.windows[2].kernel <= LONGEST_CHUNK
        and max(map(max, job.windows)) <= _LONGEST_STEP
    )


def _shares(down: Window, extent: int) -> bool:
    return down.kernel > down.phases and extent // 3 >= down.phase_dilation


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


def _schedule(job: Job) -> Schedule:
    (deep, down, across), (depth, height, width), images = job.windows, job.outputs, job.images or 1
    pixel_cycles = (job.taps / 2 + 4) * _slots_for_a_pixel(job)
    most = max(TASK_CYCLES / 4 / pixel_cycles, 1)  # pixels in a task
    least = min(height, _TILE_ROWS * (down.phase_dilation if _shares(down, height) else 1))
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
    if cuts[1].extent < _FEWEST_ROWS and cuts[2].extent >= 2 * _TILE_ROWS:
        tile = "folded_row"
    else:
        tile = "sharing_rows" if _shares(down, cuts[1].extent) else "rows"
    far = (job.read_values + job.output_values) * job.itemsize > job.machine.l3_bytes * 0.7
    return Schedule(
        "direct", "outputs", cuts, 1, 1, images, units, 1, wave, plane, plane, sweep_tile=tile, prefetch=far
    )


def schedules(job: Job) -> Iterator[Schedule]:
    if not _suits(job):
        return
    yield (by_rows := _schedule(job))
    if job.groups * job.filters < 2 * job.lanes:
        return
    if len(job.image_shape) < 3 and not by_rows.prefetch and _shares(job.windows[2], job.outputs[2]):
        yield _schedule(Upright.view(job))._replace(upright=True)
    if job.channels == job.filters == 1 and 8 <= job.taps <= LONGEST_CHUNK:
        yield by_rows._replace(sweep_tile="pixel")


def counts(job: Job, schedule: Schedule) -> Counts:
    job = Upright.view(job) if schedule.upright else job
    own = (_pixel_counts if schedule.sweep_tile == "pixel" else _row_counts)(job, schedule)
    return own | {
        "activate": job.output_values / job.lanes * job.activation.costly,
        "in_place_task": ceil_div(schedule.units, schedule.wave),
        "filter_pack": 0 if job.reused else ceil_div(job.groups * job.filters, job.lanes) * job.taps,
    }


def _pixel_counts(job: Job, schedule: Schedule) -> Counts:
    pixels, vectors = schedule.images * math.prod(job.outputs), ceil_div(job.groups, job.lanes)
    width = schedule.cuts[2].extent
    taps = job.windows[2].kernel * math.prod(map(taps_met, job.windows[:2], job.sizes, job.outputs))
    rows = pixels / width
    tiles = rows * ceil_div(width, job.machine.tile_columns) * ceil_div(vectors, _TILE_VECTORS)
    return memory_counts(job, "wide") | {
        "wide_multiply": pixels * vectors * taps,
        "wide_store": pixels * vectors,
        "wide_tap": tiles * taps,
        "wide_list": (rows + pixels / 8) * taps,
        "wide_tile": tiles,
        "sweep_tile": rows,
    }


def _row_counts(job: Job, schedule: Schedule) -> Counts:
    (deep, down, across), (_, rows, columns) = job.windows, schedule.cuts
    channels, steps = job.groups * job.channels, across.kernel * job.channels
    planes, pixel_slots = schedule.images * job.outputs[0] * columns.units, _slots_for_a_pixel(job)
    if schedule.sweep_tile == "folded_row":
        lists, height, tiles = down.kernel, _TILE_ROWS, 3 * planes * rows.covered
        ends = min((across.before + across.after) / across.stride / columns.units + 3.5, columns.extent)
        slots = tiles / 3 * (pixel_slots * (columns.extent + 5 * ends) / height + 1.5)
    else:
        shares = schedule.sweep_tile == "sharing_rows"
        spacing, lists = (down.phase_dilation, down.phases) if shares else (1, down.kernel)
        longest = ceil_div(rows.extent, spacing)
        height = max(even_part(longest, _TILE_ROWS), _FEWEST_ROWS)
        tiles = planes * rows.units * spacing * ceil_div(longest, height)
        slots = tiles * math.ceil(columns.extent * pixel_slots)
    most_taps = min(LONGEST_CHUNK // steps, 7 if job.machine.registers > 16 else 4)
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
        * share(job.groups * job.filters * job.taps * job.itemsize / job.machine.l1_bytes),
        "sweep_split": loads * (channels % job.lanes > 0),
        "sweep_far": loads * share(live_bytes / job.machine.l1_bytes),
        "sweep_clash": loads * (channels * job.itemsize * down.stride % 2048 == 0),  # rows in one set of L1
        "sweep_pass": slots * passes,
        "sweep_store": slots * height,
        "sweep_tile": tiles,
        "sweep_slot": min(16 * pixel_slots, 16 + pixel_slots),
    }
