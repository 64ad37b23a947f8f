"""What the planner is asked, and what it answers. src/kernels/layer/interface.hpp defines the terms."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fastconv._arrays import ceil_div
from fastconv._engine.blocking import Cut, Tiling, phase_count
from fastconv._engine.geometry import Geometry
from fastconv.runtime import InstructionSet


@dataclass(frozen=True)
class Job:
    geometry: Geometry
    itemsize: int
    isa: InstructionSet
    activation: str | None
    pooled: bool
    channels_last: bool
    scaled: bool  # each sum has a factor of its own, as under patch normalisation
    reused: bool  # the filters are prepared once for many calls
    peaked: bool = False  # a few taps outweigh the rest of some filter, so round-off cannot average out

    @cached_property
    def lanes(self) -> int:
        return self.isa.vector_bytes // self.itemsize

    @cached_property
    def planes(self) -> int:
        """The channels that a tiled algorithm sees: one for each depth tap and phase of the stride."""
        depth, down, across = self.geometry.axes
        return self.geometry.channels * depth.kernel * phase_count(down) * phase_count(across)

    @cached_property
    def sizes(self) -> tuple[int, int]:
        """The values in the input and in the output."""
        geometry = self.geometry
        pixels = math.prod(axis.size for axis in geometry.axes)
        return geometry.images * geometry.groups * geometry.channels * pixels, math.prod(geometry.out_shape)

    def blocks(self, lanes: str) -> int:
        return ceil_div(self.geometry.filters, self.lanes if lanes == "filters" else 1)

    def sets(self, lanes: str) -> int:
        return ceil_div(self.geometry.groups, self.lanes if lanes == "groups" else 1)

    def images(self, lanes: str) -> int:
        return max(1, ceil_div(self.geometry.images, self.lanes if lanes == "images" else 1))

    def units(self, lanes: str, cuts: tuple[Cut, ...]) -> int:
        """In each set."""
        return self.images(lanes) * math.prod(cut.units for cut in cuts)


class Schedule(NamedTuple):
    algorithm: str
    lanes: str  # "filters", "groups" or "images"
    cuts: tuple[Cut, ...]
    columns: int
    wave: int
    strip: int
    batch: int
    tilings: tuple[Tiling, ...] = ()
    fused_product: bool = False
    keep_spectra: bool = False

    @property
    def tile(self) -> tuple[int, ...]:
        return tuple(tiling.transform.size for tiling in self.tilings)
