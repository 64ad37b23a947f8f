"""What every way of running a layer has in common."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastconv._conv.job import Job
from fastconv._core.arrays import Shape

Term = np.ndarray | None  # a value for each sum


class Filters(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray | None = None
    connections: np.ndarray | None = None


class Method(NamedTuple):
    """What a plan does, as far as a caller may care."""

    algorithm: str  # "direct", "fft" or "winograd"
    tile: tuple[int, ...]  # the transform's size, down and across; (1, 1) for the direct algorithm
    lanes: str  # what a vector's lanes hold: "filters", "groups", "images" or "pixels"
    scratch_bytes: int  # for each thread
    filter_bytes: int  # the prepared filters


@dataclass(frozen=True)
class Explanation:
    """How a call would run."""

    algorithm: str
    tile: tuple[int, ...]
    isa: str
    lanes: str
    scratch_bytes: int
    filter_bytes: int
    out_shape: Shape

    def __str__(self) -> str:
        return (
            f"algorithm: {self.algorithm}, tile: {'x'.join(map(str, self.tile))}, "
            f"instruction set: {self.isa} ({self.lanes} in lanes), "
            f"scratch bytes: {self.scratch_bytes} a thread, filter bytes: {self.filter_bytes}"
        )


class Plan:
    """One way to run a job. It takes any input of the job's size class, and any number of images."""

    grain = 1  # a batch that is cut at multiples of this many images gives the same bits as the whole

    def __init__(self, job: Job, cycles: float, method: Method, filters_key: Hashable) -> None:
        self.job, self.cycles, self.method, self.dtype = job, cycles, method, job.dtype
        self.filters_key = (
            filters_key  # everything that `prepare` depends on, so that plans can share its work
        )

    def multiplied(self, filters: Filters) -> Filters:
        """The filters that the kernels multiply by, in the end."""
        return filters

    def prepare(self, filters: Filters, threads: int) -> Any:
        """Return the filters in the form that `run` takes."""
        raise NotImplementedError

    def run(
        self,
        x: np.ndarray,
        out: np.ndarray,
        prepared: Any,
        threads: int,
        factors: Term = None,
        residual: Term = None,
    ) -> None:
        """Fill `out`. Each sum is multiplied by its factor, and then has its residual added."""
        raise NotImplementedError

    def chunks(self, length: float, *arrays: Any) -> Iterator[list[Any]]:
        """The arrays, with a batch axis, about `length` images at a time. None stays None."""
        if arrays[0].ndim < len(self.job.image_shape) + 2:
            arrays = tuple(None if array is None else array[None] for array in arrays)
        step = max(1, int(length))
        for start in range(0, len(arrays[0]), step):
            yield [None if array is None else array[start : start + step] for array in arrays]

    def explain(self, out_shape: Shape) -> Explanation:
        return Explanation(**self.method._asdict(), isa=self.job.machine.isa.name, out_shape=out_shape)


class Candidate(NamedTuple):
    """A plan that has been priced. Only the cheapest is built."""

    cycles: float
    counts: Mapping[str, float]  # of the things in the machine's prices
    build: Callable[[], Plan]
