"""Prices the fused layer's schedules, and hands one to the kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastconv._conv.job import Job
from fastconv._conv.layer import costs, direct, direct_costs, schedules, sweep
from fastconv._conv.layer.schedules import Schedule
from fastconv._conv.plan import Candidate, Filters, Method, Plan
from fastconv._conv.wrappers import Joined, Upright
from fastconv._core.arrays import aligned_empty, dense, lasting_bytes
from fastconv._core.dtypes import FLOAT64, kernel_type
from fastconv._core.extension import kernels
from fastconv._core.fft_sizes import MOST_PASSES
from fastconv._core.window import BOUNDARIES, ceil_div

_LONGEST_PLAIN_SUM = 96  # additions into one pooled total, before drift could pass the accuracy contract
# In a single call a transform must win clearly: its filters pass through memory, which threads share.
_SINGLE_CALL_MARGIN = 1.1
_ROOMY_BYTES = 32 << 20
_CYCLES_FOR_EACH_COUNT = 5_000_000  # counting one schedule takes about a thirtieth of this


class LayerPlan(Plan):
    def __init__(self, job: Job, schedule: Schedule, cycles: float) -> None:
        options, tile = job.options, schedule.tile or (1, 1)
        depth, height, width = (ceil_div(cut.regions.size + 1, cut.pieces) for cut in schedule.cuts)
        additions = (depth - 1 or 1) * height * ceil_div(width, 32)
        radices = [tiling.transform.radices for tiling in schedule.tilings] or [(), ()]
        grid = options.pool_grid is not None
        self._kernel = kernels.LayerKernel(
            job.machine.isa,
            len(options.windows),
            options.channels_last,
            job.machine.inputs_per_thread(job.input_values, cycles),
            windows=[window._asdict() for window in job.windows],
            regions=[{**cut.regions._asdict(), **cut._asdict(), "grid": grid} for cut in schedule.cuts],
            groups=job.groups,
            channels=job.channels,
            filters=job.filters,
            dtype=kernel_type(job.dtype),
            algorithm=kernels.Algorithm[schedule.algorithm],
            lanes=kernels.Lanes[schedule.lanes],
            sweep_tile=kernels.SweepTile[schedule.sweep_tile],
            boundary=BOUNDARIES[options.boundary],
            activation=job.activation.code,
            activation_parameter=options.negative_slope,
            reduction=kernels.Reduction[options.pool or "none"],
            split=options.activation == "split_relu",
            compensated=options.pool != "max" and additions > _LONGEST_PLAIN_SUM,
            in_place=schedule.in_place,
            joined_taps=schedule.joined_taps,
            mixed_tail=schedule.mixed_tail,
            most_unpacked=schedule.most_unpacked,
            prefetch=schedule.prefetch,
            fused_product=schedule.fused_product,
            keep_spectra=schedule.keep_spectra,
            stream_filters=schedule.stream_filters,
            columns=schedule.columns,
            wave=schedule.wave,
            strip=schedule.strip,
            batch=schedule.batch,
            tile=tile[-2:],
            tile_depth=math.prod(tile[:-2]),
            radices=[factors + (0,) * (MOST_PASSES - len(factors)) for factors in radices],
        )
        self.run = self._kernel.run if job.reused else self._kernel.prepare_and_run  # type: ignore[method-assign]
        method = Method(
            schedule.algorithm, tile, schedule.lanes, self._kernel.scratch_bytes, self._kernel.prepared_bytes
        )
        # Where a tap lies in a transformed tile depends on the steps between taps.
        spectra = schedule.keep_spectra and (
            schedule.algorithm,
            tile,
            schedule.fused_product,
            schedule.stream_filters,
            job.windows,
        )
        key = (
            job.machine,
            job.dtype,
            job.reused,
            schedule.lanes,
            schedule.in_place,
            schedule.joined_taps,
            schedule.mixed_tail,
            schedule.upright,
            schedule.columns,
            spectra,
        )
        super().__init__(job, cycles, method, key)

    def prepare(self, filters: Filters, threads: int) -> Any:
        """Filters for a single call are left to it, because it has scratch memory at hand."""
        options, weight, bias = self.job.options, dense(filters[0], self.dtype), filters[1]
        if options.activation == "split_relu":
            bias = np.zeros(len(weight)) if bias is None else bias.astype(FLOAT64)
            bias = np.concatenate([bias, -bias]) - options.threshold
        bias = None if bias is None else dense(bias, self.dtype)
        if not self.job.reused:
            return weight, bias
        size = self.method.filter_bytes
        packed = lasting_bytes(size) if self.job.lasting else aligned_empty((size,), np.dtype(np.uint8))
        self._kernel.prepare(weight, packed, threads)
        return packed, bias


def _build(job: Job, schedule: Schedule, cycles: float) -> Plan:
    if schedule.upright:
        return Upright(job, LayerPlan(Upright.view(job), schedule, cycles))
    plan = LayerPlan(job, schedule, cycles)
    pieces = tuple([cut.pieces for cut in schedule.cuts[3 - len(job.image_shape) :]])
    return Joined(plan, pieces) if max(pieces) > 1 else plan


def _priced(job: Job, schedule: Schedule) -> Candidate:
    direct_counts = sweep.counts if schedule.lanes == "outputs" else direct_costs.counts
    counts = (costs.tiled_counts if schedule.tilings else direct_counts)(job, schedule)
    cycles = job.machine.price(counts)
    if schedule.tilings:  # a large tile of every plane, for a vector of filters, can dwarf the data
        cycles *= max(
            1.0, math.prod(schedule.tile) * schedules.planes(job) * job.machine.vector_bytes / _ROOMY_BYTES
        )
        cycles *= 1 if job.reused else _SINGLE_CALL_MARGIN
        # One thread transforms a lone panel's filters while the others wait, or each does it all.
        if schedule.sets == 1 and schedule.blocks <= schedule.columns and not job.reused:
            cycles += job.machine.price({name: counts.get(name, 0) for name in costs.FILTER_WORK}) / 2
    return Candidate(cycles, counts, functools.partial(_build, job, schedule, cycles))


def candidates(job: Job, algorithm: str, cycles_to_beat: float) -> Iterator[Candidate]:
    """The longer the call, the more tiles are counted in full. With nothing to beat, all of them are."""
    if algorithm == "direct":
        yield from (_priced(job, direct.on_patches(job, lanes)) for lanes in direct.patch_lanes(job))
        for lanes in direct.in_place_lanes(job):
            for joined_taps in (False, True)[: 1 + (lanes != "channels" and direct.can_join_taps(job))]:
                yield _priced(job, schedule := direct.in_place(job, lanes, joined_taps))
                yield from (_priced(job, other) for other in direct.with_mixed_tail(job, schedule))
        yield from (_priced(job, schedule) for schedule in sweep.schedules(job))
        return
    if cycles_to_beat < costs.least_cycles(job, algorithm):
        return
    best, tiles = (
        cycles_to_beat,
        sorted(schedules.tiles(job, algorithm), key=costs.rough_cycles(job, algorithm)),
    )
    for counted, tile in enumerate(tiles):
        if cycles_to_beat < math.inf and counted > min(1 + best / _CYCLES_FOR_EACH_COUNT, 16):
            return
        yield (candidate := _priced(job, schedules.tiled(job, algorithm, tile)))
        best = min(best, candidate.cycles)
