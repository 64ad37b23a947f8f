"""Estimates of a schedule's time on one core, in cycles: what it does, times what each thing costs.

`python -m benchmarks.calibrate` fits CYCLES to measured times. Counts are of vectors unless named otherwise,
so one set of costs serves every instruction set and both float types.
"""

from __future__ import annotations

import math

from fastconv._arrays import ceil_div
from fastconv._engine.blocking import patch_length, phase_kernel
from fastconv._engine.schedule import Job, Schedule

Counts = dict[str, float]

_LINE_BYTES, _L1_BYTES, L2_BYTES, _L3_BYTES = 64, 48 << 10, 1 << 20, 32 << 20

CYCLES = {
    # Any schedule: lines of input and output past L2, the epilogue, and fixed costs.
    "read_line": 5.49,
    "write_line": 3.89,
    "activate": 4.26,
    "pool_row": 6.47,
    "store": 4.56,
    "store_transposed": 4.68,
    "store_line": 23.5,
    "unit": 216.0,
    "strip": 69.5,
    "filter_pack": 8.42,
    # The direct algorithm.
    "direct_groups_last": 1.19,
    "direct_images_last": 33.1,
    "direct_multiply": 0.498,
    "direct_multiply_lanes": 0.018,
    "direct_multiply_narrow": 0.16,
    "direct_overflow": 0.187,
    "direct_pack_lanes": 3.43,
    "direct_pack_line": 0.809,
    # Tiled algorithms: reading and transforming tiles.
    "setup": 6270.0,
    "gather": 6.54,
    "gather_line": 8.92,
    "gather_staged": 2.63,
    "gather_again": 0.976,
    "fourier_forward": 1.46,
    "fourier_inverse": 0.754,
    "fourier_long": 0.866,
    "winograd_forward": 0.322,
    "winograd_inverse": 0.78,
    "winograd_fused_inverse": 0.55,
    "filter_transform": 1.95,
    # Their products.
    "fused_multiply": 0.692,
    "winograd_fused": 0.753,
    "matrix_multiply": 0.514,
    "matrix_result": 0.962,
    "matrix_call": 26.1,
    # What does not fit in a cache.
    "fused_overflow": 1.83,
    "matrix_overflow": 0.303,
    "l1_overflow": 0.661,
    "middle_overflow": 8.37,
    "far_inputs": 0.498,
    "filters_from_l3": 0.0,
    "filters_from_memory": 2.74,
    "filters_unshared": 1.0,
    # The row kernels.
    "row_activate": 5.98,
    "row_deep": 3.14,
    "row_direct": 0.877,
    "row_fft": 1.04,
    "row_read": 0.847,
    "row_scattered": 1.3,
}


def _share(value: float) -> float:
    return min(1.0, max(0.0, value))


