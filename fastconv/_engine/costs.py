"""Estimates of a schedule's time on one core, in cycles."""

from __future__ import annotations

import math

from fastconv._engine.blocking import ceil_div, phase_kernel
from fastconv._engine.schedule import Job, Schedule

L2_BYTES = 1 << 20

CYCLES = {
    "direct_multiply": 0.53,
    "direct_multiply_narrow": 0.1,
    "direct_sum": 1.5,
    "direct_pack": 2.0,
    "direct_pack_lanes": 4.0,
    "direct_pack_line": 15.0,
    "strip": 40.0,
    "unit": 60.0,
    "matrix_multiply": 0.55,
    "matrix_result": 1.5,
    "matrix_call": 30.0,
    "fused_multiply": 0.5,
    "fused_overflow": 0.5,
    "fourier_inverse": 1.1,
    "fourier_forward": 1.3,
    "winograd_inverse": 1.5,
    "winograd_forward": 3.0,
    "gather": 5.0,
    "gather_line": 15.0,
    "filters_from_l2": 0.5,
    "filters_from_l3": 2.5,
    "filter_transform": 1.3,
    "filter_pack": 4.0,
    "middle_overflow": 2.0,
    "setup": 4000.0,
    "activate": 3.0,
    "store": 1.0,
    "store_transposed": 3.0,
}


def _epilogue(job: Job, schedule: Schedule) -> dict[str, float]:
    lanes, cuts = schedule.lanes, schedule.cuts
    maps = job.sets(lanes) * job.blocks(lanes) * (2 if job.activation == "split_relu" else 1)
    sums = maps * job.images(lanes) * math.prod(cut.covered for cut in cuts)
    outputs = maps * job.images(lanes) * math.prod(cut.regions.number * cut.pieces for cut in cuts)
    in_order = job.channels_last and (lanes == "filters" or (lanes == "groups" and job.geometry.filters == 1))
    return {
        "activate": sums * (job.activation in ("sigmoid", "tanh")),
        "store" if in_order else "store_transposed": outputs,
        "unit": maps * job.units(lanes, cuts),
        "filter_pack": 0 if job.reused else job.sets(lanes) * job.blocks(lanes) * job.geometry.taps,
    }


