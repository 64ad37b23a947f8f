"""Estimates of a schedule's time on one core, in cycles: what it does, times what each thing costs.

`python -m benchmarks.calibrate` fits CYCLES to measured times. Counts are of vectors unless named otherwise,
so one set of costs serves every instruction set and both float types.
"""

from __future__ import annotations

import math

from fastconv._engine.blocking import ceil_div, phase_kernel
from fastconv._engine.schedule import Job, Schedule

_L1_BYTES, L2_BYTES, _L3_BYTES = 48 << 10, 1 << 20, 32 << 20

CYCLES = {
    "activate": 4.26,
    "direct_groups_last": 1.19,
    "direct_images_last": 33.1,
    "direct_multiply": 0.498,
    "direct_multiply_lanes": 0.018,
    "direct_multiply_narrow": 0.16,
    "direct_overflow": 0.187,
    "direct_pack_lanes": 3.43,
    "direct_pack_line": 0.809,
    "far_inputs": 0.498,
    "filter_pack": 8.42,
    "filter_transform": 1.95,
    "filters_from_l3": 0.0,
    "filters_from_memory": 2.74,
    "filters_unshared": 1.0,
    "fourier_forward": 1.46,
    "fourier_inverse": 0.754,
    "fourier_long": 0.866,
    "fused_multiply": 0.692,
    "fused_overflow": 1.83,
    "gather": 6.54,
    "gather_again": 0.976,
    "gather_line": 8.92,
    "gather_staged": 2.63,
    "l1_overflow": 0.661,
    "matrix_call": 26.1,
    "matrix_multiply": 0.514,
    "matrix_overflow": 0.303,
    "matrix_result": 0.962,
    "middle_overflow": 8.37,
    "pool_row": 6.47,
    "read_line": 5.49,
    "row_activate": 5.98,
    "row_deep": 3.14,
    "row_direct": 0.877,
    "row_fft": 1.04,
    "row_read": 0.847,
    "row_scattered": 1.3,
    "setup": 6270.0,
    "store": 4.56,
    "store_line": 23.5,
    "store_transposed": 4.68,
    "strip": 69.5,
    "unit": 216.0,
    "winograd_forward": 0.322,
    "winograd_fused": 0.753,
    "winograd_fused_inverse": 0.55,
    "winograd_inverse": 0.78,
    "write_line": 3.89,
}


