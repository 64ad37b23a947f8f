"""A layer planned for one input shape, ready to hand to the kernels."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from fastconv import runtime
from fastconv._arrays import FLOAT32, check_result_size
from fastconv._engine import planner
from fastconv._engine.geometry import POOLS, Geometry, Options, Shape, describe
from fastconv._engine.schedule import Job, Schedule
from fastconv._extension import kernels

# In the order of the extension's enumerations.
_ALGORITHMS = ("direct", "fft", "winograd")
_LANES = ("filters", "groups", "images")
_ACTIVATIONS = {None: 0, "relu": 1, "split_relu": 1, "abs": 2, "sigmoid": 3, "tanh": 4}
_FLOAT32_CODE, _FLOAT64_CODE = 9, 10

_CYCLES_WORTH_A_THREAD = 40_000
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
            f"algorithm: {self.algorithm}, tile: {'x'.join(map(str, self.tile))}, instruction set: {self.isa} "
            f"({self.lanes} in lanes), scratch bytes: {self.scratch_bytes} a thread, filter bytes: {self.filter_bytes}"
        )


class Plan:
    """One schedule, bound to the kernels. `run` also takes any other number of images."""

    def __init__(
        self, job: Job, options: Options, dtype: np.dtype, schedule: Schedule, cycles: float
    ) -> None:
        geometry = self.geometry = job.geometry
        self.options, self.dtype, self.schedule, self.cycles = options, dtype, schedule, cycles
        self.isa, self.out_shape, self.algorithm = job.isa, geometry.out_shape, schedule.algorithm
        self.useful_threads = min(runtime.MAX_THREADS, 1 + int(cycles / _CYCLES_WORTH_A_THREAD))
        spatial = len(options.stride)
        self.pieces = tuple(cut.pieces for cut in schedule.cuts[3 - spatial :])
        # Whether one call to `run` makes the result, from the input as it is.
        self.is_plain = max(self.pieces) == 1 and options.normalize is None
        isa = runtime.INSTRUCTION_SETS.index(job.isa)
        kernel = kernels.Layer(self._fields(geometry), isa, spatial, options.channels_last)
        self.run = kernel.run
        self.filter_bytes, self.scratch_bytes = kernel.sizes()
        # Plans with equal keys can share their prepared filters.
        self.filters_key = (
            *(isa, dtype, schedule.lanes, schedule.columns),
            schedule.keep_spectra and (schedule.algorithm, schedule.tile, schedule.fused_product),
        )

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
            "tile": schedule.tile or (1, 1),
            "radices": [(*factors, 0, 0, 0, 0, 0)[:5] for factors in radices],
        }

    def prepare(self, weight: np.ndarray, threads: int) -> np.ndarray:
        """Pack and transform the filters, for `run` to use many times."""
        alignment = 64
        memory = np.empty(self.filter_bytes + alignment, np.uint8)
        prepared = memory[-memory.ctypes.data % alignment :]
        self.run(None, None, weight, None, prepared, None, threads)
        return prepared

    def explain(self) -> Explanation:
        tile, lanes = self.schedule.tile or (1, 1), self.schedule.lanes
        return Explanation(
            self.algorithm, tile, self.isa.name, lanes, self.scratch_bytes, self.filter_bytes, self.out_shape
        )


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
    x_shape: Shape, weight_shape: Shape, dtype: np.dtype, options: Options, isa: int, reused: bool
) -> Plan:
    job = make_job(x_shape, weight_shape, dtype, options, isa, reused)
    chosen = planner.choose(job, options.algorithm)
    if chosen is None:
        needs = (
            "spans at most 5 samples for each step"
            if options.algorithm == "winograd"
            else "fits its largest tile"
        )
        raise ValueError(
            f"algorithm={options.algorithm!r} cannot run a weight of shape {weight_shape} with stride "
            f"{options.stride} and dilation {options.dilation}: it needs a kernel that {needs}, and no "
            "axis that is both strided and dilated"
        )
    return Plan(job, options, dtype, *chosen)