def _direct(job: Job, schedule: Schedule) -> dict[str, float]:
    geometry, lanes, cuts = job.geometry, schedule.lanes, schedule.cuts
    sets, blocks, units = job.sets(lanes), job.blocks(lanes), job.units(lanes, cuts)
    pixels = sets * job.images(lanes) * math.prod(cut.covered for cut in cuts)
    lengths = [
        min(axis.kernel * cut.extent, (cut.extent - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1)
        for axis, cut in zip(geometry.axes, cuts, strict=True)
    ]
    lines = sets * units * geometry.channels * lengths[0] * lengths[1]
    packed = lines * lengths[2]
    weights = blocks * geometry.taps
    far = weights * job.isa.vector_bytes > L2_BYTES * 0.7
    return {
        "direct_multiply": pixels * weights,
        "direct_multiply_narrow": pixels * weights * (schedule.columns == 1),
        "direct_sum": pixels * blocks,
        "direct_pack": packed / job.lanes * (lanes == "filters"),
        "direct_pack_lanes": packed * (lanes != "filters"),
        "direct_pack_line": lines,
        "strip": blocks * pixels / schedule.strip,
        "filters_from_l3": sets * weights * (ceil_div(units, schedule.wave) if far else 1),
    }


def _tiled(job: Job, schedule: Schedule) -> dict[str, float]:
    down, across = schedule.tilings
    height, width = schedule.tile
    groups, blocks, planes = job.geometry.groups, job.blocks("filters"), job.planes
    slices = groups * job.images("filters") * schedule.cuts[0].covered
    tiles = slices * down.tiles * across.tiles
    waves = groups * ceil_div(job.units("filters", schedule.cuts), schedule.wave)
    strips = tiles / schedule.strip
    # Tiles that the forward transform makes, a vector of planes at a time.
    forward = waves * math.ceil(strips / waves * planes / job.lanes) * schedule.strip
    batches = waves * math.ceil(tiles / waves / (schedule.batch // schedule.strip * schedule.strip))
    fourier = schedule.algorithm == "fft"
    columns = width // 2 + 1 if fourier else width
    values = height * columns * (2 if fourier else 1)
    spectra = values * planes * blocks
    panel_bytes = values * planes * schedule.columns * job.isa.vector_bytes
    middle_bytes = values * schedule.columns * schedule.batch * job.isa.vector_bytes
    overflow = min(1.0, max(0.0, (panel_bytes + middle_bytes) / L2_BYTES - 0.7))
    remade = (
        0
        if schedule.keep_spectra and job.reused
        else groups
        if schedule.keep_spectra or blocks == schedule.columns
        else waves
    )
    far = spectra * job.isa.vector_bytes > L2_BYTES * 0.7
    counts = {
        "setup": 1.0,
        "gather": forward * height * width,
        "gather_line": strips * planes * height * (planes % job.lanes > 0),
        "strip": blocks * strips * (ceil_div(down.step, 2) if fourier else 1),
        "filters_from_l3": spectra
        * (
            (waves if far else groups) * schedule.keep_spectra
            + batches * overflow * (not schedule.fused_product)
        ),
        "middle_overflow": tiles * blocks * values * min(1.0, max(0.0, middle_bytes / L2_BYTES - 0.4)),
    }
    if schedule.fused_product:
        counts["fused_multiply"] = 2 * tiles * spectra
        counts["fused_overflow"] = tiles * spectra * overflow
    else:
        counts["matrix_multiply"] = tiles * spectra * (2 if fourier else 1)
        counts["matrix_result"] = tiles * blocks * values
        counts["matrix_call"] = batches * height * columns * ceil_div(blocks, schedule.columns)
        counts["filters_from_l2"] = batches * spectra
    if fourier:
        column_cycles = columns * down.transform.cycles
        row_cycles = across.transform.cycles
        rows = slices * across.tiles * down.tiles * ceil_div(min(down.step, down.cut.extent), 2)
        kernel_rows = ceil_div(phase_kernel(job.geometry.axes[1]), 2)
        counts["fourier_inverse"] = blocks * (tiles * column_cycles + rows * row_cycles)
        counts["fourier_forward"] = forward * (column_cycles + height / 2 * row_cycles)
        counts["filter_transform"] = remade * planes * blocks * (column_cycles + kernel_rows * row_cycles)
    else:
        counts["winograd_inverse"] = blocks * tiles * (values + down.step * width)
        counts["winograd_forward"] = forward * values
        counts["filter_transform"] = remade * spectra * 3
    return counts


def counts(job: Job, schedule: Schedule) -> dict[str, float]:
    """How many times the schedule does each thing in CYCLES."""
    return _epilogue(job, schedule) | (_direct if schedule.algorithm == "direct" else _tiled)(job, schedule)


def cycles(job: Job, schedule: Schedule) -> float:
    return sum(CYCLES[name] * count for name, count in counts(job, schedule).items())


def least_for(job: Job, algorithm: str) -> float:
    """Fewer cycles than any schedule of a tiled algorithm takes; saves searching where it cannot win."""
    geometry = job.geometry
    outputs = math.prod(
        axis.regions.number * min(axis.regions.size, axis.regions.stride) for axis in geometry.axes
    )
    each = 6 + 1.1 * job.planes if algorithm == "fft" else 2 + 0.6 * job.planes
    return CYCLES["setup"] + geometry.images * geometry.groups * job.blocks("filters") * outputs * each


def row_cycles(job: Job, algorithm: str, own_estimate: float) -> float:
    return own_estimate


def least_for_row_fft(job: Job) -> float:
    geometry = job.geometry
    outputs = geometry.images * geometry.groups * math.prod(axis.outputs for axis in geometry.axes)
    return 30_000 + outputs / job.lanes * (
        20 * (geometry.channels + geometry.filters) + 2 * geometry.channels * geometry.filters
    )
