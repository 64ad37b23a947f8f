"""A layer planned for one input shape, ready to hand to the kernels."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastconv import _rows, runtime
from fastconv._arrays import FLOAT32, ceil_div, check_result_size
from fastconv._engine import costs, planner
from fastconv._engine.geometry import POOLS, Axis, Geometry, Options, Regions, Shape, describe
from fastconv._engine.schedule import Job, Schedule
from fastconv._extension import kernels

# In the order of the extension's enumerations.
_ALGORITHMS = ("direct", "fft", "winograd")
_LANES = ("filters", "groups", "images")
_ACTIVATIONS = {None: 0, "relu": 1, "split_relu": 1, "abs": 2, "sigmoid": 3, "tanh": 4}
_FLOAT32_CODE, _FLOAT64_CODE = 9, 10

_CYCLES_WORTH_A_THREAD = 40_000
_MOST_LATTICES = 1024
_LONGEST_PLAIN_SUM = 96  # additions into one pooled total, before drift could pass the accuracy contract
_MAX_SUMS = 2**52  # convolution outputs in a call: months of work, and far from overflowing an index


@dataclass(frozen=True)
class Explanation:
    """How a call would run."""

    algorithm: str  # "direct", "fft" or "winograd"
    tile: tuple[int, ...]  # the transform's size, down and across; (1, 1) for the direct algorithm
    isa: str
    lanes: str  # what a vector's lanes hold: "filters", "groups", "images" or "pixels"
    scratch_bytes: int  # for each thread
    filter_bytes: int  # the prepared filters
    out_shape: Shape

    def __str__(self) -> str:
        return (
            f"algorithm: {self.algorithm}, tile: {'x'.join(map(str, self.tile))}, "
            f"instruction set: {self.isa} ({self.lanes} in lanes), "
            f"scratch bytes: {self.scratch_bytes} a thread, filter bytes: {self.filter_bytes}"
        )


class Plan:
    """How one input shape runs. `run` also takes any other number of images."""

    run: Callable[..., None]  # (x, out, weight, bias, prepared, scale, threads), with weight or prepared
    pieces: tuple[int, ...] = (1,)  # the outputs that each pooling region gives, for each spatial axis
    tile: tuple[int, ...] = (1, 1)
    lanes: str
    filter_bytes: int
    scratch_bytes: int
    filters_key: object  # plans with equal keys can share their prepared filters

    def __init__(self, job: Job, options: Options, dtype: np.dtype, algorithm: str, cycles: float) -> None:
        self.geometry, self.out_shape, self.isa = job.geometry, job.geometry.out_shape, job.isa
        self.options, self.dtype, self.algorithm, self.cycles = options, dtype, algorithm, cycles
        self.useful_threads = min(runtime.MAX_THREADS, 1 + int(cycles / _CYCLES_WORTH_A_THREAD))

    @property
    def is_plain(self) -> bool:
        """Whether one call to `run` makes the result, from the input as it is."""
        return max(self.pieces) == 1 and self.options.normalize is None

    def prepare(self, weight: np.ndarray, threads: int) -> np.ndarray:
        """The filters in the form that `run` takes as `prepared`."""
        return weight

    def explain(self) -> Explanation:
        return Explanation(
            self.algorithm,
            self.tile,
            self.isa.name,
            self.lanes,
            self.scratch_bytes,
            self.filter_bytes,
            self.out_shape,
        )


class RowPlan(Plan):
    """The kernels with pixels in their lanes, which the drop-ins stand on. They do not pool."""

    lanes = "pixels"

    def __init__(
        self, job: Job, options: Options, dtype: np.dtype, algorithm: str, kernel: _rows.Plan
    ) -> None:
        super().__init__(
            job, options, dtype, algorithm, costs.total(costs.row_counts(job, algorithm, kernel.cycles))
        )
        self.kernel = kernel
        geometry = job.geometry
        self.filter_bytes = geometry.groups * geometry.filters * geometry.taps * dtype.itemsize
        self.scratch_bytes, self.filters_key = kernel.scratch_bytes, dtype
        if algorithm == "fft":
            self.tile = tuple(map(math.prod, kernel.radices[1:]))  # type: ignore[attr-defined]

        def run(
            x: np.ndarray, out: np.ndarray, weight: Any, bias: Any, prepared: Any, _: None, threads: int
        ) -> None:
            arguments = x, prepared if weight is None else weight, bias, out, threads
            # A transform refuses weights near the ends of the float range.
            if not kernel(*arguments) and algorithm == "fft":
                _rows.plan_direct(_row_problem(job, options, dtype))(*arguments)

        self.run = run


class LayerPlan(Plan):
    """The fused layer's kernels, under one schedule."""

    def __init__(
        self, job: Job, options: Options, dtype: np.dtype, schedule: Schedule, cycles: float
    ) -> None:
        super().__init__(job, options, dtype, schedule.algorithm, cycles)
        spatial, isa = len(options.stride), runtime.INSTRUCTION_SETS.index(job.isa)
        self.schedule, self.lanes, self.tile = schedule, schedule.lanes, schedule.tile or (1, 1)
        self.pieces = tuple(cut.pieces for cut in schedule.cuts[3 - spatial :])
        kernel = kernels.Layer(self._fields(job.geometry), isa, spatial, options.channels_last)
        self.run = kernel.run
        self.filter_bytes, self.scratch_bytes = kernel.sizes()
        # Where a tap lies in a transformed tile depends on the steps between taps.
        steps = [(axis.stride, axis.dilation) for axis in job.geometry.axes]
        spectra = schedule.keep_spectra and (
            schedule.algorithm,
            schedule.tile,
            schedule.fused_product,
            *steps,
        )
        self.filters_key = isa, dtype, schedule.lanes, schedule.columns, spectra

    def _fields(self, geometry: Geometry) -> dict[str, object]:
        schedule, options = self.schedule, self.options
        depth, height, width = (math.ceil((cut.regions.size + 1) / cut.pieces) for cut in schedule.cuts)
        additions = (depth - 1 or 1) * height * math.ceil(width / 32)
        radices = [tiling.transform.radices for tiling in schedule.tilings] or [(), ()]
        return {
            "axes": [axis._asdict() for axis in geometry.axes],
            "regions": [cut.regions._asdict() | cut._asdict() for cut in schedule.cuts],
            "groups": geometry.groups,
            "channels": geometry.channels,
            "filters": geometry.filters,
            "dtype": _FLOAT32_CODE if self.dtype == FLOAT32 else _FLOAT64_CODE,
            "algorithm": _ALGORITHMS.index(schedule.algorithm),
            "lanes": _LANES.index(schedule.lanes),
            "activation": _ACTIVATIONS[options.activation],
            "reduction": POOLS.index(options.pool),
            "split": options.activation == "split_relu",
            "compensated": options.pool != "max" and additions > _LONGEST_PLAIN_SUM,
            "fused_product": schedule.fused_product,
            "keep_spectra": schedule.keep_spectra,
            "columns": schedule.columns,
            "wave": schedule.wave,
            "strip": schedule.strip,
            "batch": schedule.batch,
            "tile": self.tile,
            "radices": [(*factors, 0, 0, 0, 0, 0)[:5] for factors in radices],
        }

    def prepare(self, weight: np.ndarray, threads: int) -> np.ndarray:

        alignment = 64
        memory = np.empty(self.filter_bytes + alignment, np.uint8)
        prepared = memory[-memory.ctypes.data % alignment :]
        self.run(None, None, weight, None, prepared, None, threads)
        return prepared


