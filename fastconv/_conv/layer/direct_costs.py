"""Counts what a schedule of direct sums would do, as `costs` does for the tiled ones."""

from __future__ import annotations

import math

from fastconv._conv.job import Job
from fastconv._conv.layer.costs import (
    LONGEST_CHUNK,
    Counts,
    memory_counts,
    output_counts,
    share,
    stores_from_registers,
)
from fastconv._conv.layer.direct import copied_pixels, patch_lengths
from fastconv._conv.layer.schedules import Schedule
from fastconv._core.window import POINT, Window, ceil_div


def _patch_counts(job: Job, schedule: Schedule) -> Counts:
    lanes, (deep, down, across), blocks = schedule.lanes, schedule.cuts, schedule.blocks
    machine, channels, last = job.machine, job.channels, job.options.channels_last
    pixels = schedule.sets * schedule.images * deep.covered * down.covered * across.covered
    depth, height, width = patch_lengths(job, (deep.extent, down.extent, across.extent))
    patch = channels * depth * height * width
    packed, products = schedule.sets * schedule.units * patch, pixels * blocks * job.taps
    vector_loads = products / schedule.columns * (lanes != "filters")
    slides = lanes != "filters" and blocks == 1 and job.windows[2].stride == job.windows[2].dilation == 1
    whole_pixels = last and lanes == "filters"
    gaps = job.windows[2].reach(across.extent) / width
    picked = job.groups > 1 or gaps > 1 if whole_pixels else gaps > 4 and job.windows[2].stride > 2
    by_tap = zip(job.windows[1:], (down, across), (height, width), strict=True)
    boxes = depth * math.prod(
        [w.kernel for w, own, length in by_tap if w.kernel * own.extent == length < w.reach(own.extent)]
    )
    packing = {
        "direct_pack_box": schedule.sets * schedule.units * boxes * (1 if whole_pixels else channels),
        "direct_pack_lanes": packed * (lanes != "filters"),
        "direct_pack_line": packed / width / (channels if whole_pixels else 1),
        "direct_pack": packed / job.lanes * (lanes == "filters"),
        "direct_pack_pixel": packed / channels * (picked and whole_pixels),
        "direct_pack_picked": packed * (picked and not whole_pixels),
        "direct_pack_lanes_picked": packed * (lanes != "filters" and gaps > 1 and job.windows[2].stride > 1),
    }
    if job.input_values < 1.5 * schedule.most_unpacked:  # most inputs are smaller than their class
        packing = {"direct_unpacked": job.read_values / job.lanes}
    counted = packing | {
        "direct_multiply": products,
        "direct_multiply_narrow": products * (schedule.columns == 1 and not slides),
        "direct_multiply_lanes": 0 if slides else vector_loads,
        "direct_overflow": vector_loads * share(patch * machine.vector_bytes / machine.l2_bytes),
        "direct_pixel": pixels * ceil_div(blocks, schedule.columns),
        "direct_task": schedule.sets * schedule.units,
        "strip": blocks * pixels / schedule.strip,
    }
    # With channels last, these lanes are gathered a value at a time.
    if last and lanes != "filters" and channels * (job.groups if lanes == "images" else 1) > 1:
        counted[f"direct_{lanes}_last"] = packed * job.lanes
    return counted


def taps_met(window: Window, size: int, outputs: int, together: int = 1) -> float:
    """The mean number of taps that meet the input, for any of so many adjacent outputs."""
    if not window.before or window.kernel > 64:
        return window.kernel
    met = 0.0
    for start in range(-window.before, window.span - window.before, window.dilation):
        meeting = min(outputs, ceil_div(size - start, window.stride)) - max(0, -(start // window.stride))
        met += min(meeting + together - 1, outputs) if meeting > 0 else 0
    return met / outputs


def _in_place_counts(job: Job, schedule: Schedule) -> Counts:
    lanes, (deep, down, across), blocks = schedule.lanes, schedule.cuts, schedule.blocks
    pixels = schedule.sets * schedule.images * deep.covered * down.covered * across.covered
    windows, channels = job.windows, job.channels
    if schedule.joined_taps:
        windows, channels = (*windows[:2], POINT), channels * windows[2].kernel
    taps = pixels * math.prod(map(taps_met, windows, job.sizes, job.outputs, (1, 1, min(across.extent, 6))))
    full = blocks - schedule.mixed_tail
    panels, vectors = ceil_div(full, schedule.columns) + schedule.mixed_tail, ceil_div(channels, job.lanes)
    counted = {
        "in_place_pixel": pixels * panels,
        "in_place_tap": taps * panels,
        "in_place_padded_tap": taps * panels * any(window.before for window in windows),
        "in_place_pack": 0 if job.reused else schedule.sets * blocks * job.taps * (job.taps > job.channels),
        "in_place_task": schedule.sets * panels * ceil_div(schedule.units, schedule.wave),
        "strip": panels * pixels / schedule.strip,
    }
    if lanes == "filters":
        counted["in_place_multiply"] = taps * channels * full
        counted["in_place_narrow"] = taps * channels * (schedule.columns == 1)
    if lanes == "mixed" or schedule.mixed_tail:
        few = min(job.machine.tile_columns, job.lanes)
        filters, own = (job.filters % job.lanes, 1) if schedule.mixed_tail else (job.filters, blocks)
        steps, columns = taps * ceil_div(channels, few), ceil_div(filters * few, job.lanes)
        counted["mixed_multiply"], counted["mixed_load"] = steps * columns, steps * own
        counted["mixed_step"] = steps * own * (columns > own * few // 2)  # a tile of fewer rows
        counted["mixed_last"] = taps * own * (channels % few > 0)
        counted["mixed_total"] = pixels * own * ceil_div(job.taps, LONGEST_CHUNK * few)
    if lanes == "channels":
        counted["dot_multiply"] = taps * vectors * job.filters
        counted["dot_load"] = taps * vectors * ceil_div(job.filters, job.machine.tile_columns)
        counted["dot_split"] = counted["dot_load"] * (channels % job.lanes > 0) * job.options.channels_last
        counted["dot_tap"] = taps * ceil_div(job.filters, job.machine.tile_columns)
        counted["dot_total"] = pixels * job.filters
    if not job.options.channels_last:
        unit = copied_pixels(job, (deep.extent, down.extent, across.extent)) * vectors
        counted["in_place_copy"] = schedule.sets * schedule.units * unit
        far = share(unit * job.machine.vector_bytes / job.machine.l2_bytes)
        counted["in_place_overflow"] = (counted["in_place_copy"] + taps * vectors * panels) * far
    if schedule.joined_taps and job.windows[2].before + job.windows[2].after:
        unit = copied_pixels(job, (deep.extent, down.extent, across.extent))
        counted["direct_pack"] = schedule.units * unit * job.channels / job.lanes
    return counted


def counts(job: Job, schedule: Schedule) -> Counts:
    own = (_in_place_counts if schedule.in_place else _patch_counts)(job, schedule)
    family = "in_place" if schedule.in_place or stores_from_registers(job, schedule) else "direct"
    return memory_counts(job, family) | output_counts(job, schedule) | own
