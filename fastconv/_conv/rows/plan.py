"""The row kernels as a way to run a layer. They do not pool."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastconv._conv.job import Job
from fastconv._conv.layer.costs import memory_counts, share, survey_counts
from fastconv._conv.plan import Candidate, Filters, Method, Plan, Term
from fastconv._conv.rows.direct import plan_direct
from fastconv._conv.rows.problem import PricedKernel, Problem
from fastconv._conv.rows.spectral import least_spectral_cycles, plan_spectral


class RowPlan(Plan):
    def __init__(self, job: Job, algorithm: str, kernel: PricedKernel, cycles: float) -> None:
        filter_bytes = job.options.filters * job.taps * job.itemsize
        super().__init__(
            job, cycles, Method(algorithm, kernel.tile, "pixels", kernel.scratch_bytes, filter_bytes), RowPlan
        )
        self._correlate = kernel.build().correlate

    def prepare(self, filters: Filters, threads: int) -> Any:
        return filters

    def run(
        self,
        x: np.ndarray,
        out: np.ndarray,
        prepared: Any,
        threads: int,
        factors: Term = None,
        residual: Term = None,
    ) -> None:
        self._correlate(x, prepared[0], out, threads, None, prepared[1])
        if residual is not None:
            with np.errstate(all="ignore"):
                out += residual


def _counts(job: Job, algorithm: str, kernel: PricedKernel) -> dict[str, float]:
    """A kernel's own estimate is made for one channel that lies along the row."""
    inputs, outputs, memory = job.input_values, job.output_values, memory_counts(job, "row")
    scattered = inputs * (job.channels * job.groups > 1) + outputs * (job.filters * job.groups > 1)
    memory |= survey_counts(job) if algorithm == "fft" else {}
    return memory | {
        f"row_{algorithm}": kernel.cycles,
        "row_overflow": kernel.cycles * share(kernel.scratch_bytes / job.machine.l2_bytes),
        "row_repacked": kernel.cycles * job.options.channels_last * (job.channels * job.groups > 1),
        "row_activate": outputs / job.lanes * job.activation.costly,
        "row_deep": memory["read_line"]
        * share((job.channels - 16) / 128)
        * share(job.filters / 32),  # so many streams defeat prefetching
        # The packed input of many channels is past L1, and each tile of filters reads it again.
        "row_reread": inputs
        / job.lanes
        * job.filters
        / job.machine.tile_columns
        * share(job.channels / 128)
        * (algorithm == "direct"),
        "row_scattered": scattered * job.options.channels_last,
        "row_gathered_far": inputs * share(job.channels * job.groups / 64) * job.options.channels_last,
        "row_scattered_far": outputs * share(job.options.filters / 128) * job.options.channels_last,
    }


def candidates(job: Job, algorithm: str, cycles_to_beat: float) -> Iterator[Candidate]:
    options, spatial = job.options, len(job.image_shape)
    if (
        algorithm == "winograd"
        or options.pool
        or job.is_scaled
        or options.maps > options.filters
        or not job.images
    ):
        return
    if options.residual and options.activation:  # these kernels activate before a residual can be added
        return
    problem = Problem(
        job.machine,
        job.dtype,
        options.windows,
        job.image_shape,
        job.outputs[-spatial:],
        images=job.images,
        channels=job.channels * job.groups,
        filters=options.filters,
        groups=job.groups,
        boundary=options.boundary,
        activation=options.activation,
        negative_slope=options.negative_slope,
        channels_last=options.channels_last,
    )
    if algorithm == "fft" and cycles_to_beat < least_spectral_cycles(problem):
        return
    if kernel := plan_spectral(problem) if algorithm == "fft" else plan_direct(problem):
        counts = _counts(job, algorithm, kernel)
        cycles = job.machine.price(counts)
        yield Candidate(cycles, counts, functools.partial(RowPlan, job, algorithm, kernel, cycles))