class LatticePlan(Plan):
    """A dilated layer as undilated ones, each on every d-th pixel, which lets it use small tiles."""

    def __init__(self, job: Job, options: Options, dtype: np.dtype, inner: LayerPlan) -> None:
        steps = [axis.dilation for axis in job.geometry.axes[-len(options.stride) :]]
        cycles = costs.lattice_cycles(job, math.prod(steps), inner.cycles, inner.filter_bytes)
        super().__init__(job, options, dtype, inner.algorithm, cycles)
        self.lanes, self.tile, self.filters_key = inner.lanes, inner.tile, inner.filters_key
        self.filter_bytes, self.scratch_bytes = inner.filter_bytes, inner.scratch_bytes
        self.useful_threads, self._inner = inner.useful_threads, inner
        lattices = itertools.product(*([slice(start, None, step) for start in range(step)] for step in steps))
        views: list[Any] = [(..., *lattice, *[slice(None)] * options.channels_last) for lattice in lattices]

        def run(
            x: np.ndarray, out: np.ndarray, weight: Any, bias: Any, prepared: Any, _: None, threads: int
        ) -> None:
            prepared = prepared if weight is None else inner.prepare(weight, threads)
            for view in views:  # some are a pixel shorter than planned, which the kernels allow
                inner.run(x[view], out[view], None, bias, prepared, None, threads)

        self.run = run

    def prepare(self, weight: np.ndarray, threads: int) -> np.ndarray:
        return self._inner.prepare(weight, threads)


