"""Chooses how a layer runs, from shapes alone.

It times nothing and ignores the thread count, so a result is the same on every run and for any `workers`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from fastconv._conv import layer, rows
from fastconv._conv.job import Job
from fastconv._conv.layer import costs
from fastconv._conv.normalize import Normalized
from fastconv._conv.options import Options, result_shape
from fastconv._conv.plan import Candidate, Plan
from fastconv._conv.weights import Weights
from fastconv._conv.wrappers import Connected, Dilated
from fastconv._core.arrays import Shape, check_result_size
from fastconv._core.machine import Machine
from fastconv._core.size_classes import broad_class, fft_class, narrow_class, short_row_class
from fastconv._core.window import Window

_MAX_SUMS = 2**52  # convolution outputs in a call: months of work, and far from overflowing an index
_MOST_CLASSES = 256
_SHORT_CALL = 300_000  # cycles
_LEAST_SAVING = 30_000  # cycles that another algorithm must be able to save, to be worth pricing


def _dilated(job: Job, thorough: bool) -> Iterator[Candidate]:
    if part := Dilated.subgrid(job):
        found = sorted(candidates(part, thorough, (layer.candidates,)), key=lambda inner: inner.cycles)
        for inner in found if thorough else found[:1]:
            plan = inner.build()
            counts = costs.dilated_counts(job, inner.counts, plan.method.filter_bytes)
            # Each subgrid is a call of its own, and threads share a short one poorly.
            calls = math.prod([window.dilation for window in job.windows])
            cycles = job.machine.price(counts) + calls * min(inner.cycles, _SHORT_CALL) / 2
            yield Candidate(cycles, counts, functools.partial(Dilated, job, plan, cycles))


def candidates(
    job: Job,
    thorough: bool = False,
    families: tuple[Callable[[Job, str, float], Iterator[Candidate]], ...] = (
        layer.candidates,
        rows.candidates,
    ),
) -> Iterator[Candidate]:
    """The ways to run a job that are worth pricing, or all of them. Each family is told what it must beat."""
    asked, best = job.options.algorithm, math.inf
    if job.weights == Weights.NOT_FINITE and asked not in ("auto", "direct"):
        raise ValueError(f"algorithm={asked!r} cannot run a weight that holds NaN or infinity")
    transforms = job.weights != Weights.NOT_FINITE and job.taps > job.channels
    for algorithm in (
        (asked,) if asked != "auto" else ("direct", "winograd", "fft") if transforms else ("direct",)
    ):
        for family in families:
            for candidate in family(
                job, algorithm, math.inf if thorough else best - _LEAST_SAVING * (algorithm != "direct")
            ):
                best = min(best, candidate.cycles)
                yield candidate
    if asked == "auto" and (thorough or best > 4 * _LEAST_SAVING):
        yield from _dilated(job, thorough)


def _cheapest(job: Job) -> Plan:
    if best := min(candidates(job), key=lambda candidate: candidate.cycles, default=None):
        return best.build()
    options = job.options
    needs = (
        "spans at most 5 samples for each step (3, if a few taps outweigh the rest)"
        if options.algorithm == "winograd"
        else "fits its largest tile"
    )
    stride, dilation = zip(*((window.stride, window.dilation) for window in options.windows), strict=True)
    raise ValueError(
        f"algorithm={options.algorithm!r} cannot run a weight of shape {options.weight_shape} with stride "
        f"{stride} and dilation {dilation}: it needs a kernel that {needs}, and no axis that is both strided "
        "and dilated"
    )


def plan_job(job: Job, pick: Callable[[Job], Plan] = _cheapest) -> Plan:
    """The picked plan, in the wrappers that the options call for.

    To force another plan than the cheapest, as tests do, pick it from `candidates(job, thorough=True)`.
    """
    options = job.options
    if options.connected:
        # A transform's guard would judge a window by channels that the filter does not read.
        algorithm = "direct" if options.algorithm == "auto" else options.algorithm
        inner = plan_job(replace(job, options=options._replace(connected=False, algorithm=algorithm)), pick)
        return Connected(job, inner, pick)
    return Normalized(job, pick) if job.is_scaled else pick(job)


class Planner:
    """The plans of one layer in one type, by size class."""

    def __init__(
        self, options: Options, dtype: np.dtype, machine: Machine, reused: bool, weights: Weights
    ) -> None:
        self._job = functools.partial(
            Job, options, dtype=dtype, machine=machine, reused=reused, weights=weights
        )
        self._options, self._dtype = options, dtype
        self._with_options = lambda other: planner(other, dtype, machine, reused, weights)
        pools = options.pool_windows or map(Window, options.pool_grid or (1,) * len(options.windows))
        self._least = (
            1,
            *(w.least_size(pool.kernel) for w, pool in zip(options.windows, pools, strict=True)),
        )
        self._windows = tuple(map(max, self._least, (1, *(w.reach(2) for w in options.windows))))
        self._plans: dict[Shape, Plan] = {}
        self.plan = functools.lru_cache(maxsize=64)(self._plan)  # a repeated shape skips even the geometry

    def _plan(self, x_shape: Shape) -> tuple[Plan, Shape]:
        """The plan for an input, and the shape of its result."""
        out_shape, shape, outputs = result_shape(x_shape, self._options)
        if self._options.padding_follows_size:
            return self._with_options(self._options.for_input(x_shape)).plan(x_shape)
        check_result_size(out_shape, self._dtype)
        if math.prod(outputs) * (shape[0] or 1) * self._options.filters > _MAX_SUMS:
            maps = (shape[0] or 1, self._options.filters, *outputs)
            raise ValueError(f"feature maps of shape {maps} are too large: the limit is {_MAX_SUMS} values")
        largest = broad_class(shape, self._least)
        plan = self._plans.get(largest) or self._plan_class(largest)
        cycles = plan.cycles * math.prod(shape) / (math.prod(largest) or 1)
        if plan.method.algorithm == "fft":
            largest = fft_class(shape, self._least, cycles, self._windows)
        elif plan.method.lanes == "pixels" and self._options.filters > 1 and outputs[-1] < 4 * plan.job.lanes:
            largest = short_row_class(shape, self._least, cycles)
        else:
            largest = narrow_class(shape, self._least, cycles)
        plan = self._plans.get(largest) or self._plan_class(largest)
        return plan, out_shape

    def _plan_class(self, largest: Shape) -> Plan:
        if len(self._plans) >= _MOST_CLASSES:
            self._plans = {}
        plan = self._plans[largest] = plan_job(self._job(largest[0], largest[1:]))
        return plan


planner = functools.lru_cache(maxsize=256)(Planner)