def _memory(job: Job) -> dict[str, float]:
    """Cache lines of input and output that L2 cannot hold."""
    lines = [max(0, size * job.itemsize - L2_BYTES // 2) / 64 for size in job.sizes]
    return {"read_line": lines[0], "write_line": lines[1]}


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
        "store_line": 0
        if in_order
        else outputs
        / min(cuts[2].span, schedule.strip * (schedule.tilings[1].step if schedule.tilings else 1)),
        "pool_row": job.pooled * sums / cuts[2].regions.stride / (1 + (schedule.algorithm == "winograd")),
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
    slides = lanes != "filters" and blocks == 1 and geometry.axes[2].stride == geometry.axes[2].dilation == 1
    far = weights * job.isa.vector_bytes > L2_BYTES * 0.7
    return {
        "direct_multiply": pixels * weights,
        "direct_multiply_narrow": pixels * weights * (schedule.columns == 1 and not slides),
        "direct_multiply_lanes": pixels * weights * (lanes != "filters" and not slides) / schedule.columns,
        "direct_overflow": pixels
        * weights
        * (lanes != "filters")
        / schedule.columns
        * min(1.0, packed / (sets * units) * job.isa.vector_bytes / L2_BYTES),
        "direct_groups_last": (packed + pixels * blocks * (blocks > 1))
        * (lanes == "groups" and job.channels_last and geometry.channels * blocks > 1),
        "direct_images_last": packed
        * (lanes == "images" and job.channels_last and geometry.channels * geometry.groups > 1),
        "direct_pack_lanes": packed * (lanes != "filters"),
        "direct_pack_line": lines
        / (geometry.channels if job.channels_last and lanes == "filters" and geometry.channels >= 8 else 1),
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
    channels = job.geometry.channels
    # The share of vectors of planes that straddle two strips or phases, and so are copied on the way.
    staged = min(1.0, (job.lanes - math.gcd(channels, job.lanes)) / channels)
    if job.geometry.axes[2].stride > 1 and not job.channels_last:
        staged = 1.0
    spectra_bytes = spectra * job.isa.vector_bytes
    far = spectra_bytes > L2_BYTES * 0.7
    counts = {
        "setup": 1.0,
        "filters_from_memory": waves
        * spectra_bytes
        / 64
        * schedule.keep_spectra
        * min(1.0, groups * spectra_bytes / _L3_BYTES),
        "filters_unshared": waves
        * spectra_bytes
        / 64
        * min(1.0, spectra_bytes / _L3_BYTES)
        * min(1.0, 2 * waves / tiles),
        "gather": forward * height * width,
        "gather_line": strips * planes * height * staged,
        "gather_staged": forward
        * height
        * across.step
        * staged
        * (4 if job.channels_last else job.geometry.axes[2].stride),
        "gather_again": _memory(job)["read_line"] * (planes / channels * height / down.step - 1),
        "far_inputs": tiles
        * values
        * planes
        * job.itemsize
        / 64
        * ceil_div(blocks, schedule.columns)
        * min(1.0, (tiles / waves * values * planes * job.itemsize + panel_bytes) / L2_BYTES / 2),
        "l1_overflow": tiles * blocks * values * min(1.0, (middle_bytes + panel_bytes) / _L1_BYTES / 4),
        "strip": blocks * strips * (ceil_div(down.step, 2) if fourier else 1),
        "filters_from_l3": spectra
        * (
            (waves if far else groups) * schedule.keep_spectra
            + batches * overflow * (not schedule.fused_product)
        ),
        "middle_overflow": tiles * blocks * values * min(1.0, max(0.0, middle_bytes / L2_BYTES - 0.4)),
    }
    if schedule.fused_product:
        counts["fused_multiply" if fourier else "winograd_fused"] = tiles * spectra * (2 if fourier else 1)
        counts["fused_overflow"] = tiles * spectra * overflow
    else:
        rows = 2 * tiles if fourier else tiles + batches / 2
        counts["matrix_multiply"] = rows * spectra
        counts["matrix_result"] = tiles * blocks * values
        counts["matrix_call"] = batches * height * columns * ceil_div(blocks, schedule.columns)
        counts["matrix_overflow"] = batches * spectra * min(1.0, panel_bytes / L2_BYTES / 4)
    if fourier:
        column_cycles = columns * down.transform.cycles
        row_cycles = across.transform.cycles
        rows = slices * across.tiles * down.tiles * ceil_div(min(down.step, down.cut.extent), 2)
        kernel_rows = ceil_div(phase_kernel(job.geometry.axes[1]), 2)
        counts["fourier_inverse"] = blocks * (tiles * column_cycles + rows * row_cycles)
        counts["fourier_long"] = blocks * tiles * values * (height + width) / 64
        counts["fourier_forward"] = forward * (column_cycles + height / 2 * row_cycles)
        counts["filter_transform"] = remade * planes * blocks * (column_cycles + kernel_rows * row_cycles)
    else:
        counts["winograd_fused_inverse" if schedule.fused_product else "winograd_inverse"] = (
            blocks * tiles * (values + down.step * width)
        )
        counts["winograd_forward"] = forward * values
        counts["filter_transform"] = remade * spectra * 3
    return counts


def counts(job: Job, schedule: Schedule) -> dict[str, float]:
    """How many times the schedule does each thing in CYCLES."""
    return (
        _memory(job)
        | _epilogue(job, schedule)
        | (_direct if schedule.algorithm == "direct" else _tiled)(job, schedule)
    )


def row_counts(job: Job, algorithm: str, own_estimate: float) -> dict[str, float]:
    """The same for a row kernel, whose own estimate is made for one channel that lies along the row."""
    geometry = job.geometry
    inputs, outputs = job.sizes
    return _memory(job) | {
        f"row_{algorithm}": own_estimate,
        "row_read": _memory(job)["read_line"],
        "row_activate": outputs / job.lanes * (job.activation in ("sigmoid", "tanh")),
        "row_deep": inputs / job.lanes * min(1.0, (geometry.channels - 1) / 32),
        "row_scattered": job.channels_last
        * (
            inputs * (geometry.channels * geometry.groups > 1)
            + outputs * (geometry.filters * geometry.groups > 1)
        ),
    }


def total(counted: dict[str, float]) -> float:
    return sum(CYCLES[name] * count for name, count in counted.items())


def least_for(job: Job, algorithm: str) -> float:
    """Fewer cycles than any schedule of a tiled algorithm takes; saves searching where it cannot win."""
    geometry = job.geometry
    outputs = math.prod(
        axis.regions.number * min(axis.regions.size, axis.regions.stride) for axis in geometry.axes
    )
    each = 6 + 1.1 * job.planes if algorithm == "fft" else 2 + 0.6 * job.planes
    return CYCLES["setup"] + geometry.images * geometry.groups * job.blocks("filters") * outputs * each


def least_for_row_fft(job: Job) -> float:
    geometry = job.geometry
    outputs = geometry.images * geometry.groups * math.prod(axis.outputs for axis in geometry.axes)
    return 30_000 + outputs / job.lanes * (
        20 * (geometry.channels + geometry.filters) + 2 * geometry.channels * geometry.filters
    )