def _memory(job: Job) -> Counts:
    lines = [max(0, size * job.itemsize - L2_BYTES // 2) / _LINE_BYTES for size in job.sizes]
    return {"read_line": lines[0], "write_line": lines[1]}


def _epilogue(job: Job, schedule: Schedule) -> Counts:
    lanes, cuts = schedule.lanes, schedule.cuts
    blocks = job.sets(lanes) * job.blocks(lanes)
    maps = blocks * (2 if job.activation == "split_relu" else 1)
    sums = maps * job.images(lanes) * math.prod(cut.covered for cut in cuts)
    outputs = maps * job.images(lanes) * math.prod(cut.regions.number * cut.pieces for cut in cuts)
    in_order = job.channels_last and (lanes == "filters" or (lanes == "groups" and job.geometry.filters == 1))
    strip_width = schedule.strip * (schedule.tilings[1].step if schedule.tilings else 1)
    return {
        "activate": sums * (job.activation in ("sigmoid", "tanh")),
        "pool_row": job.pooled
        * sums
        / cuts[2].regions.stride
        / (2 if schedule.algorithm == "winograd" else 1),
        "store" if in_order else "store_transposed": outputs,
        "store_line": 0 if in_order else outputs / min(cuts[2].span, strip_width),
        "unit": maps * job.units(lanes, cuts),
        "filter_pack": 0 if job.reused else blocks * job.geometry.taps,
    }


def _direct(job: Job, schedule: Schedule) -> Counts:
    geometry, lanes, cuts = job.geometry, schedule.lanes, schedule.cuts
    sets, blocks, units, channels = (
        job.sets(lanes),
        job.blocks(lanes),
        job.units(lanes, cuts),
        geometry.channels,
    )
    pixels = sets * job.images(lanes) * math.prod(cut.covered for cut in cuts)
    depth, height, width = (patch_length(a, cut.extent) for a, cut in zip(geometry.axes, cuts, strict=True))
    patch = channels * depth * height * width
    packed, weights = sets * units * patch, blocks * geometry.taps
    vector_loads = pixels * weights / schedule.columns * (lanes != "filters")
    slides = lanes != "filters" and blocks == 1 and geometry.axes[2].stride == geometry.axes[2].dilation == 1
    whole_pixels = job.channels_last and lanes == "filters" and channels >= 8
    far = weights * job.isa.vector_bytes > L2_BYTES * 0.7
    counted = {
        "direct_multiply": pixels * weights,
        "direct_multiply_narrow": pixels * weights * (schedule.columns == 1 and not slides),
        "direct_multiply_lanes": 0 if slides else vector_loads,
        "direct_overflow": vector_loads * _share(patch * job.isa.vector_bytes / L2_BYTES),
        "direct_pack_lanes": packed * (lanes != "filters"),
        "direct_pack_line": packed / width / (channels if whole_pixels else 1),
        "strip": blocks * pixels / schedule.strip,
        "filters_from_l3": sets * weights * (ceil_div(units, schedule.wave) if far else 1),
    }
    # With channels last, these lanes are gathered and scattered a value at a time.
    if job.channels_last and lanes == "groups" and channels * blocks > 1:
        counted["direct_groups_last"] = packed + pixels * blocks * (blocks > 1)
    if job.channels_last and lanes == "images" and channels * geometry.groups > 1:
        counted["direct_images_last"] = packed
    return counted


class _Tiled:
    """The sizes of a tiled schedule, and the counts that follow from them."""

    def __init__(self, job: Job, schedule: Schedule) -> None:
        self.job, self.schedule, self.fourier = job, schedule, schedule.algorithm == "fft"
        self.down, self.across = schedule.tilings
        self.height, self.width = schedule.tile
        groups, self.blocks = job.geometry.groups, job.blocks("filters")
        self.panels = ceil_div(self.blocks, schedule.columns)
        self.tiles = (
            groups * job.images("filters") * schedule.cuts[0].covered * self.down.tiles * self.across.tiles
        )
        self.strips = self.tiles / schedule.strip
        self.waves = groups * ceil_div(job.units("filters", schedule.cuts), schedule.wave)
        full_batch = schedule.batch // schedule.strip * schedule.strip
        self.batches = self.waves * math.ceil(self.tiles / self.waves / full_batch)
        # Tiles that the forward transform makes, a vector of planes at a time.
        self.forward = (
            self.waves * math.ceil(self.strips / self.waves * job.planes / job.lanes) * schedule.strip
        )
        self.columns = self.width // 2 + 1 if self.fourier else self.width
        self.values = self.height * self.columns * (2 if self.fourier else 1)  # in one spectrum
        self.spectra = self.values * job.planes * self.blocks  # of one group's filters
        self.results = self.tiles * self.blocks * self.values

    def reading(self) -> Counts:
        job, channels, stride = self.job, self.job.geometry.channels, self.job.geometry.axes[2].stride
        # The share of vectors of planes that are copied on the way: those that straddle strips or phases.
        staged = _share((job.lanes - math.gcd(channels, job.lanes)) / channels)
        if stride > 1 and not job.channels_last:
            staged = 1.0
        rows, passes = self.forward * self.height, job.planes / channels * self.height / self.down.step
        return {
            "setup": 1.0,
            "gather": rows * self.width,
            "gather_line": self.strips * job.planes * self.height * staged,
            "gather_staged": rows * self.across.step * staged * (4 if job.channels_last else stride),
            "gather_again": _memory(job)["read_line"] * (passes - 1),
        }

    def transforms(self) -> Counts:
        job, schedule, down = self.job, self.schedule, self.down
        remade = job.geometry.groups if schedule.keep_spectra or self.panels == 1 else self.waves
        if schedule.keep_spectra and job.reused:
            remade = 0
        if not self.fourier:
            inverse = "winograd_fused_inverse" if schedule.fused_product else "winograd_inverse"
            return {
                inverse: self.results + self.blocks * self.tiles * down.step * self.width,
                "winograd_forward": self.forward * self.values,
                "filter_transform": remade * self.spectra * 3,
                "strip": self.blocks * self.strips,
            }

        def cycles(rows: int) -> float:
            return self.columns * down.transform.cycles + ceil_div(rows, 2) * self.across.transform.cycles

        return {
            "fourier_inverse": self.blocks * self.tiles * cycles(min(down.step, down.cut.extent)),
            "fourier_long": self.results * (self.height + self.width) / 64,
            "fourier_forward": self.forward * cycles(self.height),
            "filter_transform": remade
            * job.planes
            * self.blocks
            * cycles(phase_kernel(job.geometry.axes[1])),
            "strip": self.blocks * self.strips * ceil_div(down.step, 2),
        }

    def products(self) -> Counts:
        rows = 2 * self.tiles if self.fourier else self.tiles
        if self.schedule.fused_product:
            return {"fused_multiply" if self.fourier else "winograd_fused": rows * self.spectra}
        return {
            "matrix_multiply": (rows if self.fourier else rows + self.batches / 2) * self.spectra,
            "matrix_result": self.results,
            "matrix_call": self.batches * self.height * self.columns * self.panels,
        }

    def cache_misses(self) -> Counts:
        job, schedule, groups, waves = self.job, self.schedule, self.job.geometry.groups, self.waves
        spectra_bytes = self.spectra * job.isa.vector_bytes
        panel_bytes = spectra_bytes / self.blocks * schedule.columns
        middle_bytes = self.values * schedule.columns * schedule.batch * job.isa.vector_bytes
        input_bytes = self.tiles * self.values * job.planes * job.itemsize
        overflow = _share((panel_bytes + middle_bytes) / L2_BYTES - 0.7)
        passes = (waves if spectra_bytes > L2_BYTES * 0.7 else groups) * schedule.keep_spectra
        lines, input_lines = waves * spectra_bytes / _LINE_BYTES, self.panels * input_bytes / _LINE_BYTES
        counted = {
            "l1_overflow": self.results * _share((middle_bytes + panel_bytes) / _L1_BYTES / 4),
            "middle_overflow": self.results * _share(middle_bytes / L2_BYTES - 0.4),
            "far_inputs": input_lines * _share((input_bytes / waves + panel_bytes) / L2_BYTES / 2),
            "filters_from_l3": self.spectra * passes,
            "filters_from_memory": lines * schedule.keep_spectra * _share(groups * spectra_bytes / _L3_BYTES),
            # With a tile or two in a wave, no arithmetic hides the wait for the filters.
            "filters_unshared": lines * _share(spectra_bytes / _L3_BYTES) * _share(2 * waves / self.tiles),
        }
        if schedule.fused_product:
            counted["fused_overflow"] = self.tiles * self.spectra * overflow
        else:
            counted["filters_from_l3"] += self.batches * self.spectra * overflow
            counted["matrix_overflow"] = self.batches * self.spectra * _share(panel_bytes / L2_BYTES / 4)
        return counted


def counts(job: Job, schedule: Schedule) -> Counts:
    """How many times the schedule does each thing in CYCLES."""
    common = _memory(job) | _epilogue(job, schedule)
    if schedule.algorithm == "direct":
        return common | _direct(job, schedule)
    tiled = _Tiled(job, schedule)
    return common | tiled.reading() | tiled.transforms() | tiled.products() | tiled.cache_misses()


def row_counts(job: Job, algorithm: str, own_estimate: float) -> Counts:
    """The same for a row kernel, whose own estimate is made for one channel that lies along the row."""
    geometry = job.geometry
    inputs, outputs = job.sizes
    scattered = inputs * (geometry.channels * geometry.groups > 1) + outputs * (
        geometry.filters * geometry.groups > 1
    )
    return _memory(job) | {
        f"row_{algorithm}": own_estimate,
        "row_read": _memory(job)["read_line"],
        "row_activate": outputs / job.lanes * (job.activation in ("sigmoid", "tanh")),
        "row_deep": inputs / job.lanes * _share((geometry.channels - 1) / 32),
        "row_scattered": scattered * job.channels_last,
    }


def lattice_cycles(job: Job, lattices: int, each: float, filter_bytes: int) -> float:
    """A dilated layer as one call for each lattice. With channels first, values move one at a time."""
    scattered = 0 if job.channels_last else CYCLES["row_scattered"] * sum(job.sizes)
    preparing = 0 if job.reused else CYCLES["filter_pack"] * filter_bytes / job.isa.vector_bytes
    memory = total(_memory(job)) * (1 if job.channels_last else job.geometry.axes[2].dilation)
    return lattices * (each + 2 * CYCLES["setup"]) + scattered + preparing + memory


def total(counted: Counts) -> float:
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