def lattice_plans(job: Job, options: Options, dtype: np.dtype) -> Iterator[Plan]:
    axes = job.geometry.axes
    if job.pooled or job.scaled or not 1 < math.prod(axis.dilation for axis in axes) <= _MOST_LATTICES:
        return
    if any(a.stride > 1 or a.before % a.dilation or min(a.size, a.outputs) < a.dilation for a in axes):
        return
    thinned = []
    for size, kernel, _, step, before, outputs, _ in axes:
        outputs = ceil_div(outputs, step)
        thinned.append(Axis(ceil_div(size, step), kernel, 1, 1, before // step, outputs, Regions(outputs)))
    whole = job.geometry
    out_shape = whole.images, whole.groups * whole.filters, *(axis.outputs for axis in thinned)
    part = replace(job, geometry=whole._replace(axes=tuple(thinned), out_shape=out_shape), reused=True)
    if chosen := planner.choose(part, options.algorithm):
        yield LatticePlan(job, options, dtype, LayerPlan(part, options, dtype, *chosen))


def _row_problem(job: Job, options: Options, dtype: np.dtype) -> _rows.Problem:
    geometry = job.geometry
    size, kernel, stride, dilation, before, outputs, _ = zip(
        *geometry.axes[-len(options.stride) :], strict=True
    )
    return _rows.Problem(
        *(dtype, size, kernel, outputs, before, stride, dilation),
        images=geometry.images,
        channels=geometry.channels * geometry.groups,
        filters=geometry.filters * geometry.groups,
        groups=geometry.groups,
        activation=options.activation,
        channels_last=options.channels_last,
    )


def row_plans(job: Job, options: Options, dtype: np.dtype, cycles_to_beat: float) -> Iterator[Plan]:
    if job.pooled or job.scaled or options.activation == "split_relu" or not job.geometry.images:
        return
    problem = _row_problem(job, options, dtype)
    if options.algorithm in ("auto", "direct"):
        yield RowPlan(job, options, dtype, "direct", _rows.plan_direct(problem))
    worth_asking = options.algorithm in ("auto", "fft") and cycles_to_beat > costs.least_for_row_fft(job)
    if worth_asking and (kernel := _rows.plan_spectral(problem)):
        yield RowPlan(job, options, dtype, "fft", kernel)


def make_job(
    x_shape: Shape, weight_shape: Shape, dtype: np.dtype, options: Options, isa: int, reused: bool
) -> Job:
    geometry = describe(x_shape, weight_shape, options)
    check_result_size(geometry.out_shape, dtype)
    maps = (
        max(geometry.images, 1),
        weight_shape[0],
        *(axis.outputs for axis in geometry.axes[-len(options.stride) :]),
    )
    if math.prod(maps) > _MAX_SUMS:
        raise ValueError(f"feature maps of shape {maps} are too large: the limit is {_MAX_SUMS} values")
    pooled, scaled = options.pool is not None, options.normalize is not None
    instruction_set = runtime.INSTRUCTION_SETS[isa]
    return Job(
        geometry,
        dtype.itemsize,
        instruction_set,
        options.activation,
        pooled,
        options.channels_last,
        scaled,
        reused,
    )


@functools.lru_cache(maxsize=512)
def make_plan(
    x_shape: Shape,
    weight_shape: Shape,
    dtype: np.dtype,
    options: Options,
    isa: int,
    reused: bool,
    peaked: bool = False,
) -> Plan:
    job = replace(make_job(x_shape, weight_shape, dtype, options, isa, reused), peaked=peaked)
    chosen = planner.choose(job, options.algorithm)
    plans: list[Plan] = [LayerPlan(job, options, dtype, *chosen)] if chosen else []
    plans += row_plans(job, options, dtype, chosen[1] if chosen else math.inf)
    if options.algorithm == "auto":
        plans += lattice_plans(job, options, dtype)
    if not plans:
        needs = (
            "spans at most 5 samples for each step (3, if a few taps outweigh the rest)"
            if options.algorithm == "winograd"
            else "fits its largest tile"
        )
        raise ValueError(
            f"algorithm={options.algorithm!r} cannot run a weight of shape {weight_shape} with stride "
            f"{options.stride} and dilation {options.dilation}: it needs a kernel that {needs}, and no "
            "axis that is both strided and dilated"
        )
    return min(plans, key=lambda plan: plan.cycles)
